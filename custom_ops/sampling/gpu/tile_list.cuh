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

  // One class of tiles from the front of the storage, and then another from its back.
  struct TwoClasses {
    const uint16_t* tiles;
    int size, num_first, turn;

    PF_DEVICE int operator[](int i) const { return tiles[i < num_first ? i : turn - i]; }

    // As `for_each`. Every `interval` steps, and once `most` tiles are past, all threads ask
    // `is_done()`, while the next tiles load.
    template <class Loader, class Visit, class IsDone>
    PF_DEVICE void visit_until(const Loader& loader, int most, int interval, Visit visit,
                               IsDone is_done) const {
      const int step = num_lane_groups(), group = lane_group_in_warp();
      const auto start = [&](int base) {
        return loader.start((*this)[min(base + group, size - 1)]);
      };
      int base = lane_group_idx() - group, wait = interval;
      typename Loader::Pending next;
      if (base < size) next = start(base);
      PF_UNROLL_BY(1)
      for (int left = most - step;; left -= step, base += step) {
        if (base < size) {
          Tile tile = loader.finish(next);
          if (base + step < size) next = start(base + step);
          visit(tile, base + group < size);
        }
        if (--wait > 0 && left > 0) continue;
        if (is_done() || left <= 0) return;
        wait = interval;
      }
    }
  };

  // Lists every `stride`-th tile by `class_of(index)`, which is 0, 1, or -1 for none. There is no
  // order within a class. `count` is as above.
  template <class ClassOf>
  PF_DEVICE TwoClasses fill_in_two_classes(uint32_t* count, int first, int num_tiles, int stride,
                                           ClassOf class_of) const {
    first += warp_idx() * kWarpSize * stride;
    for_each_spread(first, num_tiles, num_threads() * stride, [&](int base) {
      const int tile = base + lane_idx() * stride, own = tile < num_tiles ? class_of(tile) : -1;
      const LaneMask front = ballot(own == 0), back = ballot(own == 1);
      uint32_t counts = count_lanes(back) << 16 | count_lanes(front);
      if (lane_idx() == 0) counts = atomicAdd(count, counts);
      counts = shuffle(counts, 0);
      const int place = (own ? counts >> 16 : counts & 0xffff) +
                        count_lanes((own ? back : front) & lanes_before());
      if (own >= 0) tiles_[own ? num_tiles - 1 - place : place] = tile;
    });
    __syncthreads();
    const int num_first = *count & 0xffff;
    return {tiles_, num_first + static_cast<int>(*count >> 16), num_first,
            num_tiles - 1 + num_first};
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
