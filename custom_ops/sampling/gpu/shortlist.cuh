// A shortlist holds a row's best tokens in order, with none missing between them, and the prefix
// sum of their masses. So a cut is a length, and the end of the nucleus and a draw are each one
// search of that sum. It has the part of the interface of rules.h that filters and draws, so top-p
// and the draw after a top-k never return to the row.
#pragma once

#include "common/collectives.cuh"
#include "sampling/core/rules.h"

namespace pf {

// The whole block builds it, and then its first warp can use it.
class Shortlist {
 public:
  static constexpr bool kSorted = true;
  static constexpr int kMaxSize = 2 * kWarpSize * kWarpSize;

  // `cumulative` gets the mass of each token and those ahead of it.
  PF_DEVICE Shortlist(Block& block, const Key* sorted, Mass* cumulative, int size,
                      const Weights& weights, const Bits128* bits)
      : sorted_(sorted), cumulative_(cumulative), size_(size), weights_(weights), bits_(bits) {
    if (size > kPerThread * kWarpSize) {
      Mass sum = 0;
      for_each_spread(0, size, kPerThread * num_threads(), [&](int first) {
        sum += accumulate(first, sum, [&](Mass own) { return block.scan(own); });
      });
      __syncthreads();
    } else if (warp_idx() == 0) {
      accumulate(0, 0, [](Mass own) { return warp_scan(own); });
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
    const int rank = count_while([&](int i) { return cumulative_[i] < limit; });
    found_ = {rank < size_ ? sorted_[rank] : kNoKey, rank + 1};
    return {found_.key, ahead_of(rank)};
  }

  PF_DEVICE Key draw(int index) {
    return boundary(multiply_high(bits(2 * index).low, ahead_of(size_)) + 1).token;
  }

 private:
  static constexpr int kPerThread = 4;

  // Fills `cumulative_` from `first` on, kPerThread ranks a thread. Returns the mass of those.
  template <class Scan>
  PF_DEVICE Mass accumulate(int first, Mass ahead, Scan scan) const {
    first += kPerThread * thread_idx();
    Mass sums[kPerThread], sum = 0;
    PF_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      const Mass mass = weights_.mass_of(sorted_[min(first + i, size_ - 1)]);
      sum += first + i < size_ ? mass : 0;
      sums[i] = sum;
    }
    const Prefix<Mass> prefix = scan(sum);
    PF_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i < size_) cumulative_[first + i] = ahead + prefix.before + sums[i];
    }
    return prefix.total;
  }

  PF_DEVICE Mass ahead_of(int rank) const { return rank ? cumulative_[rank - 1] : 0; }

  // `holds` is true of a prefix. Each lane tries the end of one span, and then two of its ranks.
  template <class Holds>
  PF_DEVICE int count_while(Holds holds) const {
    constexpr int kSpan = 2 * kWarpSize;
    const auto count_of = [&](int rank) {
      return count_lanes(ballot(holds(rank < size_ ? rank : 0) & (rank < size_)));
    };
    const int first = size_ > kSpan ? kSpan * count_of(kSpan * lane_idx() + kSpan - 1) : 0;
    return first + count_of(first + lane_idx()) + count_of(first + kWarpSize + lane_idx());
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
  Mass* cumulative_;
  int size_;
  const Weights weights_;
  const Bits128* bits_;
};

}  // namespace pf
