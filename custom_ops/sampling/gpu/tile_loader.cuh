// Loads the tiles of one row, of any element type, with their edits and masks.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

// The rows that a kernel is compiled for. Each step up costs a row up to a microsecond.
enum class RowKind {
  kPlain,    // the input as it is
  kEdited,   // with edits and a bitmask too
  kGeneral,  // and in shards, or with more tiles than fit shared memory
};

template <RowKind kKind>
class TileLoader {
  static constexpr bool kPlain = kKind == RowKind::kPlain, kMayShard = kKind == RowKind::kGeneral;

 public:
  // A tile on its way from memory.
  struct Pending {
    int index;
    AnyFloat<StoredTile> stored;
    TileChanges changes;
  };

  PF_DEVICE TileLoader(const Scores& scores, int64_t row)
      : scores_(scores),
        row_(row),
        data_(static_cast<const char*>(scores.data) +
              row * scores.row_stride * size_of(scores.dtype)) {}

  // The edits must have been listed.
  PF_DEVICE void set_edited(bool edited) { edited_ = edited; }

  // Raw tiles are the input as it is.
  PF_DEVICE void set_raw(bool raw) { raw_ = raw; }

  PF_DEVICE bool changes_nothing() const { return !edited_ && !scores_.bitmask; }

  PF_DEVICE TileChanges changes(int index) const {
    TileChanges changes;
    if (!kPlain && !raw_) changes.load(scores_, row_, edited_, index);
    return changes;
  }

  template <class T>
  PF_DEVICE const T* data() const {
    return reinterpret_cast<const T*>(data_);
  }

  PF_DEVICE Pending start(int index) const {
    Pending pending;
    pending.index = index;

    // The 16-bit types load alike.
    const DType dtype = scores_.dtype == DType::kFloat ? DType::kFloat : DType::kHalf;
    pending.stored.fill(dtype, [&](auto& stored, auto type) {
      using T = decltype(type);
      T padding = from_float<T>(-kInfinity);
      if constexpr (sizeof(T) == 2) {
        if (scores_.dtype == DType::kBFloat16)
          padding = bit_cast<T>(from_float<BFloat16>(-kInfinity));
      }
      if (kMayShard) return stored.load(data<T>(), scores_.shards, scores_.vocab, index, padding);
      stored.load(data<T>(), scores_.vocab, index, padding);
    });
    pending.changes = changes(index);
    return pending;
  }

  PF_DEVICE Tile widen(const Pending& pending) const {
    Tile tile;
    pending.stored.visit(scores_.dtype,
                         [&](const auto& stored) { tile = Tile::widen(stored, pending.index); });
    return tile;
  }

  PF_DEVICE void apply_changes(Tile& tile, const TileChanges& changes) const {
    if (!kPlain && !raw_) tile.apply_changes(scores_, row_, changes);
  }

  // The scores are not yet sanitised.
  PF_DEVICE Tile finish(const Pending& pending) const {
    Tile tile = widen(pending);
    apply_changes(tile, pending.changes);
    return tile;
  }

  // For a warp that looks at only one tile: a pack in each of 32 lanes, and -inf in any others.
  struct WarpTile {
    uint32_t first_token;
    float scores[kPackSize];
  };

  PF_DEVICE WarpTile load_by_warp(int index) const {
    WarpTile tile;
    tile.first_token = index * kTile + lane_idx() * kPackSize;
    const int count =
        lane_idx() < kTile / kPackSize ? scores_.vocab - static_cast<int>(tile.first_token) : 0;
    const int word = lane_group_in_warp() % kPacksPerLane;
    const bool edited = !kPlain && !raw_ && edited_, masked = !kPlain && !raw_ && scores_.bitmask;
    const int64_t at = int64_t{row_} * scores_.num_tiles() + index;
    const TileMarks marks = edited ? scores_.scratch.marks[at] : TileMarks{};
    uint32_t first_edit = edited ? scores_.scratch.edit_starts[at] : 0;
    const uint32_t allowed =
        masked ? scores_.bitmask.word(row_, index * kPacksPerLane + word) : ~0u;
    const int64_t offset =
        kMayShard ? scores_.shards.offset_of(tile.first_token) : tile.first_token;
    dispatch_float(scores_.dtype, [&](auto type) {
      using T = decltype(type);
      Pack<T, kPackSize>::gather(data<T>() + offset, count, from_float<T>(-kInfinity))
          .widen(tile.scores);
    });

    if (edited && count > 0) {
      uint32_t own_marks = marks.words[0];
      PF_UNROLL
      for (int next = 1; next < kPacksPerLane; ++next) {
        first_edit += next <= word ? __popc(own_marks) : 0;
        own_marks = next <= word ? marks.words[next] : own_marks;
      }
      edit_pack(tile.scores,
                scores_.scratch.edited_scores + int64_t{row_} * scores_.scratch.max_edits,
                first_edit, own_marks);
    }
    if (masked) mask_pack(tile.scores, allowed);
    return tile;
  }

 private:
  const Scores& scores_;
  const uint32_t row_;
  const char* const data_;
  bool edited_ = false, raw_ = false;
};

}  // namespace pf
