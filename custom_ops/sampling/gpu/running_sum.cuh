// The running sum of some masses. A block builds it, and then any one warp can search it.
#pragma once

#include "common/collectives.cuh"
#include "sampling/core/order.h"

namespace pf {

// More would leave a thread too few registers.
constexpr int kMaxRowThreads = kWarpSize > 32 ? 256 : 512;

class RunningSum {
 public:
  struct Storage {
    Mass starts[kMaxRowThreads];
  };

  struct Found {
    int index;
    Mass before;
  };

  // Each thread sums a run of the items. An odd length spreads the runs over the banks.
  PF_DEVICE RunningSum(Storage* storage, int count)
      : starts_(storage->starts),
        count_(count),
        run_(ceil_div<uint32_t>(count, num_threads()) | 1) {}

  // Calls `mass_at` once for each item, and returns the total.
  template <class MassAt>
  PF_DEVICE Mass build(Block& block, MassAt mass_at) const {
    Mass own = 0;
    for_each_spread(thread_idx() * run_, min((thread_idx() + 1) * run_, count_), 1,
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
    Found found{thread * run_, starts_[thread]};
    PF_UNROLL_BY(1)
    for (Mass end; (end = found.before + mass_at(found.index)) <= target; ++found.index)
      found.before = end;
    return found;
  }

 private:
  Mass* starts_;
  int count_, run_;
};

}  // namespace pf
