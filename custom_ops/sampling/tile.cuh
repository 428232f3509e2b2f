// Eight lanes hold a tile of 128 tokens. Which lane holds which token never depends on alignment
// or element type, so the same values give the same sums in any row of any batch.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "sampling/sampling.h"

namespace pf {

constexpr int kTileLanes = 8, kRun = 4, kRuns = 4, kPerLane = kRun * kRuns;
constexpr int kRunStride = kTileLanes * kRun;  // one word of a bitmask
static_assert(kPerLane * kTileLanes == kTile);

PF_DEVICE int tile_lane() { return threadIdx.x % kTileLanes; }
PF_DEVICE int group_idx() { return threadIdx.x / kTileLanes; }
PF_DEVICE int num_groups() { return blockDim.x / kTileLanes; }

// Shared memory for `Tile::apply_edits`.
PF_HD size_t staging_bytes(const Scores& scores, int threads) {
  return scores.edits.any() ? threads * kPerLane * sizeof(float) : 0;
}

// One lane's part of a tile as it lies in memory. Tokens past the vocabulary are -inf.
template <class T>
struct StoredTile {
  Pack<T, kRun> runs[kRuns];

  PF_DEVICE void load(const Scores& scores, int64_t row, int tile) {
    const int first = tile * kTile + tile_lane() * kRun;
    const T* from = static_cast<const T*>(scores.data) + row * scores.width + first;
    if ((tile + 1) * kTile <= scores.vocab && is_aligned(from, sizeof runs[0])) {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run)
        runs[run] = Pack<T, kRun>::load(from + run * kRunStride);
    } else {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        runs[run] =
            Pack<T, kRun>::gather(from + run * kRunStride, scores.vocab - first - run * kRunStride,
                                  from_float<T>(-kInfinity));
      }
    }
  }
};

struct Tile {
  int index;
  float scores[kPerLane];

  PF_DEVICE uint32_t token(int i) const {
    return index * kTile + i / kRun * kRunStride + tile_lane() * kRun + i % kRun;
  }

  template <class T>
  PF_DEVICE static Tile widen(const StoredTile<T>& stored, int index) {
    Tile tile{index, {}};
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) stored.runs[run].widen(tile.scores + run * kRun);
    return tile;
  }

  PF_DEVICE static Tile load(const Scores& scores, int64_t row, int index) {
    Tile tile;
    dispatch_float(scores.dtype, [&](auto type) {
      StoredTile<decltype(type)> stored;
      stored.load(scores, row, index);
      tile = widen(stored, index);
    });
    return tile;
  }

  // Applies the bitmask and the edits. The whole warp calls this.
  PF_DEVICE void adjust(const Scores& source, int64_t row, float* staging) {
    uint32_t allowed[kRuns];
    if (source.bitmask) {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run)
        allowed[run] = source.mask_word(row, index * kRuns + run);
    }
    if (source.scratch.edits) apply_edits(source, row, staging + group_idx() * kTile);
    if (source.bitmask) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (!(allowed[i / kRun] >> tile_lane() * kRun & 1 << i % kRun)) scores[i] = -kInfinity;
      }
    }
  }

  PF_DEVICE void sanitize(Scale scale) {
    PF_UNROLL
    for (float& score : scores) score = scale.sanitize(score);
  }

  // The weight of the tokens that `keeps(i)`, summed over the tile in a fixed order.
  template <class Keeps>
  PF_DEVICE float weigh(const Weights& weights, Keeps keeps) const {
    float sums[2] = {};
    if (weights.linear) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) sums[i % 2] += keeps(i) ? scores[i] : 0.0f;
    } else {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        sums[i % 2] += keeps(i) ? exp2_fast(weights.log2_of(scores[i])) : 0.0f;
    }
    return group_reduce(sums[0] + sums[1], kTileLanes, Sum{}) *
           (weights.linear ? weights.rate : 1.0f);
  }

  PF_DEVICE TileSummary summarize(Scale scale) const {
    float best = scores[0];
    PF_UNROLL
    for (int i = 1; i < kPerLane; ++i) best = max(best, scores[i]);
    best = group_reduce(best, kTileLanes, Max{});
    return {best, weigh(TileSummary::scan_weights(scale, best), [](int) { return true; })};
  }

 private:
  // Registers cannot be indexed, so the tile passes through shared memory, where each lane takes
  // one edit. A tile with many edits then costs little more than a tile with one.
  PF_DEVICE void apply_edits(const Scores& source, int64_t row, float* staged) {
    const SamplingScratch& scratch = source.scratch;
    const uint32_t* starts = scratch.edit_starts + row * (source.num_tiles() + 1) + index;
    const uint32_t first = starts[0], last = starts[1];
    if (!ballot(first != last)) return;

    float* own = staged + tile_lane() * kRun;
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      Vector<float>::round(scores + run * kRun).store(own + run * kRunStride);
    sync_warp();
    for (uint32_t entry = first + tile_lane(); entry < last; entry += kTileLanes) {
      const int64_t at = row * scratch.edit_capacity + entry;
      const Edit edit = scratch.edits[at];
      float& score = staged[edit % kTile];
      score = source.edits.apply(row, score, edit, scratch.bias_slots ? scratch.bias_slots[at] : 0);
    }
    sync_warp();
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      Vector<float>::load(own + run * kRunStride).widen(scores + run * kRun);
  }
};

// The kernels that come before the one that finishes a row.
void index_edits(const Scores& scores, Stream stream);
void scan_tiles(const Scores& scores, const Filters& filters, Stream stream);

}  // namespace pf
