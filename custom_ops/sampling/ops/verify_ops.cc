// The op that verifies speculative drafts.
#include "binding/register.h"
#include "sampling/core/emit.h"
#include "sampling/ops/reports.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

constexpr int64_t kMaxRows = 1 << 30;

// [B, n + 1, V], or [rows, V] with `row_starts`.
Scores read_rows(const Call& call, const Array& drafts) {
  const Array &logits = call.rows("logits"), &starts = call["row_starts"];
  const int64_t requests = drafts.shape[0], slots = drafts.shape[1] + 1;
  if (starts) {
    call.require(logits.shape.rank() == 2,
                 "with row_starts, logits must have shape [rows, V], got ", logits.shape);
    call.require(is_column(starts.shape) && starts.shape[0] == requests + 1,
                 "for draft_ids of shape ", drafts.shape, ", row_starts must have shape [",
                 requests + 1, "], got ", starts.shape);
  } else {
    call.require(logits.shape.leading() == Shape{requests, slots}, "for draft_ids of shape ",
                 drafts.shape, ", logits must have shape [", requests, ", ", slots,
                 ", V], or come with row_starts, got ", logits.shape);
  }
  Scores scores = as_scores(call, logits);
  call.require(max(requests * slots, scores.num_rows) <= kMaxRows, "a call may hold ", kMaxRows,
               " positions, got logits of shape ", logits.shape, " and draft_ids of shape ",
               drafts.shape);
  scores.num_requests = requests;
  scores.slots.per_request = slots;
  return scores;
}

void read_draft_probs(const Call& call, VerifyParams& params) {
  const Scores& scores = params.draw.scores;
  const Array& probs = call.rows("draft_probs");
  require_float(call, probs);
  require_shape(call, probs, {scores.num_requests, params.drafts.width, scores.width});

  // A greedy row has one token, whatever q is.
  if (!probs || params.draw.filters.are_all_greedy()) return;
  params.draft_probs = reals(call, probs);
  params.probs_stride = probs.row_stride;
}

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
  const Shape& drafts = args["draft_ids"].shape;
  const int64_t requests = drafts[0], slots = if_known(drafts[1], [](int64_t n) { return n + 1; });
  OutputSpecs specs{
      {{requests, slots}, DType::kInt64}, {{requests}, DType::kInt64}, {{requests}, DType::kBool}};
  describe_logprobs(args, {requests, slots}, specs);
  describe_kept_and_entropy(args, {requests, slots}, specs);
  return specs;
}

void run_verify(Call& call) {
  const Array& drafts = call.rows("draft_ids");
  require_rank(call, drafts, 2);
  call.require(drafts.shape[1] <= kMaxDrafts, "a request may have ", kMaxDrafts,
               " drafts, got draft_ids of shape ", drafts.shape);

  VerifyParams params{.draw = {.scores = read_rows(call, drafts)}};
  DrawParams& draw = params.draw;
  Scores& scores = draw.scores;
  params.drafts = id_lists(call, scores, drafts);
  params.row_starts = integers(call, call["row_starts"]);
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
