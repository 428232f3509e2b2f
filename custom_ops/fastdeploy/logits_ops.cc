// FastDeploy's ops that edit logits in place.
#include "binding/register.h"
#include "fastdeploy/server_options.h"

namespace pf {
namespace {

// In a speculative step a request has several rows.
RowSlotsParams read_owners(const Call& call, Scores& scores) {
  scores.num_requests = per_row_tensor(call, 0, "seq_lens_this_time").shape[0];
  call.require(min<int64_t>(scores.num_rows, 1) <= scores.num_requests &&
                   scores.num_requests < kNoSlot / RowSlotsParams::kPerRequest,
               "seq_lens_this_time must hold 1 to 2^20 requests, got ", scores.num_requests);
  call.require<TypeError>(call.has("starts"), "starts must be a paddle.Tensor, got None");
  scores.slots.per_request = RowSlotsParams::kPerRequest;
  return {.num_rows = scores.num_rows,
          .map = read_row_map(call, scores.num_rows, scores.num_requests),
          .starts = per_row_integers(call, scores, "starts")};
}

void run_penalties(Call& call) {
  RewriteParams params{.scores = read_logits(call, "logits")};
  Scores& scores = params.scores;
  const bool is_speculative = call.has("row_map");
  RowSlotsParams owners;
  if (is_speculative) owners = read_owners(call, scores);
  scores.edits =
      is_speculative ? read_speculative_edits(call, scores) : read_server_edits(call, scores);
  params.temperature = real_option(call, scores, "temperatures", 1);
  params.banned_score = kLowestLogit;
  params.num_listed = scores.num_rows;
  reserve_scratch(call, scores, {});
  if (is_speculative) {
    scores.slots.of_rows = owners.slots = call.scratch<uint32_t>(scores.num_rows);
    call.launch(owners);
  }
  call.launch(params);
}

void run_token_mask(Call& call) {
  RewriteParams params{.scores = read_logits(call, "logits")};
  Scores& scores = params.scores;
  const Array& indices = call["indices"];
  require_rank(call, indices, 1);
  scores.bitmask = read_bitmask(call, scores.width, indices ? 0 : scores.num_rows);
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
