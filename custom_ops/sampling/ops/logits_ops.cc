// FastDeploy's ops that edit logits in place.
#include "binding/register.h"
#include "sampling/ops/readers.h"

namespace pf {
namespace {

// One list for all rows, which upstream also passes as a column.
IdLists read_eos(const Call& call, const Scores& scores) {
  Array eos = call["eos_token_id"];
  call.require(is_column(eos.shape), "eos_token_id must have shape [n] or [n, 1], got ", eos.shape);
  eos.shape = {eos.shape[0]};
  return id_lists(call, scores, eos);
}

void run_penalties(Call& call) {
  RewriteParams params{.scores = read_logits(call, "logits")};
  Scores& scores = params.scores;
  scores.edits = {.history = id_lists(call, scores, call.rows("token_ids")),
                  .prompt = id_lists(call, scores, call.rows("prompt_ids")),
                  .eos = read_eos(call, scores),
                  .banned = id_lists(call, scores, call.rows("bad_tokens")),
                  .separate_prompt = call.has("prompt_ids"),
                  .prompt_lens = {per_row_integers(call, scores, "prompt_lens")},
                  .banned_lens = {per_row_integers(call, scores, "bad_tokens_lens"), kMaxListWidth},
                  .min_new_tokens = {per_row_integers(call, scores, "min_dec_lens")},
                  .steps = per_row_integers(call, scores, "cur_dec_lens"),
                  .steps_suggest_length = !call.flag("whole_history"),
                  .repetition = {per_row_reals(call, scores, "penalty_scores"), 1},
                  .frequency = {per_row_reals(call, scores, "frequency_scores")},
                  .presence = {per_row_reals(call, scores, "presence_scores")},
                  .held_eos_score = scores.dtype == DType::kHalf ? -1e4f : -1e10f};
  params.temperature = real_option(call, scores, "temperatures", 1);
  params.num_listed = scores.num_rows;
  reserve_scratch(call, scores, {});
  call.launch(params);
}

void run_token_mask(Call& call) {
  RewriteParams params{.scores = read_logits(call, "logits")};
  Scores& scores = params.scores;
  const Array& indices = call["indices"];
  require_rank(call, indices, 1);
  scores.bitmask = read_bitmask(call, indices ? 0 : scores.num_rows);
  params.rows = integers(call, indices);
  params.num_listed = indices ? indices.shape[0] : scores.num_rows;

  // An index names a row of the mask too.
  scores.num_rows = min(scores.num_rows, call["token_bitmask"].shape[0]);
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_get_token_penalty_multi_scores)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"logits_out"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"logits", "logits_out"}})
    .SetKernelFn(pf::run_penalties);

PD_BUILD_STATIC_OP(pf_apply_token_mask_v2)
    .Inputs({"logits", "token_bitmask", pf::kOptionTensors})
    .Outputs({"logits_out"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"logits", "logits_out"}})
    .SetKernelFn(pf::run_token_mask);
