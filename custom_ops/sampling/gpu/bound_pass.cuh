// Loads the tiles that a cut reaches, and replaces the bounds on their kept mass by that mass,
// until a limit no longer lies between the row's two bounds. mass_bounds.cuh says when, and in what
// order.
#pragma once

#include "common/cluster.cuh"
#include "sampling/gpu/tile_list.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

struct Bounds {
  float upper = 0, lower = 0;
};

// A limit, with a margin for rounding. Bounds are summed as 32-bit shares of the row's total, which
// takes one step in a warp.
struct MassLimit {
  float under, over, unit, units_in_one;

  PF_DEVICE MassLimit(float limit, float total)
      : under(limit - 0x1p-16f * total),
        over(limit + 0x1p-16f * total),
        unit(0x1p-30f * total),
        units_in_one(reciprocal(unit)) {}

  PF_DEVICE bool is_settled_by(Bounds bounds) const {
    return bounds.upper < under || bounds.lower > over;
  }

  PF_DEVICE uint32_t to_word(float x) const { return static_cast<int>(rintf(x * units_in_one)); }
  PF_DEVICE float from_word(uint32_t word) const { return static_cast<int>(word) * unit; }
  PF_DEVICE Words to_words(Bounds x) const { return {to_word(x.upper), to_word(x.lower)}; }
  PF_DEVICE Bounds from_words(Words x) const { return {from_word(x.first), from_word(x.second)}; }
};

// If a tile's best score is over the cut's, the cut keeps that token and drops at most the 127
// others, none of which weighs more than the cut's score does.
PF_DEVICE float least_kept(const Cut& cut, const Weights& weights, TileSummary tile) {
  const float least = max(weights(tile.best), tile.weight - (kTile - 1) * weights(cut.score));
  return tile.best > cut.score ? least : 0;
}

struct BoundPass {
  Cut cut;
  Weights weights;
  MassLimit limit;
  Bounds given;
  const TileSummary* summaries;
  TileList::TwoClasses order;
  int most_listed;  // by any block of the cluster
  int interval;     // the steps between two sums
  bool is_split;

  // A loop of its own for float32 logits, with fewer branches, is no faster on an H200.
  // Each tile goes to `prepare(tile)`, and then to `also(tile, min_score, kept)` with this lane's
  // part of its kept mass.
  template <class Loader, class Prepare, class Also>
  PF_DEVICE Bounds run(const Loader& loader, Block& block, Cluster& cluster, Prepare prepare,
                       Also also) const {
    Bounds bounds, change;
    order.visit_until(
        loader, most_listed, interval,
        [&](Tile& tile, bool is_active) {
          prepare(tile);
          const TileSummary whole = summaries[tile.index];
          const float min_score = tile.min_score_for(cut), known = least_kept(cut, weights, whole);
          const float kept = tile.weigh_own(weights, [=](float x) { return x >= min_score; });
          if (!is_active) return;
          change.upper += kept - whole.weight / kTileLanes;
          change.lower += kept - known / kTileLanes;
          also(tile, min_score, kept);
        },
        [&] {
          const Words own = block.reduce(limit.to_words(change), Sum{});
          const Bounds sums = limit.from_words(is_split ? cluster.reduce(own, Sum{}) : own);
          bounds = {given.upper + sums.upper, given.lower + sums.lower};
          return limit.is_settled_by(bounds);
        });
    return bounds;
  }
};

}  // namespace pf
