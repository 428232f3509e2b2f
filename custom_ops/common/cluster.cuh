// The blocks that share one job. Where the card has no clusters, that is a single block.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {

constexpr int kMaxCluster = 16;

// Every thread of every block makes each call. A block touches another's shared memory only between
// two of its barriers, and so neither before that one has started nor after it has ended.
class Cluster {
 public:
  struct Mailbox {
    uint64_t at[2][kMaxCluster];
  };

  PF_DEVICE Cluster(Mailbox* mailbox, int rank, int size)
      : mailbox_(mailbox), rank_(rank), size_(size) {}

  PF_DEVICE int rank() const { return kHasClusters ? rank_ : 0; }
  PF_DEVICE int size() const { return kHasClusters ? size_ : 1; }
  PF_DEVICE bool has_others() const { return size() > 1; }

  PF_DEVICE void sync() const {
    if (has_others()) return sync_cluster();
    __syncthreads();
  }

  // A barrier that orders no memory, and so costs little.
  template <class Work>
  PF_DEVICE void meet_around(Work work) const {
    if (has_others()) announce_start();
    work();
    if (has_others()) await_starts();
  }

  // Ends a time of reading other blocks' memory. It is enough once the values have been used.
  PF_DEVICE void stop_reading() const {
    meet_around([] { __syncthreads(); });
  }

  // The same place in the shared memory of the block `rank`.
  template <class T>
  PF_DEVICE T* in(int rank, T* shared) const {
    return static_cast<T*>(in_block(shared, rank));
  }

  // Of one value from each of several blocks. Zero must be neutral.
  template <class T, class Op>
  PF_DEVICE T reduce(T value, Op op) {
    uint64_t* cells = mailbox_->at[turn_];
    turn_ ^= 1;
    if (thread_idx() < size_) *in(thread_idx(), reinterpret_cast<T*>(cells + rank_)) = value;
    sync();
    return warp_reduce(lane_idx() < size_ ? *reinterpret_cast<T*>(cells + lane_idx()) : T{}, op);
  }

 private:
  Mailbox* mailbox_;
  int rank_, size_, turn_ = 0;
};

// The largest cluster, up to `limit` blocks, of which the card runs `count` at once; or 1.
template <class... Params>
int widest_cluster(void (*kernel)(Params...), LaunchShape shape, int64_t count, int limit) {
  for (shape.cluster = kMaxCluster; shape.cluster > 1; shape.cluster /= 2) {
    if (shape.cluster <= limit &&
        runtime::resident_clusters(reinterpret_cast<const void*>(kernel), shape) >= count)
      break;
  }
  return shape.cluster;
}

}  // namespace pf
