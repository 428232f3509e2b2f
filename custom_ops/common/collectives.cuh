// Reductions and scans over lane groups, warps and blocks, in a fixed order.
// Every lane of the warp, or every thread of the block, must make the call.
#pragma once

#include "common/math.h"

namespace pf {

constexpr int kMaxWarps = 1024 / kWarpSize;

// In a long kernel, all that is derived from the thread's index stays in registers, and spills. Its
// file defines PF_LONG_KERNELS, and the index is then read anew. That costs short kernels up to 5%.
#if defined(PF_LONG_KERNELS) && PF_PTX
PF_DEVICE int thread_idx() { return ptx::thread_index(); }
#elif defined(PF_LONG_KERNELS) && PF_AMDGCN
PF_DEVICE int thread_idx() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+v"(index));
  __builtin_assume(index < 1024);
  return index;
}
#else
PF_DEVICE int thread_idx() { return threadIdx.x; }
#endif
PF_DEVICE int num_threads() { return blockDim.x; }
PF_DEVICE int lane_idx() { return thread_idx() % uint32_t{kWarpSize}; }
PF_DEVICE int warp_idx() { return thread_idx() / uint32_t{kWarpSize}; }
PF_DEVICE int num_warps() { return blockDim.x / kWarpSize; }
PF_DEVICE int64_t grid_thread_idx() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
PF_DEVICE int64_t num_grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

PF_DEVICE int count_lanes(LaneMask mask) { return kWarpSize > 32 ? __popcll(mask) : __popc(mask); }
PF_DEVICE int first_lane(LaneMask mask) { return count_lanes(~mask & (mask - 1)); }
PF_DEVICE LaneMask lanes_before() { return (LaneMask{1} << lane_idx()) - 1; }

// The same as `visit(index, load(index))`, with kLoads loads in flight.
template <int kLoads, class Load, class Visit>
PF_DEVICE void for_each_loaded(int first, int last, int step, Load load, Visit visit) {
  for_each_spread(first, last, kLoads * step, [&](int base) {
    decltype(load(base)) loaded[kLoads];
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i)
      loaded[i] = load(base + i * step < last ? base + i * step : base);
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (base + i * step < last) visit(base + i * step, loaded[i]);
    }
  });
}

template <class T, class Exchange>
PF_DEVICE T exchange_words(T value, Exchange exchange) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
  PF_UNROLL
  for (uint32_t& word : words.at) word = exchange(word);
  return bit_cast<T>(words);
}

template <class T>
PF_DEVICE T shuffle(T value, int lane) {
  return exchange_words(value, [=](uint32_t word) { return shuffle_word(word, lane); });
}

template <class T>
PF_DEVICE T shuffle_xor(T value, int mask) {
  return exchange_words(value, [=](uint32_t word) { return shuffle_xor_word(word, mask); });
}

// Reduces over each aligned group of `lanes` lanes, rounded up to a power of two. All get the
// result.
template <class T, class Op>
PF_DEVICE T group_reduce(T value, int lanes, Op op) {
  PF_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = op(value, shuffle_xor(value, distance));
  }
  return value;
}

template <class T, class Op>
PF_DEVICE T warp_reduce(T value, Op op) {
  return group_reduce(value, kWarpSize, op);
}

#if PF_PTX >= 800
PF_DEVICE uint32_t warp_reduce(uint32_t value, Max) { return __reduce_max_sync(~0u, value); }
PF_DEVICE uint32_t warp_reduce(uint32_t value, Min) { return __reduce_min_sync(~0u, value); }
PF_DEVICE uint32_t warp_reduce(uint32_t value, Sum) { return __reduce_add_sync(~0u, value); }

// The hardware reduces 32 bits in one step, so 64-bit values go through in parts.
PF_DEVICE uint64_t warp_reduce(uint64_t value, Max) {
  const uint32_t high = value >> 32, best = warp_reduce(high, Max{});
  return uint64_t{best} << 32 | warp_reduce(high == best ? static_cast<uint32_t>(value) : 0, Max{});
}

PF_DEVICE uint64_t warp_reduce(uint64_t value, Sum) {
  const auto part = [=](int shift) {
    return uint64_t{warp_reduce(static_cast<uint32_t>(value >> shift) & 0xffffff, Sum{})} << shift;
  };
  return part(0) + part(24) + part(48);
}
#endif

