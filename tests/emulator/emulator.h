// What common/platform.cuh gives a kernel, on a CPU. Each thread of a block is a fibre.
#pragma once

#include <functional>
#include <utility>

#define __device__
#define PF_KERNEL(max_threads, min_blocks) void

namespace pf::emulator {

struct Index {
  unsigned x;
};

struct Position {
  Index thread, block, block_size, grid_size;
};

// Where in the source a thread waits. Threads that meet must come from the same place.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

extern Position position;
extern char* shared;
inline bool block_votes[16];  // for each block of a cluster

void meet_block(Site site);
void meet_cluster(Site site);
void* in_block(const void* own, int rank);

// Waits for the whole warp, then returns the word that each lane brought.
const uint32_t* meet_warp(uint32_t word, Site site);

// Throws std::runtime_error if threads diverge at a barrier or a shuffle.
void run_grid(LaunchShape shape, const std::function<void()>& kernel);

}  // namespace pf::emulator

#define threadIdx ::pf::emulator::position.thread
#define blockIdx ::pf::emulator::position.block
#define blockDim ::pf::emulator::position.block_size
#define gridDim ::pf::emulator::position.grid_size

namespace pf {

constexpr int kWarpSize = PF_EMULATED_LANES;
using LaneMask = std::conditional_t<kWarpSize == 64, uint64_t, uint32_t>;

inline void __syncthreads(emulator::Site site = emulator::Site::here()) {
  emulator::meet_block(site);
}

inline void sync_warp(emulator::Site site = emulator::Site::here()) {
  emulator::meet_warp(0, site);
}

inline uint32_t shuffle_word(uint32_t word, int lane,
                             emulator::Site site = emulator::Site::here()) {
  return emulator::meet_warp(word, site)[lane & (kWarpSize - 1)];
}

inline uint32_t shuffle_xor_word(uint32_t word, int mask,
                                 emulator::Site site = emulator::Site::here()) {
  return shuffle_word(word, threadIdx.x ^ mask, site);
}

inline LaneMask ballot(bool vote, emulator::Site site = emulator::Site::here()) {
  const uint32_t* votes = emulator::meet_warp(vote, site);
  LaneMask mask = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) mask |= LaneMask{votes[lane]} << lane;
  return mask;
}

inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }

// Fibres switch only where they meet, so plain updates are atomic.
template <class T>
T atomicAdd(T* target, std::common_type_t<T> value) {
  return std::exchange(*target, *target + value);
}

template <class T>
T atomicOr(T* target, std::common_type_t<T> value) {
  return std::exchange(*target, *target | value);
}

template <class T>
T atomicMax(T* target, std::common_type_t<T> value) {
  return std::exchange(*target, T{*target > value ? *target : value});
}

template <class T>
T atomicMin(T* target, std::common_type_t<T> value) {
  return std::exchange(*target, T{*target < value ? *target : value});
}

inline bool any_in_block(bool vote, emulator::Site site = emulator::Site::here()) {
  bool& any = emulator::block_votes[blockIdx.x % std::size(emulator::block_votes)];
  any = false;
  emulator::meet_block(site);
  any |= vote;
  emulator::meet_block(site);
  const bool result = any;
  emulator::meet_block(site);
  return result;
}

inline char* shared_memory() { return emulator::shared; }

inline void await_previous_kernel() {}

template <class... Params>
void warm_up(const Params&...) {}

// The 32-lane emulator stands for sm_90, and the 64-lane one for a DCU.
constexpr bool kHasClusters = kWarpSize == 32;
using emulator::in_block;

inline void announce_start() {}

inline void await_starts(emulator::Site site = emulator::Site::here()) {
  emulator::meet_cluster(site);
}

inline void sync_cluster(emulator::Site site = emulator::Site::here()) {
  emulator::meet_cluster(site);
}

namespace runtime {

constexpr const char* kName = kWarpSize == 64 ? "emulator64" : "emulator32";
constexpr bool kRunsOnHostMemory = true;

inline int device() { return 0; }
inline void set_device(int) {}
inline bool is_capturing(Stream) { return false; }

// So few that small tests reach grid-stride loops and the routes for large batches.
inline int sm_count() { return 2; }

// One row gets four blocks, and two rows two each.
inline int resident_clusters(const void*, LaunchShape shape) {
  return kHasClusters ? 4 / shape.cluster : 0;
}

inline void fill_zeros(void* data, size_t bytes, Stream) { __builtin_memset(data, 0, bytes); }

inline void upload(void* to, const void* from, size_t bytes, Stream) {
  __builtin_memcpy(to, from, bytes);
}

template <class... Args>
void launch(void (*kernel)(Args...), LaunchShape shape, Stream, Args... args) {
  emulator::run_grid(shape, [&] { kernel(args...); });
}

}  // namespace runtime
}  // namespace pf
