// The tiles of a row that a pass must load, in no order. The whole block makes each call.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

class TileList {
 public:
  // The counter only ever grows, which saves the barriers that a reset would need.
  PF_DEVICE explicit TileList(uint32_t* counter) : counter_(counter) {
    if (thread_idx() == 0) *counter = 0;
  }

  PF_DEVICE void keep_in(uint16_t* storage) { tiles_ = storage; }

  // Starts a new list, of the tiles that are `wanted(index)`.
  template <class Wanted>
  PF_DEVICE void fill(int num_tiles, Wanted wanted) {
    __syncthreads();
    for_each_spread(thread_idx(), num_tiles, num_threads(), [&](int tile) {
      if (wanted(tile)) tiles_[atomicAdd(counter_, 1u) - counted_] = tile;
    });
  }

  // The length of the list, once a barrier has passed.
  PF_DEVICE int close() {
    const uint32_t before = counted_;
    counted_ = *counter_;
    return counted_ - before;
  }

  // Calls `visit(tile, counts)` for a part of the list, while the next tile loads. A group with no
  // tile left repeats the last, because its warp needs it for shuffles, and is told that it does
  // not count.
  template <class Loader, class Visit>
  PF_DEVICE void for_each(const Loader& loader, int first, int last, Visit visit) const {
    const int place = lane_idx() / kTileLanes;
    int base = first + group_idx() - place;
    if (base >= last) return;
    auto next = loader.start(tiles_[min(base + place, last - 1)]);
    PF_UNROLL_BY(1)
    for (bool more = true; more;) {
      Tile tile = loader.finish(next);
      const bool counts = base + place < last;
      base += num_groups();
      more = base < last;
      if (more) next = loader.start(tiles_[min(base + place, last - 1)]);
      visit(tile, counts);
    }
  }

 private:
  uint32_t* const counter_;
  uint16_t* tiles_;
  uint32_t counted_ = 0;
};

}  // namespace pf
