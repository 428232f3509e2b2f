// Loads the tiles of one row, of any element type, with their edits and masks.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

// With kPlain, the row has no edits and no bitmask.
template <bool kPlain>
class TileLoader {
 public:
  // A tile on its way from memory.
  struct Pending {
    int index;
    AnyFloat<StoredTile> stored;
    TileChanges changes;
  };

  PF_DEVICE TileLoader(const Scores& scores, int64_t row, float* staging)
      : scores_(scores),
        row_(row),
        data_(static_cast<const char*>(scores.data) +
              row * scores.row_stride * size_of(scores.dtype)),
        staging_(staging) {}

  // Raw tiles are the input as it is.
  PF_DEVICE void set_raw(bool raw) { raw_ = raw; }

  PF_DEVICE Pending start(int index) const {
    Pending pending;
    pending.index = index;
    pending.stored.fill(scores_.dtype, [&](auto& stored, auto type) {
      stored.load(reinterpret_cast<const decltype(type)*>(data_), scores_.vocab, index);
    });
    if (!kPlain && !raw_) pending.changes.load(scores_, row_, index);
    return pending;
  }

  // The whole warp calls these. The scores are not yet sanitised.
  PF_DEVICE Tile finish(const Pending& pending) const {
    Tile tile;
    pending.stored.visit(scores_.dtype,
                         [&](const auto& stored) { tile = Tile::widen(stored, pending.index); });
    if (!kPlain && !raw_) tile.adjust(scores_, row_, pending.changes, staging_);
    return tile;
  }

  PF_DEVICE Tile load(int index) const { return finish(start(index)); }

  // One batch of tiles loads while the last is summarised. The row must be aligned.
  PF_DEVICE void summarize_all(Scale scale, TileSummary* summaries) const {
    const int num_whole = scores_.vocab / kTile, place = lane_idx() / kTileLanes,
              step = num_groups();
    dispatch_float(scores_.dtype, [&](auto type) {
      using T = decltype(type);
      const T* data = reinterpret_cast<const T*>(data_);
      constexpr int kBatch = 8 / sizeof(T);
      struct Batch {
        StoredTile<T> at[kBatch];
      } next;
      const auto start_loading = [&](int first) {
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i)
          next.at[i].load_whole(data, min(first + place + i * step, num_whole - 1));
      };

      // Whole warps take each turn, since a group needs its warp for shuffles.
      start_loading(group_idx() - place);
      for_each_spread(group_idx() - place, num_whole, kBatch * step, [&](int first) {
        const Batch batch = next;
        start_loading(first + kBatch * step);
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int index = first + place + i * step;
          const TileSummary summary = Tile::widen(batch.at[i], index).summarize(scale);
          if (tile_lane() == 0 && index < num_whole) summaries[index] = summary;
        }
      });
    });
    if (num_whole < scores_.num_tiles() && warp_idx() == 0) {
      const TileSummary summary = load(num_whole).summarize(scale);
      if (thread_idx() == 0) summaries[num_whole] = summary;
    }
    __syncthreads();
  }

 private:
  const Scores& scores_;
  const int64_t row_;
  const char* const data_;
  float* const staging_;
  bool raw_ = false;
};

}  // namespace pf
