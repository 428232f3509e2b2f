// A prefix sum of masses, in which `starts[t]` is the mass of all items before those of thread t.
// A block builds it. Then any one warp can find the item at a given mass: it searches the starts,
// and walks through the items of one thread.
#pragma once

#include "common/collectives.cuh"
#include "sampling/core/order.h"

namespace pf {

// More would leave a thread too few registers.
constexpr int kMaxRowThreads = kWarpSize > 32 ? 256 : 512;

class PrefixSum {
 public:
  struct Storage {
    Mass starts[kMaxRowThreads];
  };

  struct Found {
    int index;
    Mass before;
  };

  // Each thread sums consecutive items. An odd number of them avoids bank conflicts.
  PF_DEVICE PrefixSum(Storage* storage, int count)
      : starts_(storage->starts),
        count_(count),
        per_thread_(ceil_div<uint32_t>(count, num_threads()) | 1) {}

  // Calls `mass_at` once for each item, and returns the total.
  template <class MassAt>
  PF_DEVICE Mass build(Block& block, MassAt mass_at) const {
    Mass own = 0;
    for_each_spread(thread_idx() * per_thread_, min((thread_idx() + 1) * per_thread_, count_), 1,
                    [&](int i) { own += mass_at(i); });
    const Prefix<Mass> prefix = block.scan(own);
    starts_[thread_idx()] = prefix.before;
    __syncthreads();
    return prefix.total;
  }

  // The item whose span holds a target, which must be under the total.
  template <class MassAt>
  PF_DEVICE Found locate(Mass target, MassAt mass_at) const {
    const int thread = warp_search(num_threads(), [&](int t) { return starts_[t] <= target; });
    Found found{thread * per_thread_, starts_[thread]};
    PF_UNROLL_BY(1)
    for (Mass end; (end = found.before + mass_at(found.index)) <= target; ++found.index)
      found.before = end;
    return found;
  }

 private:
  Mass* starts_;
  int count_, per_thread_;
};

}  // namespace pf
