// One warp's view of a row's best tokens, once they lie sorted in shared memory. It has the
// interface of rules.h, so top-p and the draw after a small top-k never return to the row.
#pragma once

#include "common/collectives.cuh"
#include "sampling/core/rules.h"

namespace pf {

class Shortlist {
 public:
  static constexpr bool kSorted = true;
  static constexpr int kCapacity = 256;

  struct alignas(16) Storage {
    Key sorted[kCapacity];
    Mass ahead[kCapacity + 1];
  };

  PF_DEVICE Shortlist(Storage& storage, int size, const Weights& weights, const Bits128* bits)
      : storage_(storage), size_(size), weights_(weights), bits_(bits) {}

  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE Bits128 bits(int index) const { return bits_[index]; }
  PF_DEVICE Key best() const { return storage_.sorted[0]; }
  PF_DEVICE float best_score() const { return score_of(best()); }
  PF_DEVICE Key last_from(Key cut) const { return storage_.sorted[max(count_from(cut), 1) - 1]; }

  PF_DEVICE Key kth_best(int k, Key bottom) const {
    return k <= size_ && storage_.sorted[k - 1] >= bottom ? storage_.sorted[k - 1] : kNoKey;
  }

  // Only the first call sums: later ones keep a part of the same tokens.
  PF_DEVICE Mass narrow(Key cut) {
    size_ = count_from(cut);
    if (summed_) return storage_.ahead[size_];
    summed_ = true;
    Mass total = 0;
    PF_UNROLL_BY(1)
    for (int first = 0; first < size_; first += 2 * kWarpSize) {
      const int rank = first + 2 * lane_idx();
      const Mass even = mass_at(rank), odd = mass_at(rank + 1);
      const Prefix<Mass> prefix = warp_scan(even + odd);
      if (rank < size_) storage_.ahead[rank] = total + prefix.before;
      if (rank + 1 < size_) storage_.ahead[rank + 1] = total + prefix.before + even;
      total += prefix.total;
    }
    if (lane_idx() == 0) storage_.ahead[size_] = total;
    sync_warp();
    return total;
  }

  PF_DEVICE Boundary boundary(Mass limit) const {
    const int rank = count_while(size_, [&](int i) { return storage_.ahead[i + 1] < limit; });
    return {rank < size_ ? storage_.sorted[rank] : kNoKey, storage_.ahead[rank]};
  }

  PF_DEVICE Key draw(int index) const {
    return boundary(multiply_high(bits(2 * index).low, storage_.ahead[size_]) + 1).token;
  }

 private:
  template <class Holds>
  PF_DEVICE static int count_while(int size, Holds holds) {
    uint32_t count = 0;
    for_each_spread(lane_idx(), size, kWarpSize, [&](int i) { count += holds(i); });
    return warp_reduce(count, Sum{});
  }

  PF_DEVICE int count_from(Key cut) const {
    return count_while(size_, [&](int i) { return storage_.sorted[i] >= cut; });
  }

  PF_DEVICE Mass mass_at(int rank) const {
    return rank < size_ ? weights_.mass_of(storage_.sorted[rank]) : 0;
  }

  Storage& storage_;
  int size_;
  const Weights weights_;
  const Bits128* bits_;
  bool summed_ = false;
};

}  // namespace pf
