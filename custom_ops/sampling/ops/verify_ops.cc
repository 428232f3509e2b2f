// The op that verifies speculative drafts.
#include "binding/register.h"
#include "sampling/core/emit.h"
#include "sampling/ops/drawing.h"
#include "sampling/ops/positions.h"
#include "sampling/ops/reports.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

IdLists joined(Call& call, const Scores& scores, const IdLists& eos_ids, const IdLists& stop_ids) {
  const bool is_shared = !eos_ids.row_stride && !stop_ids.row_stride;
  JoinListsParams join{eos_ids, stop_ids, is_shared ? 1 : scores.num_requests};
  call.require(join.width() <= kMaxListWidth, "eos_ids and stop_ids may hold ", kMaxListWidth,
               " ids a request together");
  join.out = call.scratch<int64_t>(join.num_rows * join.width());
  call.launch(join);
  return {{join.out, DType::kInt64}, is_shared ? 0 : join.width(), join.width()};
}

OutputSpecs infer_verify(const Arguments& args) {
  check_draw_options(args);
  return describe_positions(args, args["draft_ids"].shape[0]);
}

void run_verify(Call& call) {
  VerifyParams params = read_positions(call);
  DrawParams& draw = params.draw;
  Scores& scores = draw.scores;
  const IdLists stop_ids = read_end_ids(call, scores, "stop_ids");
  TokenBudget budget;
  if (call.has("max_tokens")) budget.max_tokens = integer_option(call, scores, "max_tokens");
  call.require(budget.max_tokens.scalar >= 0, "max_tokens must not be negative, got ",
               budget.max_tokens.scalar);

  read_changes(call, scores);
  const bool holds_stops = call.version() >= 3 && scores.edits.has_minimum() && stop_ids.width;
  const IdLists eos_ids = scores.edits.eos;
  if (holds_stops) scores.edits.eos = stop_ids;
  scores.edits.penalizes_prompt = call.flag("penalize_prompt", true);
  if (call.flag("penalize_drafts", true)) scores.edits.drafts = params.drafts;
  call.require(scores.edits.history.width + scores.edits.drafts.width <= kMaxListWidth,
               "token_ids and draft_ids may hold ", kMaxListWidth, " ids a request together");
  const bool replays = read_draw_options(call, draw);
  read_draft_probs(call, params);

  const std::vector<Array> outputs = call.allocate_outputs();
  point_kept_and_entropy_at(call, point_logprobs_at(outputs.data() + 3, draw), draw);
  if (holds_stops && eos_ids.width) scores.edits.eos = joined(call, scores, eos_ids, stop_ids);
  draw_positions(call, params, ScratchNeeds::of(draw, replays));
  call.launch(EmitParams<TokenBudget>{.verify = params,
                                      .stop_ids = stop_ids,
                                      .rules = budget,
                                      .emits_placeholder = call.version() < 3,
                                      .num_outputs = static_cast<uint32_t>(scores.num_requests),
                                      .token_ids = outputs[0].as<int64_t>(),
                                      .lengths = mutable_integers(outputs[1]),
                                      .valid = outputs[2].as<bool>()});
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_verify)
    .Inputs({"logits", "draft_ids", pf::kOptionTensors})
    .Outputs({"emitted_ids", "lengths", "valid", "logprobs", "ranks", "top_ids", "top_logprobs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_verify)
    .SetInferShapeFn(pf::infer_verify)
    .SetInferDtypeFn(pf::infer_verify);

// Saved programs fix the outputs of that op, and these are more.
PD_BUILD_STATIC_OP(pf_verify_with_reports)
    .Inputs({"logits", "draft_ids", pf::kOptionTensors})
    .Outputs({"emitted_ids", "lengths", "valid", "logprobs", "ranks", "top_ids", "top_logprobs",
              "kept_ids", "kept_counts", "kept_log_mass", "entropy"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_verify)
    .SetInferShapeFn(pf::infer_verify)
    .SetInferDtypeFn(pf::infer_verify);
