// Which lane holds which token of a tile never depends on alignment or element type, so the same
// values give the same sums in any row of any batch. A lane group of eight lanes holds the tile's
// 128 tokens. Each lane has four packs of four consecutive tokens, and the packs of the lanes
// interleave, so that the group's loads coalesce.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "sampling/core/params.h"

namespace pf {

constexpr int kTileLanes = 8, kPackSize = 4, kPacksPerLane = 4;
constexpr int kPerLane = kPackSize * kPacksPerLane;
constexpr int kPackStride = kTileLanes * kPackSize;  // the tokens of one word of a bitmask
static_assert(kPerLane * kTileLanes == kTile);

PF_DEVICE int tile_lane() { return thread_idx() % uint32_t{kTileLanes}; }
PF_DEVICE int lane_group_idx() { return thread_idx() / uint32_t{kTileLanes}; }
PF_DEVICE int lane_group_in_warp() { return lane_idx() / kTileLanes; }
PF_DEVICE int num_lane_groups() { return blockDim.x / kTileLanes; }

// One lane's part of a tile as it lies in memory. Tokens past the vocabulary are -inf.
template <class T>
struct StoredTile {
  Pack<T, kPackSize> packs[kPacksPerLane];

  PF_DEVICE static bool is_pack_aligned(const T* row) { return is_aligned(row, sizeof packs[0]); }

  // For a tile that lies whole in a row that is aligned to packs.
  PF_DEVICE void load_whole(const T* row, int tile) {
    const T* from = row + static_cast<uint32_t>(tile * kTile + tile_lane() * kPackSize);
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack)
      packs[pack] = Pack<T, kPackSize>::load_once(from + pack * kPackStride);
  }

  // With a vocabulary such as 250,002, every other row is aligned only to pairs. kTriesPairs serves
  // those, which repays its longer code in the scan. In the draw it slows aligned rows by up to 6%
  // on an H100, and to move the unaligned loads out of line gains nothing.
  template <bool kTriesPairs = false>
  PF_DEVICE void load(const T* row, int vocab, int tile, T padding = from_float<T>(-kInfinity)) {
    const bool is_whole = (tile + 1) * kTile <= vocab;
    if (__builtin_expect(is_whole && is_pack_aligned(row), true)) return load_whole(row, tile);
    const int first = tile * kTile + tile_lane() * kPackSize;
    if (kTriesPairs && is_whole && is_aligned(row, 2 * sizeof(T))) {
      PF_UNROLL
      for (int pack = 0; pack < kPacksPerLane; ++pack)
        packs[pack] = Pack<T, kPackSize>::load_halves(row + first + pack * kPackStride);
      return;
    }
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      packs[pack] = Pack<T, kPackSize>::gather(row + first + pack * kPackStride,
                                               vocab - first - pack * kPackStride, padding);
    }
  }

  // The same for a row that may lie in shards.
  PF_DEVICE void load(const T* row, const Shards& shards, int vocab, int tile, T padding) {
    static_assert(Shards::kMultiple % kPackSize == 0);
    const int first = tile * kTile + tile_lane() * kPackSize;
    const auto from = [&](int pack) { return row + shards.offset_of(first + pack * kPackStride); };
    if (__builtin_expect((tile + 1) * kTile <= vocab && is_pack_aligned(row), true)) {
      PF_UNROLL
      for (int pack = 0; pack < kPacksPerLane; ++pack)
        packs[pack] = Pack<T, kPackSize>::load_once(from(pack));
      return;
    }
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      packs[pack] =
          Pack<T, kPackSize>::gather(from(pack), vocab - first - pack * kPackStride, padding);
    }
  }

  template <bool kMayShard>
  PF_DEVICE void load_for_scan(const Scores& scores, uint32_t row, int tile) {
    const T* data = static_cast<const T*>(scores.data) + row * scores.row_stride;
    if (!kMayShard || !scores.shards) return load<true>(data, scores.vocab, tile);
    load(data, scores.shards, scores.vocab, tile, from_float<T>(-kInfinity));
  }

  PF_DEVICE void widen(float* values) const {
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) packs[pack].widen(values + pack * kPackSize);
  }
};

// The edits must have been listed.
PF_DEVICE bool is_edited(const Scores& scores, int64_t row) {
  return scores.scratch.is_edited && scores.scratch.is_edited[row];
}

// Where a tile's edits are, and its bitmask. They load along with the tile, each lane taking the
// word of one pack.
struct TileChanges {
  uint32_t marks = 0, first_edit = 0, allowed = 0;

  PF_DEVICE void load(const Scores& source, int64_t row, bool edited, int tile) {
    const int pack = tile_lane() % kPacksPerLane;
    if (edited) {
      marks = source.scratch.marks[row * source.num_tiles() + tile].words[pack];
      first_edit = source.scratch.edit_starts[row * source.num_tiles() + tile];
    }
    if (source.bitmask) allowed = source.bitmask.word(row, tile * kPacksPerLane + pack);
  }

  PF_DEVICE static uint32_t of_pack(uint32_t word, int pack) {
    return shuffle(word, lane_idx() - tile_lane() + pack);
  }
};

// Edits this lane's pack of the 32 tokens that one word of marks covers. Their edited scores start
// at `edited[first]`, so the number of marks before a token says which is its own.
PF_DEVICE void edit_pack(float* scores, const float* edited, uint32_t first, uint32_t marks) {
  const uint32_t shift = tile_lane() * kPackSize, own = marks >> shift;
  first += __popc(marks & ((1u << shift) - 1));
  PF_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
#if PF_PTX
    ptx::load_if(own & 1 << i, edited + first, scores[i]);
#else
    if (own & 1 << i) scores[i] = edited[first];
#endif
    first += own >> i & 1;
  }
}

