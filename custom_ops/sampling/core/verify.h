// Speculative verification. Every row yields a token that follows its own distribution, whatever
// was drafted. A request's output is those tokens, up to the first that differs from its draft.
#pragma once

#include "sampling/core/params.h"

namespace pf {

constexpr int kMaxDrafts = 255;

// The drafter's distribution at one position. NaN counts as 0.
struct Proposal {
  Reals probs;  // null if there is none
  int64_t draft = -1;
  float chance = 0;  // of the draft

  PF_HD static float sanitize(float prob) { return clamp(prob, 0.0f, 1.0f); }
};

struct VerifyParams {
  DrawParams draw;       // its tokens and their flags go to scratch, by row
  int64_t num_rows = 0;  // of which `draw` may have only one rank's share
  IdLists drafts;
  Integers row_starts;
  uint32_t* row_slots = nullptr;  // with those, the scratch behind `Slots::of_rows`
  Reals draft_probs;
  int64_t probs_stride = 0;

  PF_HD uint32_t per_request() const { return draw.scores.slots.per_request; }
  PF_HD uint32_t num_slots() const { return draw.scores.num_requests * per_request(); }

  // The row that the layout gives a position, or -1. Under bad `row_starts` two requests may claim
  // one row, and the earlier gets it.
  PF_HD int64_t claimed_row(uint32_t request, uint32_t position) const {
    if (!row_starts) return request * per_request() + position;
    int64_t bounds[2];
    row_starts.gather<2>(request, 1, 2, bounds);
    const int64_t end = clamp<int64_t>(bounds[1], 0, num_rows);
    return 0 <= bounds[0] && bounds[0] < end - position ? bounds[0] + position : -1;
  }

  PF_HD int64_t own_row(uint32_t request, uint32_t position) const {
    const int64_t row = claimed_row(request, position);
    return row >= 0 && draw.scores.slots[row].index == request * per_request() + position ? row
                                                                                          : -1;
  }

  // -1 at a request's last row, whatever the buffer holds, and for an id that no row has.
  PF_HD int64_t draft_at(uint32_t request, uint32_t position) const {
    if (position + 1 >= per_request()) return -1;
    const int64_t id = drafts.at(request, position);
    return claimed_row(request, position + 1) >= 0 && 0 <= id && id < draw.scores.width ? id : -1;
  }

  // A draft that its own distribution gives no chance was not drawn from it, and has no proposal.
  PF_HD Proposal proposal_at(Slot slot) const {
    const int64_t draft = draft_at(slot.request, slot.position);
    if (draft < 0) return {{}, -1, 0};
    const int64_t first = (slot.index - slot.request) * probs_stride;
    const Reals probs{
        static_cast<const char*>(draft_probs.data) + first * size_of(draft_probs.dtype),
        draft_probs.dtype};
    const float chance = Proposal::sanitize(probs[draft]);
    return {chance > 0 ? probs : Reals{}, draft, chance};
  }
};

// Puts two lists side by side, for each request. A second list in `Edits` would slow every call.
struct JoinListsParams {
  IdLists first, second;
  int64_t num_rows = 0;
  int64_t* out = nullptr;

  PF_HD int width() const { return first.width + second.width; }
  PF_HD int64_t count() const { return num_rows * width(); }

  PF_HD void write(int64_t index) const {
    const int64_t row = index / width(), column = index % width();
    out[index] =
        column < first.width ? first.at(row, column) : second.at(row, column - first.width);
  }
};

void run_gpu(const JoinListsParams& params, Stream stream);
inline void run_cpu(const JoinListsParams& params) { write_each_on_cpu(params); }

// These draw every row's token. emit.h then makes the outputs.
void run_gpu(const VerifyParams& params, Stream stream);
void run_cpu(const VerifyParams& params);

}  // namespace pf
