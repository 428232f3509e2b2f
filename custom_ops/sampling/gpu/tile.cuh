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

PF_DEVICE int tile_lane() { return thread_idx() % uint32_t{kTileLanes}; }
PF_DEVICE int group_idx() { return thread_idx() / uint32_t{kTileLanes}; }
PF_DEVICE int num_groups() { return blockDim.x / kTileLanes; }

// One lane's part of a tile as it lies in memory. Tokens past the vocabulary are -inf.
template <class T>
struct StoredTile {
  Pack<T, kRun> runs[kRuns];

  PF_DEVICE static bool suits_vectors(const T* row) { return is_aligned(row, sizeof runs[0]); }

  // For a tile that lies whole in a row that suits vectors.
  PF_DEVICE void load_whole(const T* row, int tile) {
    const T* from = row + static_cast<uint32_t>(tile * kTile + tile_lane() * kRun);
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      runs[run] = Pack<T, kRun>::load_once(from + run * kRunStride);
  }

  // With a vocabulary such as 250,002, every other row is aligned only to pairs. kTriesPairs serves
  // those, which repays its longer code in the scan but not in the draw.
  template <bool kTriesPairs = false>
  PF_DEVICE void load(const T* row, int vocab, int tile, T padding = from_float<T>(-kInfinity)) {
    const bool is_whole = (tile + 1) * kTile <= vocab;
    if (__builtin_expect(is_whole && suits_vectors(row), true)) return load_whole(row, tile);
    const int first = tile * kTile + tile_lane() * kRun;
    if (kTriesPairs && is_whole && is_aligned(row, 2 * sizeof(T))) {
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run)
        runs[run] = Pack<T, kRun>::load_halves(row + first + run * kRunStride);
      return;
    }
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = Pack<T, kRun>::gather(row + first + run * kRunStride,
                                        vocab - first - run * kRunStride, padding);
    }
  }

  PF_DEVICE void widen(float* values) const {
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) runs[run].widen(values + run * kRun);
  }
};

// The edits must have been listed.
PF_DEVICE bool is_edited(const Scores& scores, int64_t row) {
  return scores.scratch.is_edited && scores.scratch.is_edited[row];
}

// Where a tile's edits are, and its bitmask. They load along with the tile, each lane taking the
// word of one run.
struct TileChanges {
  uint32_t marks = 0, first_edit = 0, allowed = 0;

  PF_DEVICE void load(const Scores& source, int64_t row, bool edited, int tile) {
    const int run = tile_lane() % kRuns;
    if (edited) {
      marks = source.scratch.marks[row * source.num_tiles() + tile].words[run];
      first_edit = source.scratch.edit_starts[row * source.num_tiles() + tile];
    }
    if (source.bitmask) allowed = source.bitmask.word(row, tile * kRuns + run);
  }

  PF_DEVICE static uint32_t of_run(uint32_t word, int run) {
    return shuffle(word, lane_idx() - tile_lane() + run);
  }
};

// For this lane's run within one word of marks, whose edited scores start at `edited[first]`. The
// marks before a token say which is its own.
PF_DEVICE void edit_run(float* scores, const float* edited, uint32_t first, uint32_t marks) {
  const uint32_t shift = tile_lane() * kRun, own = marks >> shift;
  first += __popc(marks & ((1u << shift) - 1));
  PF_UNROLL
  for (int i = 0; i < kRun; ++i) {
#if PF_PTX
    ptx::load_if(own & 1 << i, edited + first, scores[i]);
#else
    if (own & 1 << i) scores[i] = edited[first];
#endif
    first += own >> i & 1;
  }
}

PF_DEVICE void mask_run(float* scores, uint32_t allowed) {
  PF_UNROLL
  for (int i = 0; i < kRun; ++i) {
    if (!(allowed >> tile_lane() * kRun & 1 << i)) scores[i] = -kInfinity;
  }
}

PF_DEVICE float choose(uint32_t which, float a, float b, float c, float d) {
  const float low = which & 1 ? b : a, high = which & 1 ? d : c;
  return which & 2 ? high : low;
}

struct Tile {
  int index;
  float scores[kPerLane];

  PF_DEVICE uint32_t token(uint32_t i) const {
    return index * kTile + i / kRun * kRunStride + tile_lane() * kRun + i % kRun;
  }

  template <class T>
  PF_DEVICE static Tile widen(const StoredTile<T>& stored, int index) {
    Tile tile{index, {}};
    stored.widen(tile.scores);
    return tile;
  }

  // `scores[i]` for an i that is not a constant, which would move the array out of registers.
  PF_DEVICE float score_at(uint32_t i) const {
    float of_run[kRun];
    PF_UNROLL
    for (int j = 0; j < kRun; ++j)
      of_run[j] =
          choose(i / kRun, scores[j], scores[kRun + j], scores[2 * kRun + j], scores[3 * kRun + j]);
    return choose(i % kRun, of_run[0], of_run[1], of_run[2], of_run[3]);
  }

  // Applies the edits and the bitmask. The whole warp calls this.
  PF_DEVICE void adjust(const Scores& source, int64_t row, const TileChanges& changes) {
    if (ballot(changes.marks))
      put_edits(source.scratch.edited_scores + row * source.scratch.max_edits, changes.first_edit,
                changes.marks);
    if (!source.bitmask) return;
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run)
      mask_run(scores + run * kRun, TileChanges::of_run(changes.allowed, run));
  }

  PF_DEVICE void sanitize(Scale scale) {
    PF_UNROLL
    for (float& score : scores) score = scale.sanitize(score);
  }

  // Returns a floor such that `scores[i] >= floor` says whether the cut keeps a token. Ties differ
  // only within the cut's own tile, where those behind it become NaN.
  PF_DEVICE float floor_for(const Cut& cut) {
    const uint32_t own = cut.token / kTile;
    if (static_cast<uint32_t>(index) == own && ~cut.token % kTile) {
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
  PF_DEVICE TileSummary summarize(Scale scale) {
    PF_UNROLL_BY(1)
    for (bool is_clean = false;; is_clean = true) {
      const TileSummary summary = summarize_as_is(scale);
      if (!ballot(!(summary.weight < kInfinity && summary.best <= scale.largest())) || is_clean)
        return summary;
      sanitize(scale);
    }
  }

 private:
  PF_DEVICE TileSummary summarize_as_is(Scale scale) const {
    float best[2] = {scale.masked(), scale.masked()};
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) best[i % 2] = max(scores[i], best[i % 2]);
    const float top = group_reduce(max(best[0], best[1]), kTileLanes, Max{});
    return {top, weigh(TileSummary::scan_weights(scale, top), [](float) { return true; })};
  }

  PF_DEVICE void put_edits(const float* edited, uint32_t next, uint32_t word) {
    PF_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t marks = TileChanges::of_run(word, run);
      edit_run(scores + run * kRun, edited, next, marks);
      next += __popc(marks);
    }
  }
};

}  // namespace pf
