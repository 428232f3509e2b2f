// A row's normaliser and entropy need only its tiles' summaries and moments. Each tile is rescaled
// to the row's best score and rounded to an integer, so the sums do not depend on the block's size.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/core/params.h"

namespace pf {

constexpr int kMaxSumThreads = 512;

inline LaunchShape row_sums_shape(const Scores& scores) {
  const int threads = scores.num_rows <= 2 * runtime::sm_count() ? kMaxSumThreads : 128;
  return {scores.num_rows, min(threads, round_up(scores.num_tiles(), kWarpSize)),
          sizeof(Block::Mailbox)};
}

// The whole block calls this, once.
PF_DEVICE RowSums sum_row(const Scores& scores, int64_t row, Scale scale) {
  const SamplingScratch& scratch = scores.scratch;
  const int num_tiles = scores.num_tiles();
  const TileSummary* summaries =
      (scratch.are_moments_raw ? scratch.raw_summaries : scratch.summaries) + row * num_tiles;
  const float* moments = scratch.moments + row * num_tiles;
  const auto for_each_tile = [&](auto visit) {
    using Loaded = Pair<TileSummary, float>;
    for_each_loaded<4>(
        thread_idx(), num_tiles, num_threads(),
        [&](int tile) { return Loaded{summaries[tile], moments[tile]}; },
        [&](int, Loaded tile) { visit(tile.first, tile.second); });
  };
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));

  float best = -kInfinity;
  for_each_tile([&](TileSummary tile, float) { best = max(tile.best, best); });
  best = from_ordered(block.reduce(to_ordered(best), Max{}));

  const Weights weights(scale, best);
  Mass total = 0, moment = 0;
  for_each_tile([&](TileSummary tile, float own) {
    total += to_mass(tile.weight_under(weights));
    moment += to_mass(tile.moment_under(weights, own));
  });
  const Pair<Mass, Mass> sums = block.reduce_both(total, moment, Sum{});
  return {weights, sums.first, sums.second};
}

}  // namespace pf
