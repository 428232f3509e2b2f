// A server's buffer may be nearly all padding. A chunk's tokens count as live up to the last one
// that has a slot on this rank, and the blocks of a placement share out only those. The launch that
// counts the chunks has dealt with the others.
#pragma once

#include "common/collectives.cuh"
#include "moe/placement.h"

namespace pf {

// Whole warps make each call.
class LiveTokens {
 public:
  struct Storage {
    uint32_t before[Chunks::kMost + 1];  // the live tokens of earlier chunks
  };

  PF_DEVICE LiveTokens(const Placement& placement, Storage* storage)
      : placement_(placement), before_(storage->before), count_(placement.num_tokens) {}

  // The whole block calls this, which needs more threads than there are chunks.
  PF_DEVICE void read_chunks(Block& block) {
    const Chunks& chunks = placement_.chunks;
    const Prefix<uint32_t> prefix =
        block.scan(thread_idx() < chunks.count ? chunks.lengths[thread_idx()] : 0);
    count_ = prefix.total;
    if (are_all()) return;
    if (thread_idx() <= chunks.count) before_[thread_idx()] = prefix.before;
    __syncthreads();
  }

  PF_DEVICE int count() const { return count_; }
  PF_DEVICE bool are_all() const { return count_ == placement_.num_tokens; }

  // The token that has `index` live ones before it.
  PF_DEVICE int operator[](uint32_t index) const {
    if (are_all()) return index;
    const int chunk = chunk_at(index);
    return chunk * placement_.chunks.tokens.value() + index - before_[chunk];
  }

  // Up to the last chunk that has a live token.
  PF_DEVICE int num_chunks() const {
    return are_all() ? placement_.chunks.count : count_ ? chunk_at(count_ - 1) + 1 : 0;
  }

  // This slot if its token is live, or else the first of the next live token, which must exist.
  PF_DEVICE int skip_padding(int slot) const {
    if (are_all()) return slot;
    const auto [chunk, place] = placement_.chunks.tokens.divide(slot / placement_.top_k);
    const uint32_t next = before_[chunk + 1];
    return before_[chunk] + place < next ? slot : (*this)[next] * placement_.top_k;
  }

 private:
  PF_DEVICE int chunk_at(uint32_t index) const {
    return warp_search(placement_.chunks.count, [&](int chunk) { return before_[chunk] <= index; });
  }

  const Placement& placement_;
  uint32_t* const before_;
  int count_;
};

}  // namespace pf
