// Lays the scratch of a call out in one allocation, since each costs the host a microsecond.
#pragma once

#include "sampling/core/params.h"

namespace pf {

// Edits get their scratch whenever there can be any.
struct ScratchNeeds {
  bool summaries = false, raw_summaries = false, moments = false, raw_moments = false;
  bool replay = false;
  int row_kernels = 1;  // that may each hold a row at the same time

  static ScratchNeeds of(const DrawParams& params, bool replay = false) {
    const bool raw_moments = params.entropy_mode == Report::kRawLogprobs;
    return {.summaries = true,
            .raw_summaries = params.report == Report::kRawLogprobs || raw_moments,
            .moments = params.sums_moments(),
            .raw_moments = raw_moments,
            .replay = replay,
            .row_kernels = 1 + params.reports() + params.finds_kept()};
  }
};

// Points one part after another into `memory`. Null only counts their bytes.
class ScratchLayout {
 public:
  explicit ScratchLayout(char* memory) : memory_(memory) {}

  int64_t bytes() const { return bytes_; }

  template <class T>
  void carve(T*& part, bool needed, int64_t count) {
    if (!needed) return;
    if (memory_) part = reinterpret_cast<T*>(memory_ + bytes_);
    bytes_ += round_up(count * sizeof(T), alignof(TileMarks));
  }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

inline void lay_out_scratch(Scores& scores, ScratchNeeds needs, ScratchLayout& layout) {
  SamplingScratch& scratch = scores.scratch;
  scratch.max_edits =
      scores.requests ? scores.num_tiles() * kTile : scores.edits.max_edits(scores.vocab);
  const int64_t rows = scores.num_rows, tiles = rows * scores.num_tiles(),
                edits = rows * scratch.max_edits;
  layout.carve(scratch.replay, needs.replay, rows);
  layout.carve(scratch.summaries, needs.summaries, tiles);
  layout.carve(scratch.raw_summaries, needs.raw_summaries, tiles);
  layout.carve(scratch.moments, needs.moments, tiles);
  scratch.are_moments_raw = needs.raw_moments;
  layout.carve(scratch.tile_states,
               needs.summaries && needs.row_kernels && scores.num_tiles() > kMaxSharedTiles,
               needs.row_kernels * tiles);
  layout.carve(scratch.is_edited, edits, rows);
  layout.carve(scratch.marks, edits, tiles);
  layout.carve(scratch.edit_starts, edits, tiles);
  layout.carve(scratch.edited_scores, edits, edits);
  layout.carve(scratch.bias_ends, edits && scores.edits.bias.width, edits);
}

}  // namespace pf
