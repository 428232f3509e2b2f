// The ops from logits: sample and sampling_probs.
#include "binding/register.h"
#include "sampling/ops/readers.h"

namespace pf {
namespace {

// None is the whole width.
IntegerOption lengths(const Call& call, const Scores& scores, std::string_view name) {
  return call.has(name) ? integer_option(call, scores, name)
                        : IntegerOption{.scalar = kMaxListWidth};
}

Edits read_edits(const Call& call, const Scores& scores) {
  const Array &bias_ids = call["logit_bias_ids"], &bias_values = call["logit_bias_values"];
  call.require(bias_ids.present == bias_values.present, "logit_bias needs ids and values");
  require_shape(call, bias_values, bias_ids.shape);

  const Edits edits{.history = id_lists(call, scores, call.rows("token_ids")),
                    .prompt = id_lists(call, scores, call.rows("prompt_ids")),
                    .eos = id_lists(call, scores, call.rows("eos_ids")),
                    .bias = id_lists(call, scores, bias_ids),
                    .banned = id_lists(call, scores, call.rows("banned_ids")),
                    .separate_prompt = call.has("prompt_ids"),
                    .history_lens = lengths(call, scores, "token_lens"),
                    .prompt_lens = integer_option(call, scores, "prompt_lens"),
                    .banned_lens = lengths(call, scores, "banned_lens"),
                    .min_new_tokens = integer_option(call, scores, "min_new_tokens"),
                    .steps = per_row_integers(call, scores, "steps"),
                    .repetition = real_option(call, scores, "repetition", 1),
                    .frequency = real_option(call, scores, "frequency"),
                    .presence = real_option(call, scores, "presence"),
                    .bias_values = reals(call, bias_values),
                    .held_eos_score = call.real("held_eos_logit", -kInfinity)};
  const float repetition = edits.repetition.scalar, frequency = edits.frequency.scalar,
              presence = edits.presence.scalar;
  call.require(repetition > 0, "repetition must be positive, got ", repetition);
  call.require(isfinite(frequency), "frequency must be finite, got ", frequency);
  call.require(isfinite(presence), "presence must be finite, got ", presence);
  call.require(edits.held_eos_score < kInfinity, "held_eos_logit must be finite or -inf, got ",
               edits.held_eos_score);
  return edits;
}

Scores read_scores(const Call& call) {
  Scores scores = read_logits(call, "logits");
  if (const int64_t vocab = call.has("vocab_size") ? call.integer("vocab_size") : -1; vocab != -1) {
    call.require(0 < vocab && vocab <= scores.width, "vocab_size must be in [1, ", scores.width,
                 "], got ", vocab);
    scores.vocab = vocab;
  }
  scores.edits = read_edits(call, scores);
  scores.bitmask = read_bitmask(call, scores.num_rows);
  return scores;
}

Filters read_filters(const Call& call, const Scores& scores) {
  const Filters filters{
      .temperature = real_option(call, scores, "temperature", 1),
      .top_p = real_option(call, scores, "top_p", 1),
      .min_p = real_option(call, scores, "min_p"),
      .top_k = integer_option(call, scores, "top_k"),
      .nucleus = call.choice<Nucleus>(
          "top_p_mode", {{"non-truncated", Nucleus::kWhole}, {"truncated", Nucleus::kTruncated}}),
      .absolute_top_p = call.flag("absolute_top_p")};
  const float temperature = filters.temperature.scalar, top_p = filters.top_p.scalar,
              min_p = filters.min_p.scalar;
  call.require(temperature >= 0, "temperature must not be negative, got ", temperature);
  call.require(0 <= top_p && top_p <= 1, "top_p must be in [0, 1], got ", top_p);
  call.require(0 <= min_p && min_p <= 1, "min_p must be in [0, 1], got ", min_p);
  return filters;
}

void read_report(const Call& call, DrawParams& params) {
  const Report report =
      call.choice<Report>("logprobs_mode", {{"raw", Report::kRawLogprobs},
                                            {"processed", Report::kProcessedLogprobs},
                                            {"filtered", Report::kFilteredLogprobs}});
  if (!call.has("num_logprobs")) return;
  const Scores& scores = params.scores;
  const int64_t count = call.integer("num_logprobs");
  call.require(0 <= count && count <= scores.vocab, "num_logprobs must be in [0, ", scores.vocab,
               "], got ", count);
  params.top_stride = params.num_top = count;

  // With nothing between raw and processed, one summary serves both.
  const RealOption& temperature = params.filters.temperature;
  const bool unprocessed = !scores.edits.max_edits(scores.vocab) && !scores.bitmask &&
                           !temperature.rows && temperature.scalar == 1;
  params.report =
      report == Report::kRawLogprobs && unprocessed ? Report::kProcessedLogprobs : report;
}

OutputSpecs infer_sample(const Arguments& args) {
  const int64_t rows = args["logits"].shape[0];
  if (!args.has("num_logprobs")) return {{{rows}, DType::kInt64}, {{rows}, DType::kBool}};
  const int64_t count = args.integer("num_logprobs");
  args.require(count >= 0, "num_logprobs must not be negative, got ", count);
  return {{{rows}, DType::kInt64}, {{rows}, DType::kBool},         {{rows}, DType::kFloat},
          {{rows}, DType::kInt64}, {{rows, count}, DType::kInt64}, {{rows, count}, DType::kFloat}};
}

void run_sample(Call& call) {
  DrawParams params{.scores = read_scores(call)};
  Scores& scores = params.scores;
  params.filters = read_filters(call, scores);
  read_report(call, params);
  if (call.has("seed")) params.seeds.seed = seed_option(call, scores, "seed", -1);
  params.seeds.offset = seed_option(call, scores, "offset", 0);
  const bool replays = provide_fresh_seed(call, params.seeds);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.token_ids = outputs[0].as<int64_t>();
  params.valid = outputs[1].as<bool>();
  if (params.report != Report::kNothing) {
    params.values = mutable_reals(outputs[2]);
    params.ranks = outputs[3].as<int64_t>();
    params.top_ids = outputs[4].as<int64_t>();
    params.top_values = mutable_reals(outputs[5]);
  }
  reserve_scratch(call, scores,
                  {.summaries = true,
                   .raw_summaries = params.report == Report::kRawLogprobs,
                   .replay = replays,
                   .report = params.report != Report::kNothing});
  call.launch(params);
}

OutputSpecs infer_probs(const Arguments& args) { return {{args["logits"].shape, DType::kFloat}}; }

void run_probs(Call& call) {
  FilterParams params{.scores = read_scores(call)};
  params.filters = read_filters(call, params.scores);
  params.out = call.allocate_outputs()[0].as<float>();
  reserve_scratch(call, params.scores, {.summaries = true});
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_sample_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"drawn_ids", "valid", "logprobs", "ranks", "top_ids", "top_logprobs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sample)
    .SetInferShapeFn(pf::infer_sample)
    .SetInferDtypeFn(pf::infer_sample);

PD_BUILD_STATIC_OP(pf_sampling_probs_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"probs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_probs)
    .SetInferShapeFn(pf::infer_probs)
    .SetInferDtypeFn(pf::infer_probs);
