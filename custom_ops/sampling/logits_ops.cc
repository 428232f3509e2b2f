// FastDeploy's ops that edit logits in place, and its logprob helpers.
#include "binding/register.h"
#include "sampling/arguments.h"

namespace pf {
namespace {

RewriteParams read_rewrite(const Call& call) {
  RewriteParams params{read_scores(call, call["logits"], false)};
  params.num_listed = params.scores.num_rows;
  return params;
}

void run_penalties(Call& call) {
  RewriteParams params = read_rewrite(call);
  Scores& scores = params.scores;
  Edits& edits = scores.edits;
  edits.history = id_lists(call, scores, call["token_ids"]);
  edits.prompt = id_lists(call, scores, call["prompt_ids"]);
  edits.separate_prompt = call["prompt_ids"].present;
  edits.prompt_lens = integer_option(call, scores, "prompt_lens");
  edits.repetition = real_option(call, scores, "penalty_scores");
  edits.frequency = real_option(call, scores, "frequency_scores");
  edits.presence = real_option(call, scores, "presence_scores");
  edits.banned = id_lists(call, scores, call["bad_tokens"]);
  edits.banned_lens = integer_option(call, scores, "bad_tokens_lens", kMaxListWidth);
  edits.steps = integer_option(call, scores, "cur_dec_lens").rows;
  edits.min_new_tokens = integer_option(call, scores, "min_dec_lens");
  edits.held_eos_score = scores.dtype == DType::kHalf ? -1e4f : -1e10f;

  Array eos = call["eos_token_id"];
  call.require(is_column(eos.shape), "eos_token_id must have shape [n] or [n, 1], got ", eos.shape);
  eos.shape = {eos.shape[0]};
  edits.eos = id_lists(call, scores, eos);

  params.temperature = real_option(call, scores, "temperatures");
  reserve_edits(call, scores);
  call.launch(params);
}

void run_token_mask(Call& call) {
  RewriteParams params = read_rewrite(call);
  read_bitmask(call, params.scores);
  if (const Array& indices = call["indices"]) {
    require_rank(call, indices, 1);
    params.rows = integers(call, indices);
    params.num_listed = indices.shape[0];
  }
  call.launch(params);
}

OutputSpecs infer_logprobs(const Arguments& args) {
  return {{args["logits"].shape, DType::kFloat}};
}

void run_logprobs(Call& call) {
  FilterParams params{read_scores(call, call["logits"], false)};
  const Scores& scores = params.scores;
  Filters& filters = params.filters;
  filters.temperature = real_option(call, scores, "temperature", 1.0f);
  filters.temperature_on = integer_option(call, scores, "temperature_on");
  filters.top_p = real_option(call, scores, "top_p", 1.0f);
  filters.top_p_on = integer_option(call, scores, "top_p_on");
  filters.nucleus = Nucleus::kInclusive;

  const char* const lengths[] = {"seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder"};
  for (int i = 0; i < 3; ++i) {
    call.require(call[lengths[i]].present == call[lengths[0]].present,
                 "pass all three lengths or none");
    filters.lengths[i] = integer_option(call, scores, lengths[i]).rows;
  }

  params.out = call.allocate_outputs()[0].as<float>();
  params.logarithm = true;
  reserve_scratch(call, params.scores);
  call.launch(params);
}

OutputSpecs infer_gather(const Arguments& args) {
  const Array& logprobs = args["logprobs"];
  const Shape table{logprobs.shape[0],
                    clamp<int64_t>(args.integer("num_logprobs"), 0, kMaxVocab) + 1};
  return {{table, DType::kInt64}, {table, logprobs.dtype}, {{logprobs.shape[0]}, DType::kInt64}};
}

DrawParams read_gather(const Call& call) {
  DrawParams params{read_scores(call, call["logprobs"], false)};
  const int vocab = params.scores.vocab;
  const int64_t count = max<int64_t>(call.integer("num_logprobs"), 0);
  call.require(count <= vocab, "num_logprobs must be at most ", vocab, ", got ", count);
  params.num_top = count;
  params.given_tokens = integer_option(call, params.scores, "token_ids").rows;
  return params;
}

// Runs before the gather and checks its arguments, so that a refused call changes nothing.
void run_clip(Call& call) {
  RewriteParams params{read_gather(call).scores};
  const DType dtype = params.scores.dtype;
  params.num_listed = params.scores.num_rows;
  params.floor = dtype == DType::kHalf       ? -65504.0f
                 : dtype == DType::kBFloat16 ? -0x1.fep127f
                                             : -kLargestFloat;
  call.launch(params);
}

// Column 0 of both tables is the given token; the best tokens follow it.
void run_gather(Call& call) {
  DrawParams params = read_gather(call);
  Scores& scores = params.scores;
  const std::vector<Array> outputs = call.allocate_outputs();
  if (scores.num_rows == 0) return;
  params.report = Report::kInputs;
  params.token_stride = params.top_stride = params.num_top + 1;
  params.token_ids = outputs[0].as<int64_t>();
  params.top_ids = params.token_ids + 1;
  params.values = {outputs[1].data, scores.dtype};
  params.top_values = {outputs[1].as<char>() + size_of(scores.dtype), scores.dtype};
  params.ranks = outputs[2].as<int64_t>();
  reserve_scratch(call, scores);
  call.launch(params);
}

const Op kPenalties{
    "get_token_penalty_multi_scores",
    {"logits", "token_ids", "prompt_ids@OPTIONAL", "prompt_lens@OPTIONAL", "penalty_scores",
     "frequency_scores", "presence_scores", "temperatures", "bad_tokens",
     "bad_tokens_lens@OPTIONAL", "cur_dec_lens", "min_dec_lens", "eos_token_id"},
    {},
    {"logits_out"},
    nullptr,
    run_penalties,
    "logits"};

const Op kTokenMask{"apply_token_mask",
                    {"logits", "token_bitmask", "indices@OPTIONAL"},
                    {},
                    {"logits_out"},
                    nullptr,
                    run_token_mask,
                    "logits"};

const Op kClip{"gather_logprobs",
               {"logprobs", "token_ids"},
               {"num_logprobs: int64_t"},
               {"logprobs_out"},
               nullptr,
               run_clip,
               "logprobs"};

const Op kLogprobs{"compute_logprobs",
                   {"logits", "temperature@OPTIONAL", "temperature_on@OPTIONAL", "top_p@OPTIONAL",
                    "top_p_on@OPTIONAL", "seq_lens_this_time@OPTIONAL", "seq_lens_encoder@OPTIONAL",
                    "seq_lens_decoder@OPTIONAL"},
                   {},
                   {"logprobs"},
                   infer_logprobs,
                   run_logprobs};

const Op kGather{"gather_logprobs",
                 {"logprobs", "token_ids"},
                 {"num_logprobs: int64_t"},
                 {"ids", "values", "ranks"},
                 infer_gather,
                 run_gather};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(token_penalties, pf::kPenalties);
PF_REGISTER_OP(apply_token_mask, pf::kTokenMask);
PF_REGISTER_OP(clip_logprobs, pf::kClip);
PF_REGISTER_OP(compute_logprobs, pf::kLogprobs);
PF_REGISTER_OP(gather_logprobs, pf::kGather);
