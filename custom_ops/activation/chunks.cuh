// Deals the work of the gated kernel to warps. An expert's rows are one flat run of units, cut
// into chunks, so no width leaves lanes idle and the cost follows the rows that are written.
#pragma once

#include "activation/gated.h"
#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {

// A unit is an output value, or a block of 128 when quantising.
struct Chunking {
  IndexDivisor units_per_row, chunks_per_expert;
};

struct Chunk {
  int64_t expert, first;      // the first unit, within the expert
  int num_live, num_written;  // the units between the two are zero padding
};

// The chunks of every row, live or not. For dense inputs and for zero padding.
template <int kUnits>
class AllChunks {
 public:
  PF_DEVICE AllChunks(const Rows& rows, const Chunking& chunking)
      : rows_(rows), chunking_(chunking) {}

  PF_DEVICE uint32_t size() const {
    return rows_.num_experts * chunking_.chunks_per_expert.value();
  }

  PF_DEVICE Chunk operator[](uint32_t index) const {
    const auto units_from = [&](int64_t first, int64_t num_rows) {
      return static_cast<int>(
          clamp<int64_t>(num_rows * chunking_.units_per_row.value() - first, 0, kUnits));
    };
    if (!rows_.counts) {
      const int64_t first = int64_t{index} * kUnits;
      return {0, first, units_from(first, rows_.capacity), units_from(first, rows_.capacity)};
    }
    const auto [expert, place] = chunking_.chunks_per_expert.divide(index);
    const int num_live = units_from(place * kUnits, rows_.num_live(expert));
    return {expert, place * kUnits, num_live,
            rows_.zero_padding ? units_from(place * kUnits, rows_.capacity) : num_live};
  }

 private:
  const Rows& rows_;
  const Chunking& chunking_;
};

// The chunks of live rows only. Each block sums the counts once, and warps search those sums.
template <int kUnits>
class LiveChunks {
 public:
  static size_t shared_bytes(const Rows& rows) {
    return sizeof(Block::Mailbox) + rows.num_experts * sizeof(Expert);
  }

  static bool suits(const Rows& rows, const Chunking& chunking) {
    return rows.counts && !rows.zero_padding && shared_bytes(rows) <= kMaxSharedBytes &&
           rows.capacity * chunking.units_per_row.value() <= INT32_MAX;
  }

  PF_DEVICE LiveChunks(const Rows& rows, const Chunking& chunking)
      : experts_(reinterpret_cast<Expert*>(shared_memory() + sizeof(Block::Mailbox))),
        num_experts_(rows.num_experts) {
    Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
    for (int first = 0; first < num_experts_; first += num_threads()) {
      const int expert = first + thread_idx();
      const uint32_t units =
          expert < num_experts_ ? rows.num_live(expert) * chunking.units_per_row.value() : 0;
      const auto prefix = block.scan(ceil_div(units, kUnits));
      if (expert < num_experts_) experts_[expert] = {size_ + prefix.before, units};
      size_ += prefix.total;
    }
    __syncthreads();
  }

  PF_DEVICE uint32_t size() const { return size_; }

  PF_DEVICE Chunk operator[](uint32_t index) const {
    const int expert =
        warp_search(num_experts_, [&](int e) { return experts_[e].first_chunk <= index; });
    const uint32_t first = (index - experts_[expert].first_chunk) * kUnits;
    const int num_live = min<uint32_t>(experts_[expert].live_units - first, kUnits);
    return {expert, first, num_live, num_live};
  }

 private:
  struct alignas(8) Expert {
    uint32_t first_chunk, live_units;
  };

  Expert* experts_;
  int num_experts_;
  uint32_t size_ = 0;
};

}  // namespace pf
