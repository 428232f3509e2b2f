// Summarises a range of tiles in a block that goes on to draw, in place of the scan kernel. So few
// threads keep the memory busy only if one batch of tiles loads while the last is summarised.
#pragma once

#include "sampling/gpu/slicing.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

template <bool kPlain>
class RowScan {
  template <class T>
  struct Batch {
    static constexpr int kTiles = 8 / sizeof(T);
    StoredTile<T> tiles[kTiles];
  };

 public:
  // Starts the first loads, which need no option. The row must hold a whole tile, and suit vectors.
  PF_DEVICE RowScan(const Scores& scores, const TileLoader<kPlain>& loader, TileRange range)
      : scores_(scores),
        loader_(loader),
        start_(range.first + group_idx() - place()),
        end_(min<int>(range.last, scores.vocab / uint32_t{kTile})),
        has_part_(range.first <= end_ && end_ < range.last) {
    first_batch_.fill(scores.dtype, [&](auto& batch, auto) { load(batch, start_); });
  }

  PF_DEVICE void run(Scale scale, TileSummary* summaries) const {
    const auto summarize = [&](Tile tile, const TileChanges& changes, bool counts) {
      loader_.adjust(tile, changes);
      const TileSummary summary = tile.summarize(scale);
      if (counts && tile_lane() == 0) summaries[tile.index] = summary;
    };

    // Whole warps take each turn, since a group needs its warp for shuffles.
    TileChanges next_changes = loader_.changes(own_tile(start_));
    first_batch_.visit(scores_.dtype, [&](auto next) {
      constexpr int kTiles = decltype(next)::kTiles;
      for_each_spread(start_, end_, kTiles * num_groups(), [&](int first) {
        const auto batch = next;
        load(next, first + kTiles * num_groups());
        PF_UNROLL
        for (int i = 0; i < kTiles; ++i) {
          const int turn = first + i * num_groups();
          if (turn >= end_) break;
          const TileChanges changes = next_changes;
          next_changes = loader_.changes(own_tile(turn + num_groups()));
          summarize(Tile::widen(batch.tiles[i], turn + place()), changes, turn + place() < end_);
        }
      });
    });

    if (has_part_ && warp_idx() == num_warps() - 1) {
      const auto part = loader_.start(end_);
      summarize(loader_.widen(part), part.changes, place() == 0);
    }
  }

 private:
  PF_DEVICE static int place() { return lane_idx() / kTileLanes; }

  // A group past the end repeats the last tile.
  PF_DEVICE int own_tile(int turn) const { return min(turn + place(), end_ - 1); }

  template <class T>
  PF_DEVICE void load(Batch<T>& batch, int first) const {
    PF_UNROLL
    for (int i = 0; i < Batch<T>::kTiles; ++i) {
      const int turn = first + i * num_groups();
      if (turn < end_) batch.tiles[i].load_whole(loader_.template data<T>(), own_tile(turn));
    }
  }

  const Scores& scores_;
  const TileLoader<kPlain>& loader_;
  const int start_, end_;  // of the whole tiles
  const bool has_part_;
  AnyFloat<Batch> first_batch_;
};

}  // namespace pf
