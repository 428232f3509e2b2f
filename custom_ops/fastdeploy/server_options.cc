#include "fastdeploy/server_options.h"

#include "binding/call.h"

namespace pf {
namespace {

// One list for all rows, which upstream also passes as a column.
IdLists read_eos(const Call& call, const Scores& scores) {
  Array eos = call["eos_token_id"];
  call.require(is_column(eos.shape), "eos_token_id must have shape [n] or [n, 1], got ", eos.shape);
  eos.shape = {eos.shape[0]};
  return id_lists(call, scores, eos);
}

// 2.4 has no lengths, and its one row of bad words serves every request.
IdLists read_bad_tokens(const Call& call, const Scores& scores) {
  Array ids = call.rows("bad_tokens");
  if (!call.has("bad_tokens_lens") && ids.shape.leading() == Shape{1}) ids.shape = {ids.shape[1]};
  return id_lists(call, scores, ids);
}

}  // namespace

Edits read_server_edits(const Call& call, const Scores& scores) {
  return {.history = id_lists(call, scores, call.rows("token_ids")),
          .prompt = id_lists(call, scores, call.rows("prompt_ids")),
          .eos = read_eos(call, scores),
          .banned = read_bad_tokens(call, scores),
          .separate_prompt = call.has("prompt_ids"),
          .prompt_lens = {per_row_integers(call, scores, "prompt_lens")},
          .banned_lens = {per_row_integers(call, scores, "bad_tokens_lens"), kMaxListWidth},
          .min_new_tokens = {per_row_integers(call, scores, "min_dec_lens")},
          .steps = per_row_integers(call, scores, "cur_dec_lens"),
          .history_end = call.flag("whole_history") ? HistoryEnd::kUnknown : HistoryEnd::kNearStep,
          .repetition = {per_row_reals(call, scores, "penalty_scores"), 1},
          .frequency = {per_row_reals(call, scores, "frequency_scores")},
          .presence = {per_row_reals(call, scores, "presence_scores")},
          .held_eos_score = scores.dtype == DType::kHalf ? -1e4f : kLowestLogit};
}

Edits read_speculative_edits(const Call& call, const Scores& scores) {
  Edits edits = read_server_edits(call, scores);
  edits.penalizes_prompt = false;
  if (call.has("prompt_lens")) edits.history_end = HistoryEnd::kAtStep;
  return edits;
}

RowMap read_row_map(const Call& call, int64_t num_rows, int64_t num_requests) {
  const int64_t max_length = call.integer("max_seq_len");
  call.require(0 < max_length && max_length <= INT32_MAX, "max_seq_len must be in [1, 2^31), got ",
               max_length);
  return {.entries = integers(call, per_row_tensor(call, num_rows, "row_map")),
          .least_old = call.flag("old_layout") ? 0 : INT64_MAX,
          .max_length = max_length,
          .num_requests = num_requests};
}

}  // namespace pf
