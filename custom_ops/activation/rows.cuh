// Numbers the rows that a kernel has to visit, so that its cost follows them and not the capacity.
#pragma once

#include "activation/gated.h"
#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {

struct RowPosition {
  int64_t expert, row;  // the row within its expert
  bool live;
};

// Every row, live or not. For dense inputs and for zero padding.
class AllRows {
 public:
  PF_DEVICE AllRows(const Rows& rows, const IndexDivisor& capacity)
      : rows_(rows), capacity_(capacity) {}

  PF_DEVICE int64_t size() const { return rows_.num_experts * rows_.capacity; }

  PF_DEVICE RowPosition operator[](int64_t index) const {
    if (!rows_.counts) return {0, index, true};
    const auto [expert, row] = capacity_.divide(index);
    return {expert, row, row < rows_.num_live(expert)};
  }

 private:
  const Rows& rows_;
  const IndexDivisor& capacity_;
};

// The live rows only. Each block sums the counts once and then bisects those sums.
class LiveRows {
 public:
  static size_t shared_bytes(const Rows& rows) {
    return sizeof(Block::Slots) + rows.num_experts * sizeof(uint32_t);
  }

  static bool suits(const Rows& rows) {
    return rows.counts && !rows.zero_padding && shared_bytes(rows) <= kMaxSharedBytes &&
           rows.num_experts * rows.capacity <= INT32_MAX;
  }

  PF_DEVICE LiveRows(const Rows& rows, const IndexDivisor&)
      : starts_(reinterpret_cast<uint32_t*>(shared_memory() + sizeof(Block::Slots))),
        num_experts_(rows.num_experts) {
    Block block(reinterpret_cast<Block::Slots*>(shared_memory()));
    for (int first = 0; first < num_experts_; first += num_threads()) {
      const int expert = first + thread_idx();
      const auto prefix = block.scan<uint32_t>(expert < num_experts_ ? rows.num_live(expert) : 0);
      if (expert < num_experts_) starts_[expert] = size_ + prefix.before;
      size_ += prefix.total;
    }
    __syncthreads();
  }

  PF_DEVICE int64_t size() const { return size_; }

  PF_DEVICE RowPosition operator[](int64_t index) const {
    const uint32_t wanted = index;
    int expert = 0;
    for (int span = num_experts_; span > 1; span -= span >> 1) {
      if (starts_[expert + (span >> 1)] <= wanted) expert += span >> 1;
    }
    return {expert, wanted - starts_[expert], true};
  }

 private:
  uint32_t* starts_;
  int num_experts_;
  uint32_t size_ = 0;
};

}  // namespace pf
