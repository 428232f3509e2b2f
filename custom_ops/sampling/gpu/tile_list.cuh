// The tiles of a row that a pass must load. The whole block makes each call.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

class TileList {
 public:
  PF_DEVICE explicit TileList(uint16_t* storage) : tiles_(storage) {}

  PF_DEVICE int operator[](int place) const { return tiles_[place]; }

  // Lists the tiles that are `wanted(index)`, and returns their number. Blocks of one size make the
  // same list, so they can share it out. `passed_over(index)` comes after a barrier.
  template <class Wanted, class PassedOver>
  PF_DEVICE int fill(Block& block, int num_tiles, Wanted wanted, PassedOver passed_over) const {
    uint32_t count = 0;
    for_each_spread(thread_idx(), num_tiles, num_threads(),
                    [&](int tile) { count += wanted(tile); });
    const Prefix<uint32_t> prefix = block.scan(count);
    uint16_t* next = tiles_ + prefix.before;
    for_each_spread(thread_idx(), num_tiles, num_threads(), [&](int tile) {
      if (wanted(tile)) {
        *next++ = tile;
      } else {
        passed_over(tile);
      }
    });
    __syncthreads();
    return prefix.total;
  }

  // Quicker for a few tiles, but in no order. `count` is in shared memory, and was set to 0 before
  // the last barrier.
  template <class Wanted>
  PF_DEVICE int fill_few(uint32_t* count, int num_tiles, Wanted wanted) const {
    for_each_spread(thread_idx(), num_tiles, num_threads(), [&](int tile) {
      if (wanted(tile)) tiles_[atomicAdd(count, 1u)] = tile;
    });
    __syncthreads();
    return *count;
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
      auto tile = loader.finish(next);
      const bool counts = base + place < last;
      base += num_groups();
      more = base < last;
      if (more) next = loader.start(tiles_[min(base + place, last - 1)]);
      visit(tile, counts);
    }
  }

 private:
  uint16_t* tiles_;
};

}  // namespace pf
