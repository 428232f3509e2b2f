// The tiles of a row that a pass must load. The whole block makes each call.
#pragma once

#include "sampling/gpu/tile.cuh"

namespace pf {

class TileList {
 public:
  PF_DEVICE explicit TileList(uint16_t* storage) : tiles_(storage) {}

  PF_DEVICE int operator[](int i) const { return tiles_[i]; }

  // Lists the tiles that are `wanted(index)`, and returns their number. Blocks of one size make the
  // same list, so they can split it. `on_skipped(index)` gets the others, after a barrier.
  template <class Wanted, class OnSkipped>
  PF_DEVICE int fill(Block& block, int num_tiles, Wanted wanted, OnSkipped on_skipped) const {
    uint32_t count = 0;
    for_each_spread(thread_idx(), num_tiles, num_threads(),
                    [&](int tile) { count += wanted(tile); });
    const Prefix<uint32_t> prefix = block.scan(count);
    uint16_t* next = tiles_ + prefix.before;
    for_each_spread(thread_idx(), num_tiles, num_threads(), [&](int tile) {
      if (wanted(tile)) {
        *next++ = tile;
      } else {
        on_skipped(tile);
      }
    });
    __syncthreads();
    return prefix.total;
  }

  // Quicker for a few tiles, but in no order. `count` is in shared memory, and was set to 0 before
  // the last barrier.
  template <class Wanted>
  PF_DEVICE int fill_unordered(uint32_t* count, int num_tiles, Wanted wanted) const {
    for_each_spread(thread_idx(), num_tiles, num_threads(), [&](int tile) {
      if (wanted(tile)) tiles_[atomicAdd(count, 1u)] = tile;
    });
    __syncthreads();
    return *count;
  }

  // Calls `visit(tile, is_active)` for [first, last) of the list. A lane group with no tile left
  // repeats the last one as inactive, because its warp needs it for shuffles. The next tile loads
  // meanwhile, and a prefetch into L2 is no faster on an H100.
  template <class Loader, class Visit>
  PF_DEVICE void for_each(const Loader& loader, int first, int last, Visit visit) const {
    const int group = lane_group_in_warp();
    int base = first + lane_group_idx() - group;
    if (base >= last) return;
    auto next = loader.start(tiles_[min(base + group, last - 1)]);
    PF_UNROLL_BY(1)
    for (bool more = true; more;) {
      auto tile = loader.finish(next);
      const bool is_active = base + group < last;
      base += num_lane_groups();
      more = base < last;
      if (more) next = loader.start(tiles_[min(base + group, last - 1)]);
      visit(tile, is_active);
    }
  }

 private:
  uint16_t* tiles_;
};

}  // namespace pf