template <class T>
struct Prefix {
  T before, total;
};

// Over each aligned group of kLanes lanes.
template <int kLanes = kWarpSize, class T>
PF_DEVICE Prefix<T> warp_scan(T value) {
  Prefix<T> prefix{0, value};
  PF_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T other = shuffle_xor(prefix.total, distance);
    prefix.total += other;
    if (lane_idx() & distance) prefix.before += other;
  }
  return prefix;
}

// The same for values up to kLargest, by votes that do not wait for each other.
template <int kLargest>
PF_DEVICE Prefix<uint32_t> warp_scan_small(uint32_t value) {
  Prefix<uint32_t> prefix{0, warp_reduce(value, Sum{})};
  PF_UNROLL
  for (uint32_t bit = 1; bit <= kLargest; bit *= 2)
    prefix.before += bit * count_lanes(ballot(value & bit) & lanes_before());
  return prefix;
}

// The last of `count` <= kWarpSize^3 indices that `holds`, which must be true of index 0 and then
// of a prefix.
template <class Holds>
PF_DEVICE int warp_search(int count, Holds holds) {
  int found = 0;
  const auto step = [&](int span) {
    const int probe = found + lane_idx() * span;
    found += (count_lanes(ballot(probe < count && holds(probe))) - 1) * span;
  };
  if (count > kWarpSize * kWarpSize) step(kWarpSize * kWarpSize);
  if (count > kWarpSize) step(kWarpSize);
  step(1);
  return found;
}

template <class A, class B>
struct Pair {
  A first;
  B second;
};

// Two sums that go through a block's or a cluster's reduction as one value.
using Words = Pair<uint32_t, uint32_t>;

PF_DEVICE Words warp_reduce(Words words, Sum) {
  return {warp_reduce(words.first, Sum{}), warp_reduce(words.second, Sum{})};
}

// Block-wide collectives on values of up to 8 bytes. Each is one barrier: they alternate between
// two sets of cells, so a fast warp cannot overwrite what a slow one still reads.
class Block {
 public:
  struct Mailbox {
    uint64_t at[2][2][kMaxWarps];
  };

  PF_DEVICE explicit Block(Mailbox* mailbox) : mailbox_(mailbox) {}

  // `neutral` changes no value under `op`.
  template <class T, class Op>
  PF_DEVICE T reduce(T value, Op op, T neutral = {}) {
    post(0, warp_reduce(value, op));
    meet();
    return warp_reduce(posted(0, num_warps(), neutral), op);
  }

  // Two reductions for the price of one barrier. Zero must be neutral for both.
  template <class A, class B, class Op>
  PF_DEVICE Pair<A, B> reduce_both(A a, B b, Op op) {
    post(0, warp_reduce(a, op));
    post(1, warp_reduce(b, op));
    meet();
    return {warp_reduce(posted(0, num_warps(), A{}), op),
            warp_reduce(posted(1, num_warps(), B{}), op)};
  }

  template <class T>
  PF_DEVICE Prefix<T> scan(T value) {
    const Prefix<T> in_warp = warp_scan(value);
    post(0, in_warp.total);
    meet();
    return {warp_reduce(posted(0, warp_idx(), T{}), Sum{}) + in_warp.before,
            warp_reduce(posted(0, num_warps(), T{}), Sum{})};
  }

  // Hands a value from the one thread that `owns` it to all.
  template <class T>
  PF_DEVICE T broadcast(T value, bool owns) {
    static_assert(sizeof(T) <= sizeof mailbox_->at[0]);
    T* cell = reinterpret_cast<T*>(mailbox_->at[turn_]);
    if (owns) *cell = value;
    meet();
    return *cell;
  }

 private:
  template <class T>
  PF_DEVICE void post(int column, T value) {
    if (lane_idx() == 0) *reinterpret_cast<T*>(&mailbox_->at[turn_][column][warp_idx()]) = value;
  }

  PF_DEVICE void meet() {
    __syncthreads();
    turn_ ^= 1;
  }

  // What warp `lane_idx()` posted, in the first `count` lanes.
  template <class T>
  PF_DEVICE T posted(int column, int count, T neutral) const {
    if (lane_idx() >= count) return neutral;
    return *reinterpret_cast<const T*>(&mailbox_->at[turn_ ^ 1][column][lane_idx()]);
  }

  Mailbox* mailbox_;
  int turn_ = 0;
};

}  // namespace pf
