// What the filters leave of a row: which tokens, their share of the row, and their entropy.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

// So far behind the best token, even float64 has hardly any probability left.
constexpr float kHopelessNats = 700;

// The columns of a kept set that one caller writes. The one with the first also writes the rest.
struct Columns {
  int first, last;
};

template <class Row>
PF_HD float filtered_entropy(Row& row, const Support& support) {
  const float share = to_weight(support.share);
  const Mass of_share = support.share ? to_mass(saturate(-share * log2f(share))) : 0;
  const Mass moment = row.moment_from(support.cut + (support.share > 0)) + of_share;
  return RowSums{row.weights(), support.total, moment}.entropy();
}

// `await_draw()` returns once the token is written. All that can comes before it.
template <class Row, class AwaitDraw>
PF_HD void kept_row(Row& row, const DrawParams& params, int64_t row_idx, Slot slot, Columns columns,
                    AwaitDraw await_draw) {
  Request request = params.filters.request(params.scores, slot.request);
  request.scale.are_probs = false;  // to say so saves code
  row.open(request.scale, false);
  const Mass whole = row.narrow(kKeepAll);
  const Support support = whole ? support_of_request(row, request) : Support{kKeepAll, 0, 0};

  const bool is_first = columns.first == 0;
  if (is_first && params.entropy_mode == Report::kFilteredLogprobs) {
    const float entropy = filtered_entropy(row, support);
    if (row.is_leader()) params.entropy[slot.index] = entropy;
  }
  const KeptSets& kept = params.kept;
  if (!kept) return await_draw();

  // Masked tokens are left out, as are those that a server bans by a logit such as -1e10. One that
  // straddles the limit counts whole.
  const float least = row.best_score() - kHopelessNats * kLog2E / request.scale.rate;
  Key cut = max(support.cut, max(last_key(least), first_key(-kInfinity) + 1));
  Mass mass = support.total + (support.share ? row.weights().mass_of(cut) - support.share : 0);
  int64_t* ids = kept.ids + int64_t{slot.index} * kept.width;

  // A draw by rejection adds the masses in other groups. So within rounding it may accept a token
  // just behind the cut, and the set then grows to hold it.
  PF_UNROLL_BY(1)
  for (bool has_grown = false;; has_grown = true) {
    const int count = row.count_from(cut);
    row.for_best(
        min(count, columns.last), [&](int rank, Key key) { ids[rank] = token_of(key); },
        columns.first);
    row.for_range(max(count, columns.first), columns.last, [&](int rank) { ids[rank] = -1; });
    if (is_first && row.is_leader()) {
      kept.counts[slot.index] = count;
      kept.log_masses[slot.index] =
          whole ? logf(min(to_weight(mass) / to_weight(whole), 1.0f)) : -kInfinity;
    }

    await_draw();
    if (has_grown || !whole) return;
    const Key token = row.key_of(params.token_ids[row_idx]);
    if (token >= cut) return;
    cut = token;
    mass += row.weights().mass_of(token);
  }
}

}  // namespace pf
