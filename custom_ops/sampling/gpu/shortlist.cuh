// A row's best tokens, once they lie sorted in shared memory. It has the interface of rules.h, so
// top-p and the draw after a top-k never return to the row.
#pragma once

#include "common/collectives.cuh"
#include "sampling/core/rules.h"

namespace pf {

// The whole block builds it, and then its first warp can use it.
class Shortlist {
 public:
  static constexpr bool kSorted = true;

  // `through` gets the mass of each token and those ahead of it.
  PF_DEVICE Shortlist(Block& block, const Key* sorted, Mass* through, int size,
                      const Weights& weights, const Bits128* bits)
      : sorted_(sorted), through_(through), size_(size), weights_(weights), bits_(bits) {
    const auto sum_up = [&](int each, auto scan) {
      const int first = thread_idx() * each, last = min(first + each, size);
      Mass sum = 0;
      for_each_spread(first, last, 1, [&](int rank) {
        sum += weights.mass_of(sorted[rank]);
        through[rank] = sum;
      });
      const Mass before = scan(sum).before;
      for_each_spread(first, last, 1, [&](int rank) { through[rank] += before; });
    };
    if (size > 4 * kWarpSize) {
      sum_up(ceil_div<uint32_t>(size, num_threads()), [&](Mass sum) { return block.scan(sum); });
      __syncthreads();
    } else if (warp_idx() == 0) {
      sum_up(ceil_div<uint32_t>(size, kWarpSize), [](Mass sum) { return warp_scan(sum); });
      sync_warp();
    }
  }

  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE Bits128 bits(int index) const { return bits_[index]; }
  PF_DEVICE Key best() const { return sorted_[0]; }
  PF_DEVICE float best_score() const { return score_of(best()); }
  PF_DEVICE Key last_from(Key cut) const { return sorted_[max(count_from(cut), 1) - 1]; }

  PF_DEVICE Key kth_best(int k, Key bottom) {
    if (k > size_ || sorted_[k - 1] < bottom) return kNoKey;
    found_ = {sorted_[k - 1], k};
    return found_.key;
  }

  PF_DEVICE Mass narrow(Key cut) {
    size_ = cut == found_.key ? min(found_.count, size_) : count_from(cut);
    return ahead_of(size_);
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    const int rank = count_while([&](int i) { return through_[i] < limit; });
    found_ = {rank < size_ ? sorted_[rank] : kNoKey, rank + 1};
    return {found_.key, ahead_of(rank)};
  }

  PF_DEVICE Key draw(int index) {
    return boundary(multiply_high(bits(2 * index).low, ahead_of(size_)) + 1).token;
  }

 private:
  PF_DEVICE Mass ahead_of(int rank) const { return rank ? through_[rank - 1] : 0; }

  template <class Holds>
  PF_DEVICE int count_while(Holds holds) const {
    if (size_ <= 2 * kWarpSize) {
      const int second = lane_idx() + kWarpSize;
      return count_lanes(ballot(lane_idx() < size_ && holds(lane_idx()))) +
             count_lanes(ballot(second < size_ && holds(second)));
    }
    return warp_search(size_ + 1, [&](int count) { return count == 0 || holds(count - 1); });
  }

  PF_DEVICE int count_from(Key cut) const {
    return count_while([&](int i) { return sorted_[i] >= cut; });
  }

  // The token last looked up, and how many it keeps. The next cut is mostly that one.
  struct Found {
    Key key;
    int count;
  } found_{kNoKey, INT32_MAX};

  const Key* sorted_;
  const Mass* through_;
  int size_;
  const Weights weights_;
  const Bits128* bits_;
};

}  // namespace pf
