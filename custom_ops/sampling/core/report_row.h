// The logprobs of a row's token and of its best ones, and the token's rank.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

// `await_draw()` returns once the token is written. All that can comes before it.
template <bool kFiltered, class Row, class AwaitDraw>
PF_HD void report_row(Row& row, const DrawParams& params, int64_t row_idx, Slot slot,
                      AwaitDraw await_draw) {
  const Scores& scores = params.scores;
  const int64_t index = params.report_index(slot);
  if (index == kNoSlot) return await_draw();
  const bool raw = params.report == Report::kRawLogprobs;
  Scale scale = params.scale_of(slot, raw);
  scale.are_probs = !kFiltered && scores.are_probs;
  row.open(scale, raw);
  Support support{kKeepAll, row.narrow(kKeepAll), 0};
  const bool filtered = kFiltered && support.total > 0;
  if (filtered) {
    Request request = params.filters.request(scores, slot.request);
    request.scale = scale;  // which the compiler knows to be that of logits
    support = support_of(row, apply_filters(row, request), request.nucleus);
  }

  const auto find_token = [&] {
    await_draw();
    const int64_t id =
        params.given_tokens ? params.given_tokens[slot.index] : params.token_ids[row_idx];
    if (params.reported_ids && row.is_leader())
      params.reported_ids[index * params.token_stride] = id;
    return 0 <= id && id < scores.vocab ? row.key_of(id) : kNoKey;
  };
  Key token = filtered ? find_token() : kNoKey;
  if (filtered && token < support.cut) support = {token, support.total, 0};  // kept within rounding

  const auto value_of = [&](Key key) {
    if (params.report == Report::kInputs) return scores.input(row_idx, token_of(key));
    return max(support.total ? support.logprob(row.weights(), key) : -kInfinity,
               params.least_logprob);
  };
  row.for_best(params.num_top, [&](int rank, Key key) {
    params.top_ids[index * params.top_stride + rank] = token_of(key);
    params.top_values.set(index * params.top_stride + rank, value_of(key));
  });

  if (!params.ranks) return await_draw();

  // Padding in the last tile counts as masked, so the count can exceed the vocabulary.
  if (!filtered) token = find_token();
  const int rank =
      token == kNoKey ? 0 : min(row.count_from(last_key(score_of(token))), scores.vocab);
  if (!row.is_leader()) return;
  params.ranks[index] = rank;
  params.values.set(index * params.token_stride,
                    token == kNoKey ? __builtin_nanf("") : value_of(token));
}

}  // namespace pf
