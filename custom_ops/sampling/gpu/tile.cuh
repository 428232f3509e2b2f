// Eight lanes hold a tile of 128 tokens. Which lane holds which token never depends on alignment
// or element type, so the same values give the same sums in any row of any batch.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "sampling/core/params.h"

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

  // For a tile that lies whole in an aligned row.
  PF_DEVICE void load_whole(const T* row, int tile) {
    const T* from = row + static_cast<uint32_t>(tile * kTile + tile_lane() * kRun);
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) runs[run] = Pack<T, kRun>::load(from + run * kRunStride);
  }

  PF_DEVICE void load(const T* row, int vocab, int tile) {
    const uint32_t first = tile * kTile + tile_lane() * kRun;
    const T* from = row + first;
    if ((tile + 1) * kTile <= vocab && is_aligned(row, sizeof runs[0])) {
      load_whole(row, tile);
    } else {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        runs[run] = Pack<T, kRun>::gather(from + run * kRunStride,
                                          vocab - static_cast<int>(first) - run * kRunStride,
                                          from_float<T>(-kInfinity));
      }
    }
  }
};

// Where a tile's edits are, and its words of the bitmask. They load along with the tile.
struct TileChanges {
  uint32_t first_edit = 0, last_edit = 0, allowed[kRuns] = {};

  PF_DEVICE void load(const Scores& source, int64_t row, int tile) {
    if (source.scratch.edits) {
      const uint32_t* starts = source.scratch.edit_starts + row * (source.num_tiles() + 1) + tile;
      first_edit = starts[0];
      last_edit = starts[1];
    }
    if (source.bitmask) {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run)
        allowed[run] = source.bitmask.word(row, tile * kRuns + run);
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

  // Applies the edits and the bitmask. The whole warp calls this.
  PF_DEVICE void adjust(const Scores& source, int64_t row, const TileChanges& changes,
                        float* staging) {
    if (ballot(changes.first_edit != changes.last_edit))
      apply_edits(source.scratch, row, changes, staging + group_idx() * kTile);
    if (!source.bitmask) return;
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (!(changes.allowed[i / kRun] >> tile_lane() * kRun & 1 << i % kRun))
        scores[i] = -kInfinity;
    }
  }

  PF_DEVICE void sanitize(Scale scale) {
    PF_UNROLL
    for (float& score : scores) score = scale.sanitize(score);
  }

  // Returns a floor such that `scores[i] >= floor` says whether the cut keeps a token. Ties differ
  // only within the cut's own tile, where those behind it become NaN.
  PF_DEVICE float floor_for(const Cut& cut) {
    const uint32_t own = cut.token / kTile;
    if (static_cast<uint32_t>(index) == own) {
      const int last = cut.token - token(0);
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (i / kRun * kRunStride + i % kRun > last && scores[i] < cut.above)
          scores[i] = __builtin_nanf("");
      }
    }
    return static_cast<uint32_t>(index) <= own ? cut.score : cut.above;
  }

  // The weight of the tokens that `keeps(score)`, summed over the tile in a fixed order.
  template <class Keeps>
  PF_DEVICE float weigh(const Weights& weights, Keeps keeps) const {
    float sums[2] = {};
    if (weights.linear) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        sums[i % 2] += keeps(scores[i]) ? max(scores[i], 0.0f) : 0.0f;
    } else {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        const float weight = exp2_fast(weights.log2_of(scores[i]));
        if (keeps(scores[i])) sums[i % 2] += weight;
      }
    }
    return group_reduce(sums[0] + sums[1], kTileLanes, Sum{}) *
           (weights.linear ? weights.rate : 1.0f);
  }

  // Sanitising is left until a NaN or an infinity shows in the result, which is rare.
  PF_DEVICE TileSummary summarize(Scale scale) const {
    const TileSummary summary = summarize_as_is(scale);
    if (!ballot(!(summary.weight < kInfinity && summary.best <= scale.largest()))) return summary;
    Tile clean = *this;
    clean.sanitize(scale);
    return clean.summarize_as_is(scale);
  }

 private:
  PF_DEVICE TileSummary summarize_as_is(Scale scale) const {
    float best[2] = {scale.masked(), scale.masked()};
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) best[i % 2] = max(scores[i], best[i % 2]);
    const float top = group_reduce(max(best[0], best[1]), kTileLanes, Max{});
    return {top, weigh(TileSummary::scan_weights(scale, top), [](float) { return true; })};
  }

  // Registers cannot be indexed, so the tile passes through shared memory, where each lane takes
  // one edit. A tile with many edits then costs little more than a tile with one.
  PF_DEVICE void apply_edits(const SamplingScratch& scratch, int64_t row,
                             const TileChanges& changes, float* staged) {
    const Edit* edits = scratch.edits + row * scratch.edit_capacity;
    const float* edited = scratch.edited_scores + row * scratch.edit_capacity;
    auto* own = reinterpret_cast<Vector<float>*>(staged) + tile_lane();
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      own[run * kTileLanes] = Vector<float>::round(scores + run * kRun);
    sync_warp();
    for_each_loaded<4>(
        changes.first_edit + tile_lane(), changes.last_edit, kTileLanes,
        [&](uint32_t entry) { return Pair<Edit, float>{edits[entry], edited[entry]}; },
        [&](uint32_t, Pair<Edit, float> edit) { staged[edit.first % kTile] = edit.second; });
    sync_warp();
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) own[run * kTileLanes].widen(scores + run * kRun);
  }
};

// Whether a row is just its input, which lets kernels leave out most of their loader.
inline bool is_plain(const Scores& scores) {
  return !scores.edits.any() && !scores.bitmask && !scores.scratch.raw_summaries;
}

// The kernels that come before the one that finishes a row.
void count_replay(uint64_t* replay, Stream stream);
void index_edits(const Scores& scores, Stream stream);
void scan_tiles(const Scores& scores, const Filters& filters, Stream stream);

}  // namespace pf
