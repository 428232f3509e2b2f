#include "sampling/ops/positions.h"

#include "binding/call.h"
#include "sampling/ops/drawing.h"
#include "sampling/ops/reports.h"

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

}  // namespace

VerifyParams read_positions(const Call& call) {
  const Array& drafts = call.rows("draft_ids");
  VerifyParams params;
  Scores& scores = params.draw.scores;
  if (drafts) {
    require_rank(call, drafts, 2);
    call.require(drafts.shape[1] <= kMaxDrafts, "a request may have ", kMaxDrafts,
                 " drafts, got draft_ids of shape ", drafts.shape);
    scores = read_rows(call, drafts);
    params.drafts = id_lists(call, scores, drafts);
    params.row_starts = integers(call, call["row_starts"]);
  } else {
    call.require(!call.has("row_starts") && !call.has("draft_probs"),
                 "row_starts and draft_probs need draft_ids");
    scores = read_logits(call, "logits");
    scores.slots.per_request = 1;
  }
  read_shards(call, scores);
  return params;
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

OutputSpecs describe_positions(const Arguments& args, int64_t requests,
                               std::initializer_list<DType> more) {
  const Array& drafts = args["draft_ids"];
  const Shape tokens{requests,
                     drafts ? if_known(drafts.shape[1], [](int64_t n) { return n + 1; }) : 1};
  OutputSpecs specs{
      {tokens, DType::kInt64}, {{requests}, DType::kInt64}, {{requests}, DType::kBool}};
  for (const DType dtype : more) specs.push_back({{requests}, dtype});
  describe_logprobs(args, tokens, specs);
  describe_kept_and_entropy(args, tokens, specs);
  return specs;
}

}  // namespace pf
