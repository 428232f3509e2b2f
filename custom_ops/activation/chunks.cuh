// Deals the work of the gated kernel to thread blocks. An expert's rows are one flat run of units,
// cut into chunks, so no width leaves lanes idle and the cost follows the rows that are written.
#pragma once

#include "activation/gated.h"
#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {

// A step says what a unit is: a value, a run of values, or a row.
struct ChunkShape {
  int threads, units;
};

struct Chunking {
  int64_t units_per_row;
  uint32_t units_each, chunks_per_expert;
  SmallDivisor num_experts;
  uint32_t owned;       // the chunks of each expert that have a block of their own
  uint32_t first_wave;  // the blocks that start at once
};

struct Chunk {
  uint32_t expert;
  int64_t first;              // the first unit, within the expert's `capacity` rows
  int num_live, num_written;  // the units between the two are zero padding

  PF_DEVICE Chunk of_warp(int units) const {
    const int skipped = warp_idx() * units;
    return {expert, first + skipped, clamp(num_live - skipped, 0, units),
            clamp(num_written - skipped, 0, units)};
  }
};

// The chunks of every row, live or not. For dense inputs and for zero padding.
class AllChunks {
 public:
  PF_DEVICE AllChunks(const Rows& rows, const Chunking& chunking, char*)
      : rows_(rows), chunking_(chunking) {}

  PF_DEVICE Chunk first() const {
    const auto units_from = [&](int64_t first, int64_t num_rows) {
      return static_cast<int>(
          clamp<int64_t>(num_rows * chunking_.units_per_row - first, 0, chunking_.units_each));
    };
    if (!rows_.counts) {
      const int64_t first = int64_t{index_} * chunking_.units_each;
      return {0, first, units_from(first, rows_.capacity), units_from(first, rows_.capacity)};
    }
    const uint32_t expert = index_ / chunking_.chunks_per_expert;
    const int64_t first =
        int64_t{index_ - expert * chunking_.chunks_per_expert} * chunking_.units_each;
    await_previous_kernel();
    const int num_live = units_from(first, rows_.num_live(expert));
    return {expert, first + rows_.first_live(expert) * chunking_.units_per_row, num_live,
            rows_.zero_padding ? units_from(first, rows_.capacity) : num_live};
  }

  PF_DEVICE bool next(Chunk& chunk, bool in_step) {
    index_ += gridDim.x;
    if (index_ >= chunking_.num_experts.value() * chunking_.chunks_per_expert) return false;
    if (in_step) __syncthreads();
    chunk = first();
    return true;
  }

 private:
  const Rows& rows_;
  const Chunking& chunking_;
  uint32_t index_ = blockIdx.x;
};

// The chunks of live rows only. Each block first takes a fixed chunk of one expert, for which it
// needs just that count. That is all of a decode step. Whatever experts have beyond those chunks
// is then summed up, and dealt in rounds. The second wave of blocks sits most rounds out: it starts
// as the first one ends, and its short shares keep all SMs busy to the last.
class LiveChunks {
 public:
  static size_t shared_bytes(const Rows& rows) {
    return sizeof(Block::Mailbox) + rows.num_experts * sizeof(Expert);
  }

  static bool suits(const Rows& rows, int64_t units_per_row, size_t free_bytes) {
    return rows.counts && !rows.zero_padding && shared_bytes(rows) <= free_bytes &&
           rows.capacity * units_per_row <= kMaxSmallIndex;
  }

  PF_DEVICE LiveChunks(const Rows& rows, const Chunking& chunking, char* shared)
      : rows_(rows), chunking_(chunking), shared_(shared) {}

  PF_DEVICE Chunk first() {
    const auto [place, expert] = chunking_.num_experts.divide(blockIdx.x);
    await_previous_kernel();
    const int32_t offset = offset_of(expert);
    const auto [own, any] =
        rows_.counts.both(expert, min<uint32_t>(thread_idx(), num_experts() - 1));
    longest_ = units_in(any);
    return chunk_at(expert, place, units_in(own), offset);
  }

  PF_DEVICE bool next(Chunk& chunk, bool in_step) {
    if (turn_ == 0) {
      list_the_rest();
    } else if (blockIdx.x >= chunking_.first_wave) {
      index_ += gridDim.x + (kCycle - 1) * chunking_.first_wave;
    } else {
      index_ += turn_ % kCycle == 1 ? gridDim.x : chunking_.first_wave;
    }
    if (index_ >= size_) return false;
    if (turn_++ == 0 || in_step) __syncthreads();
    const int expert =
        warp_search(num_experts(), [&](int e) { return experts()[e].first_chunk <= index_; });
    const Expert found = experts()[expert];
    chunk = chunk_at(expert, chunking_.owned + index_ - found.first_chunk, found.live_units,
                     offset_of(expert));
    return true;
  }

 private:
  static constexpr uint32_t kCycle = 16;  // rounds, of which the second wave joins the first

  struct alignas(8) Expert {
    uint32_t first_chunk, live_units;
  };

  PF_DEVICE int num_experts() const { return chunking_.num_experts.value(); }
  PF_DEVICE Expert* experts() const {
    return reinterpret_cast<Expert*>(shared_ + sizeof(Block::Mailbox));
  }

  PF_DEVICE uint32_t units_in(int64_t count) const {
    return static_cast<uint32_t>(clamp<int64_t>(count, 0, rows_.capacity)) *
           static_cast<uint32_t>(chunking_.units_per_row);
  }

  PF_DEVICE int32_t offset_of(int expert) const {
    return rows_.offsets ? rows_.offsets[expert] : 0;
  }

  PF_DEVICE Chunk chunk_at(uint32_t expert, uint32_t place, uint32_t live_units,
                           int32_t offset) const {
    uint32_t first = place * chunking_.units_each, end = live_units;
    if (rows_.offsets) {
      first += units_in(offset);
      end = min(end + units_in(offset), units_in(rows_.capacity));
    }
    const int num_live = clamp<int>(end - first, 0, chunking_.units_each);
    return {expert, first, num_live, num_live};
  }

  PF_DEVICE void list_the_rest() {
    for_each_spread(thread_idx() + num_threads(), num_experts(), num_threads(),
                    [&](int e) { longest_ = max(longest_, units_in(rows_.counts[e])); });
    if (!any_in_block(longest_ > chunking_.owned * chunking_.units_each)) return;

    Block block(reinterpret_cast<Block::Mailbox*>(shared_));
    for_each_spread(0, num_experts(), num_threads(), [&](int first) {
      const int expert = first + thread_idx();
      const uint32_t units = expert < num_experts() ? units_in(rows_.counts[expert]) : 0;
      const auto prefix =
          block.scan(max(ceil_div(units, chunking_.units_each), chunking_.owned) - chunking_.owned);
      if (expert < num_experts()) experts()[expert] = {size_ + prefix.before, units};
      size_ += prefix.total;
    });
  }

  const Rows& rows_;
  const Chunking& chunking_;
  char* const shared_;
  uint32_t index_ = blockIdx.x, turn_ = 0, size_ = 0, longest_ = 0;
};

}  // namespace pf
