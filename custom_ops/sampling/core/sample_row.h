// What the draw ops write for one row: its token, and whether it had any.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

template <class Row>
PF_HD void sample_row(Row& row, const DrawParams& params, int64_t row_idx, const Request& request,
                      const Random& random) {
  row.open(request.scale, false);
  row.seed(random);
  const bool valid = row.best_score() > request.scale.masked();
  Drawn drawn{first_key(request.scale.masked()), 1.0f};
  if (valid) drawn.token = row.specialized(DrawTopPOnly{request});
  if (drawn.token == kNoKey && !draw_small_top_k(row, request, drawn)) {
    Attempts attempts;
    drawn.token = draw_large_top_k(row, request, attempts);
    if (drawn.token == kNoKey)
      drawn = row.within_best(request.greedy ? 0 : request.top_k, DrawToken{request, attempts});
  }
  if (!row.is_leader()) return;

  const int64_t id = token_of(drawn.token);
  params.token_ids[row_idx] = id;
  if (params.valid) params.valid[row_idx] = valid;
  if (params.probs) {
    const float score = score_of(drawn.token);  // saves a load, unless sanitising changed it
    const float unit = request.greedy && request.renormalized && valid ? score : drawn.unit;
    const bool is_input = 0 < score && score < request.scale.largest();
    params.probs.set(row_idx, (is_input ? score : params.scores.input(row_idx, id)) / unit);
  }
}

}  // namespace pf
