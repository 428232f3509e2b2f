// What every scan kernel does with a tile. scan.cu says what a summary is.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

constexpr int kScanThreads = 256, kScanLaneGroups = kScanThreads / kTileLanes;

// Which summary gets its moment.
enum class Moments { kNone, kRaw, kProcessed };

// Summarises one tile, and writes that at `at` of the scratch's tables if it `writes`. Unless the
// row is plain, `edit(tile)` applies its changes, and `is_unchanged()` may spare that.
template <bool kPlain, Moments kMoments, class IsUnchanged, class Apply>
PF_DEVICE void scan_tile(const SamplingScratch& scratch, Tile tile, Scale scale, int64_t at,
                         bool writes, IsUnchanged is_unchanged, Apply edit) {
  TileSummary summary{};
  float moment = 0;
  bool knows_best = false;
  if constexpr (!kPlain) {
    if (scratch.raw_summaries) {
      summary =
          tile.summarize(Scale::of(false, 1.0f), kMoments == Moments::kRaw ? &moment : nullptr);
      if (writes) scratch.raw_summaries[at] = summary;
      knows_best = is_unchanged();
    }
    if (!knows_best) edit(tile);
  }

  float* wanted = kMoments == Moments::kProcessed ? &moment : nullptr;
  summary = knows_best ? tile.summarize_under(scale, summary.best, wanted)
                       : tile.summarize(scale, wanted);
  if (writes) scratch.summaries[at] = summary;
  if (writes && kMoments != Moments::kNone) scratch.moments[at] = moment;
}

}  // namespace pf
