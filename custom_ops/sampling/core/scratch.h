// Lays the scratch of a call out in one allocation, since each costs the host a microsecond.
#pragma once

#include <type_traits>

#include "sampling/core/params.h"

namespace pf {

// Edits get their scratch whenever there can be any.
struct ScratchNeeds {
  bool summaries = false, raw_summaries = false, replay = false;
  bool report = false;  // beside a draw
};

// Points `scores.scratch` into `memory`, and returns the bytes used. Null only counts them.
inline int64_t lay_out_scratch(Scores& scores, ScratchNeeds needs, char* memory) {
  int64_t bytes = 0;
  const auto carve = [&](auto*& part, bool needed, int64_t count) {
    if (!needed) return;
    if (memory) part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(memory + bytes);
    bytes += round_up(count * sizeof *part, alignof(TileMarks));
  };
  SamplingScratch& scratch = scores.scratch;
  scratch.max_edits = scores.edits.max_edits(scores.vocab);
  const int64_t rows = scores.num_rows, tiles = rows * scores.num_tiles(),
                edits = rows * scratch.max_edits;
  carve(scratch.replay, needs.replay, rows);
  carve(scratch.summaries, needs.summaries, tiles);
  carve(scratch.raw_summaries, needs.raw_summaries, tiles);
  carve(scratch.tile_states, needs.summaries && scores.num_tiles() > kMaxSharedTiles,
        (1 + needs.report) * tiles);
  carve(scratch.is_edited, edits, rows);
  carve(scratch.marks, edits, tiles);
  carve(scratch.edit_starts, edits, tiles);
  carve(scratch.edited_scores, edits, edits);
  carve(scratch.bias_ends, edits && scores.edits.bias.width, edits);
  return bytes;
}

}  // namespace pf
