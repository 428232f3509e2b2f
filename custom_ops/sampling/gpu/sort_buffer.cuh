// Gathers some of a row's keys in shared memory, and sorts them there with the whole block. Keys
// are distinct, so a key's place in the result is the number of keys over it, whatever the order
// in which they came. A rank sort counts those among all the keys. A bucket sort, for longer lists,
// first groups the keys by bin, and counts only within each bin.
#pragma once

#include "sampling/gpu/histogram.cuh"

namespace pf {

class SortBuffer {
 public:
  static constexpr int kCapacity = 1280;
  static constexpr int kMaxRankSort = 256;  // up to here, to compare all pairs is quickest

  struct alignas(16) Storage {
    Key buffers[2][kCapacity];
    uint32_t count;
  };

  PF_DEVICE explicit SortBuffer(Storage* storage) : storage_(storage) {}

  PF_DEVICE Key* keys() const { return storage_->buffers[front_]; }
  PF_DEVICE Key* back() const { return storage_->buffers[front_ ^ 1]; }

  // Barriers must pass before and after.
  PF_DEVICE void clear() {
    if (thread_idx() == 0) storage_->count = 0;
    for_each_spread(thread_idx(), kMaxRankSort, num_threads(), [&](int i) { keys()[i] = kNoKey; });
    next_ = 0;
  }

  // Makes room for this thread's next keys, if it can. Once it could not, it stops counting.
  PF_DEVICE bool reserve(uint32_t count) {
    if (next_ > kCapacity) return false;
    next_ = atomicAdd(&storage_->count, count);
    if (next_ + count <= kCapacity) return true;
    next_ += count;
    return false;
  }

  PF_DEVICE void add(Key key) { keys()[next_++] = key; }

  // The number gathered, or any number over the capacity.
  PF_DEVICE int count() const { return storage_->count; }

  // Takes the keys of every block, between two of their barriers. Returns as `count` does.
  PF_DEVICE int merge(const Cluster& cluster) {
    const uint32_t count =
        lane_idx() < cluster.size() ? *cluster.in(lane_idx(), &storage_->count) : 0;
    const Prefix<uint32_t> prefix = warp_scan(count);
    if (prefix.total > kCapacity) return prefix.total;
    for_each_spread(warp_idx(), cluster.size(), num_warps(), [&](int rank) {
      const Key* from = cluster.in(rank, keys());
      Key* to = back() + shuffle(prefix.before, rank);
      for_each_loaded<4>(
          lane_idx(), shuffle(count, rank), kWarpSize, [&](int i) { return from[i]; },
          [&](int i, Key key) { to[i] = key; });
    });
    if (thread_idx() < 3 && prefix.total <= kMaxRankSort)
      back()[prefix.total + thread_idx()] = kNoKey;
    front_ ^= 1;
    return prefix.total;
  }

  // Both sorts put the best first.
  PF_DEVICE void rank_sort(int size) {
    for_each_ranked(size, [&](Key key, int rank) { back()[rank] = key; });
    front_ ^= 1;
    __syncthreads();
  }

  PF_DEVICE void bucket_sort(int size, Block& block, Histogram& histogram, const Bins& bins) {
    const auto for_each_in = [&](const Key* buffer, auto visit) {
      for_each_spread(thread_idx(), size, num_threads(),
                      [&](int i) { visit(buffer[i], bins.of(buffer[i], score_of(buffer[i]))); });
      __syncthreads();
    };
    histogram.clear();
    __syncthreads();
    for_each_in(keys(), [&](Key, int bin) { histogram.add(bin, 1u); });
    histogram.accumulate_counts(block);
    __syncthreads();
    uint32_t* ends = histogram.high_words;
    for_each_in(keys(), [&](Key key, int bin) { back()[atomicAdd(&ends[bin], 1u)] = key; });
    for_each_in(back(), [&](Key key, int bin) {
      const int end = ends[bin], first = end - histogram.low_words[bin];
      int rank = first;
      PF_UNROLL_BY(4)
      for (int other = first; other < end; ++other) rank += back()[other] > key;
      keys()[rank] = key;
    });
  }

  // Calls `visit(item, part, lanes)` in whole warps, so `item` may be past the end. Each item gets
  // as many `lanes` as the block can spare, up to 8, and `part` says which of them this is.
  template <class Visit>
  PF_DEVICE static void for_each_with_lanes(int size, Visit visit) {
    const int shift = 8 * size <= num_threads()   ? 3
                      : 4 * size <= num_threads() ? 2
                                                  : 2 * size <= num_threads();
    for_each_spread(warp_idx() * kWarpSize, size << shift, num_threads(), [&](int first) {
      visit((first + lane_idx()) >> shift, lane_idx() & ((1 << shift) - 1), 1 << shift);
    });
  }

  // Calls `visit(key, rank)` once for each of the first `size` keys, at most kMaxRankSort. Up to
  // a multiple of four, kNoKey must follow them.
  template <class Visit>
  PF_DEVICE void for_each_ranked(int size, Visit visit) const {
    struct alignas(16) Four {
      Key at[4];
    };
    const Key* all = keys();
    for_each_with_lanes(size, [&](int item, int part, int lanes) {
      const Key key = all[min(item, size - 1)];
      uint32_t rank = 0;
      for_each_spread(part, (size + 3) >> 2, lanes, [&](int four) {
        const Four others = reinterpret_cast<const Four*>(all)[four];
        PF_UNROLL
        for (const Key other : others.at) rank += other > key;
      });
      rank = group_reduce(rank, lanes, Sum{});
      if (part == 0 && item < size) visit(key, rank);
    });
  }

 private:
  Storage* const storage_;
  uint32_t front_ = 0, next_ = 0;
};

}  // namespace pf