PF_DEVICE void mask_pack(float* scores, uint32_t allowed) {
  PF_UNROLL
  for (int i = 0; i < kPackSize; ++i) {
    if (!(allowed >> tile_lane() * kPackSize & 1 << i)) scores[i] = -kInfinity;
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
    return index * kTile + i / kPackSize * kPackStride + tile_lane() * kPackSize + i % kPackSize;
  }

  template <class T>
  PF_DEVICE static Tile widen(const StoredTile<T>& stored, int index) {
    Tile tile{index, {}};
    stored.widen(tile.scores);
    return tile;
  }

  // `scores[i]` for an i that is not a constant, which would move the array out of registers.
  PF_DEVICE float score_at(uint32_t i) const {
    float of_pack[kPackSize];
    PF_UNROLL
    for (int j = 0; j < kPackSize; ++j)
      of_pack[j] = choose(i / kPackSize, scores[j], scores[kPackSize + j],
                          scores[2 * kPackSize + j], scores[3 * kPackSize + j]);
    return choose(i % kPackSize, of_pack[0], of_pack[1], of_pack[2], of_pack[3]);
  }

  // Applies the edits and the bitmask. The whole warp calls this.
  PF_DEVICE void apply_changes(const Scores& source, int64_t row, const TileChanges& changes) {
    if (ballot(changes.marks))
      put_edits(source.scratch.edited_scores + row * source.scratch.max_edits, changes.first_edit,
                changes.marks);
    apply_bitmask(source, changes);
  }

  PF_DEVICE void apply_bitmask(const Scores& source, const TileChanges& changes) {
    if (!source.bitmask) return;
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack)
      mask_pack(scores + pack * kPackSize, TileChanges::of_pack(changes.allowed, pack));
  }

  PF_DEVICE void sanitize(Scale scale) {
    PF_UNROLL
    for (float& score : scores) score = scale.sanitize(score);
  }

  // Afterwards, `scores[i] >= result` says whether the cut keeps a token. Only the cut's own tile
  // can hold ties on both sides of the cut, and there those behind it become NaN.
  PF_DEVICE float min_score_for(const Cut& cut) {
    const uint32_t cut_tile = cut.token / kTile;
    if (static_cast<uint32_t>(index) == cut_tile && ~cut.token % kTile) {
      const int last = cut.token - token(0);
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (i / kPackSize * kPackStride + i % kPackSize > last && scores[i] < cut.above)
          scores[i] = __builtin_nanf("");
      }
    }
    return static_cast<uint32_t>(index) <= cut_tile ? cut.score : cut.above;
  }

  // The weight of the tokens that `keeps(score)`, summed over the tile in a fixed order.
  template <class Keeps>
  PF_DEVICE float weigh(const Weights& weights, Keeps keeps) const {
    return group_reduce(sum_own(weights, keeps), kTileLanes, Sum{}) *
           (weights.are_probs ? weights.rate : 1.0f);
  }

  // This lane's part of that.
  template <class Keeps>
  PF_DEVICE float weigh_own(const Weights& weights, Keeps keeps) const {
    return sum_own(weights, keeps) * (weights.are_probs ? weights.rate : 1.0f);
  }

  // This lane's part of the sum of the moments of the logits that `keeps(score)`.
  template <class Keeps>
  PF_DEVICE float own_moment(const Weights& weights, Keeps keeps) const {
    float sums[2] = {};
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const float moment = weights.moment(scores[i]);
      if (keeps(scores[i])) sums[i % 2] += moment;
    }
    return sums[0] + sums[1];
  }

  // Sanitising is left until a NaN or an infinity shows in the result, which is rare. With
  // `moment`, the scores are logits, and it gets the sum of their moments.
  PF_DEVICE TileSummary summarize(Scale scale, float* moment = nullptr) {
    PF_UNROLL_BY(1)
    for (bool is_sanitized = false;; is_sanitized = true) {
      const TileSummary summary = summarize_under(scale, best(scale), moment);
      if (!ballot(!(summary.weight < kInfinity && summary.best <= scale.largest())) || is_sanitized)
        return summary;
      sanitize(scale);
    }
  }

  // The same for a tile whose best score an earlier summary has found.
  PF_DEVICE TileSummary summarize_under(Scale scale, float best, float* moment = nullptr) const {
    const Weights weights = TileSummary::scan_weights(scale, best);
    const auto all = [](float) { return true; };
    const float own = moment ? own_moment(weights, all) : 0, weight = weigh(weights, all);
    if (moment) *moment = group_reduce(own, kTileLanes, Sum{});
    return {best, weight};
  }

 private:
  template <class Keeps>
  PF_DEVICE float sum_own(const Weights& weights, Keeps keeps) const {
    float sums[2] = {};
    if (weights.are_probs) {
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
    return sums[0] + sums[1];
  }

  PF_DEVICE float best(Scale scale) const {
    float own[2] = {scale.masked(), scale.masked()};
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) own[i % 2] = max(scores[i], own[i % 2]);
    return group_reduce(max(own[0], own[1]), kTileLanes, Max{});
  }

  PF_DEVICE void put_edits(const float* edited, uint32_t next, uint32_t word) {
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      const uint32_t marks = TileChanges::of_pack(word, pack);
      edit_pack(scores + pack * kPackSize, edited, next, marks);
      next += __popc(marks);
    }
  }
};

}  // namespace pf
