// Writes the same summaries as the scan kernel, for a range of tiles, from a block that goes on to
// draw. So few threads keep the memory busy only by double buffering: one batch of tiles loads
// while the one before it is summarised.
#pragma once

#include "sampling/gpu/slicing.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

template <RowKind kKind>
class FusedScan {
  template <class T>
  struct Batch {
    static constexpr int kTiles = 8 / sizeof(T);
    StoredTile<T> tiles[kTiles];
  };

 public:
  // Starts the first loads, which need no option. The row must hold a whole tile, and be aligned
  // to packs.
  PF_DEVICE FusedScan(const Scores& scores, const TileLoader<kKind>& loader, TileRange range)
      : scores_(scores),
        loader_(loader),
        start_(range.first + lane_group_idx() - lane_group_in_warp()),
        end_(min<int>(range.last, scores.vocab / uint32_t{kTile})),
        has_partial_tile_(range.first <= end_ && end_ < range.last) {
    first_batch_.fill(scores.dtype, [&](auto& batch, auto) { load(batch, start_); });
  }

  // A server has edits ready for every row and uses few, so a row with none gets a shorter loop.
  PF_DEVICE void run(Scale scale, TileSummary* summaries) const {
    if (kKind == RowKind::kPlain || loader_.changes_nothing()) return scan<false>(scale, summaries);
    scan<true>(scale, summaries);
  }

 private:
  template <bool kChanges>
  PF_DEVICE void scan(Scale scale, TileSummary* summaries) const {
    const auto changes_at = [&](int warp_first) {
      return kChanges ? loader_.changes(own_tile(warp_first)) : TileChanges{};
    };
    const auto summarize = [&](Tile tile, const TileChanges& changes, bool is_active) {
      if (kChanges) loader_.apply_changes(tile, changes);
      const TileSummary summary = tile.summarize(scale);
      if (is_active && tile_lane() == 0) summaries[tile.index] = summary;
    };

    // Whole warps take each step, since a lane group needs its warp for shuffles.
    TileChanges next_changes = changes_at(start_);
    first_batch_.visit(scores_.dtype, [&](auto next) {
      constexpr int kTiles = decltype(next)::kTiles;
      for_each_spread(start_, end_, kTiles * num_lane_groups(), [&](int first) {
        const auto batch = next;
        load(next, first + kTiles * num_lane_groups());
        PF_UNROLL
        for (int i = 0; i < kTiles; ++i) {
          const int warp_first = first + i * num_lane_groups();
          if (warp_first >= end_) break;
          const TileChanges changes = next_changes;
          next_changes = changes_at(warp_first + num_lane_groups());
          summarize(Tile::widen(batch.tiles[i], warp_first + lane_group_in_warp()), changes,
                    warp_first + lane_group_in_warp() < end_);
        }
      });
    });

    if (has_partial_tile_ && warp_idx() == num_warps() - 1) {
      const auto partial = loader_.start(end_);
      summarize(loader_.widen(partial), partial.changes, lane_group_in_warp() == 0);
    }
  }

  // A lane group past the end repeats the last tile.
  PF_DEVICE int own_tile(int warp_first) const {
    return min(warp_first + lane_group_in_warp(), end_ - 1);
  }

  template <class T>
  PF_DEVICE void load(Batch<T>& batch, int first) const {
    PF_UNROLL
    for (int i = 0; i < Batch<T>::kTiles; ++i) {
      const int warp_first = first + i * num_lane_groups();
      if (warp_first < end_)
        batch.tiles[i].load_whole(loader_.template data<T>(), own_tile(warp_first));
    }
  }

  const Scores& scores_;
  const TileLoader<kKind>& loader_;
  const int start_, end_;  // of the whole tiles
  const bool has_partial_tile_;
  AnyFloat<Batch> first_batch_;
};

}  // namespace pf
