// The ops from logits: sample and sampling_probs.
#include "binding/register.h"
#include "sampling/arguments.h"

namespace pf {
namespace {

Edits read_edits(const Call& call, const Scores& scores) {
  Edits edits;
  edits.history = id_lists(call, scores, call["token_ids"]);
  edits.eos = id_lists(call, scores, call["eos_ids"]);
  edits.bias = id_lists(call, scores, call["bias_ids"]);
  edits.banned = id_lists(call, scores, call["banned_ids"]);
  edits.prompt_lens = integer_option(call, scores, "prompt_lens");
  edits.min_new_tokens = integer_option(call, scores, "min_new_tokens");
  edits.repetition = real_option(call, scores, "repetition");
  edits.frequency = real_option(call, scores, "frequency");
  edits.presence = real_option(call, scores, "presence");
  edits.bias_values = reals(call, call["bias_values"]);

  call.require(call["bias_ids"].present == call["bias_values"].present,
               "logit_bias needs ids and values");
  require_shape(call, call["bias_values"], call["bias_ids"].shape);
  call.require(edits.repetition.scalar > 0, "repetition must be positive, got ",
               edits.repetition.scalar);
  call.require(isfinite(edits.frequency.scalar) && isfinite(edits.presence.scalar),
               "frequency and presence must be finite");
  return edits;
}

Scores read_logits(const Call& call) {
  Scores scores = read_scores(call, call["logits"], false);
  if (const int64_t vocab = call.integer("vocab_size"); vocab != -1) {
    call.require(0 < vocab && vocab <= scores.width, "vocab_size must be in [1, ", scores.width,
                 "], got ", vocab);
    scores.vocab = vocab;
  }
  scores.edits = read_edits(call, scores);
  read_bitmask(call, scores);
  return scores;
}

Filters read_filters(const Call& call, const Scores& scores) {
  Filters filters;
  filters.temperature = real_option(call, scores, "temperature");
  filters.top_k = integer_option(call, scores, "top_k");
  filters.top_p = real_option(call, scores, "top_p");
  filters.min_p = real_option(call, scores, "min_p");
  const float temperature = filters.temperature.scalar, top_p = filters.top_p.scalar,
              min_p = filters.min_p.scalar;
  call.require(temperature >= 0, "temperature must not be negative, got ", temperature);
  call.require(0 <= top_p && top_p <= 1, "top_p must be in [0, 1], got ", top_p);
  call.require(0 <= min_p && min_p <= 1, "min_p must be in [0, 1], got ", min_p);

  const std::string& mode = call.text("top_p_mode");
  call.require(mode == "truncated" || mode == "non-truncated",
               "top_p_mode must be 'truncated' or 'non-truncated', got '", mode, "'");
  filters.nucleus = mode == "truncated" ? Nucleus::kTruncated : Nucleus::kWhole;
  return filters;
}

Report read_report(const Call& call) {
  const std::string& mode = call.text("logprobs_mode");
  call.require(mode == "raw" || mode == "processed" || mode == "filtered",
               "logprobs_mode must be 'raw', 'processed' or 'filtered', got '", mode, "'");
  if (call.integer("num_logprobs") == -1) return Report::kNothing;
  return mode == "raw"         ? Report::kRawLogprobs
         : mode == "processed" ? Report::kProcessedLogprobs
                               : Report::kFilteredLogprobs;
}

OutputSpecs infer_sample(const Arguments& args) {
  const int64_t rows = args["logits"].shape[0];
  return {{{rows}, DType::kInt64}, {{rows}, DType::kBool}};
}

OutputSpecs infer_sample_with_logprobs(const Arguments& args) {
  const int64_t rows = args["logits"].shape[0], count = args.integer("num_logprobs");
  OutputSpecs specs = infer_sample(args);
  specs.insert(specs.end(), {{{rows}, DType::kFloat},
                             {{rows}, DType::kInt64},
                             {{rows, count}, DType::kInt64},
                             {{rows, count}, DType::kFloat}});
  return specs;
}

template <bool kLogprobs>
void run_sample(Call& call) {
  DrawParams params{read_logits(call)};
  Scores& scores = params.scores;
  params.filters = read_filters(call, scores);
  params.report = read_report(call);
  const int64_t count = call.integer("num_logprobs");
  call.require(kLogprobs ? 0 <= count && count <= scores.vocab : count == -1,
               "num_logprobs must be in [0, ", scores.vocab, "], got ", count);
  read_seeds(call, params, true);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.token_ids = outputs[0].as<int64_t>();
  params.valid = outputs[1].as<bool>();
  if (kLogprobs) {
    params.top_stride = params.num_top = count;
    params.values = {outputs[2].data};
    params.ranks = outputs[3].as<int64_t>();
    params.top_ids = outputs[4].as<int64_t>();
    params.top_values = {outputs[5].data};
  }

  // With nothing between raw and processed, one summary serves both.
  const RealOption& temperature = params.filters.temperature;
  const bool unprocessed =
      !scores.edits.any() && !scores.bitmask && !temperature.rows && temperature.scalar == 1;
  if (params.report == Report::kRawLogprobs && unprocessed)
    params.report = Report::kProcessedLogprobs;
  reserve_scratch(call, scores, params.report == Report::kRawLogprobs);
  call.launch(params);
}

OutputSpecs infer_probs(const Arguments& args) { return {{args["logits"].shape, DType::kFloat}}; }

void run_probs(Call& call) {
  FilterParams params{read_logits(call)};
  params.filters = read_filters(call, params.scores);
  params.out = call.allocate_outputs()[0].as<float>();
  reserve_scratch(call, params.scores);
  call.launch(params);
}

using Names = std::vector<std::string>;

Names joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

const Names kFilterInputs = {"logits",
                             "temperature@OPTIONAL",
                             "top_k@OPTIONAL",
                             "top_p@OPTIONAL",
                             "min_p@OPTIONAL",
                             "token_ids@OPTIONAL",
                             "prompt_lens@OPTIONAL",
                             "repetition@OPTIONAL",
                             "frequency@OPTIONAL",
                             "presence@OPTIONAL",
                             "min_new_tokens@OPTIONAL",
                             "eos_ids@OPTIONAL",
                             "bias_ids@OPTIONAL",
                             "bias_values@OPTIONAL",
                             "banned_ids@OPTIONAL",
                             "token_bitmask@OPTIONAL"};

const Names kFilterAttributes = {
    "temperature_scalar: float", "top_k_scalar: int64_t",       "top_p_scalar: float",
    "min_p_scalar: float",       "prompt_lens_scalar: int64_t", "repetition_scalar: float",
    "frequency_scalar: float",   "presence_scalar: float",      "min_new_tokens_scalar: int64_t",
    "top_p_mode: std::string",   "vocab_size: int64_t"};

const Names kSampleInputs =
    joined(kFilterInputs, {"seed@OPTIONAL", "offset@OPTIONAL", "nonce@OPTIONAL"});

const Names kSampleAttributes =
    joined(kFilterAttributes, {"seed_scalar: int64_t", "offset_scalar: int64_t",
                               "num_logprobs: int64_t", "logprobs_mode: std::string"});

const Op kSample{"sample",     kSampleInputs,    kSampleAttributes, {"drawn_ids", "valid"},
                 infer_sample, run_sample<false>};

const Op kSampleWithLogprobs{"sample",
                             kSampleInputs,
                             kSampleAttributes,
                             {"drawn_ids", "valid", "logprobs", "ranks", "top_ids", "top_logprobs"},
                             infer_sample_with_logprobs,
                             run_sample<true>};

const Op kSamplingProbs{"sampling_probs", kFilterInputs, kFilterAttributes,
                        {"probs"},        infer_probs,   run_probs};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(sample, pf::kSample);
PF_REGISTER_OP(sample_with_logprobs, pf::kSampleWithLogprobs);
PF_REGISTER_OP(sampling_probs, pf::kSamplingProbs);
