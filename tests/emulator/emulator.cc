// The scheduler. A warp runs as far as it can before the next one starts, which is the schedule
// that best exposes a missing barrier. EMULATOR_ORDER=reverse runs blocks, warps and lanes
// backwards.
#include <boost/context/detail/fcontext.hpp>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "common/platform.cuh"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace pf::emulator {

Position position;
char* shared;

namespace {

namespace context = boost::context::detail;

constexpr int kMaxThreads = 1024, kMaxFibres = 4 * kMaxThreads;
constexpr size_t kStackBytes = 64 * 1024 + 320;  // the odd part spreads stacks over cache sets

enum class State { kAtWarp, kAtBlock, kAtCluster, kDone };

struct Fibre {
  context::fcontext_t resume;
  State state;
  Site site;
};

Fibre all_fibres[kMaxFibres];
Fibre* fibres;                            // of the running block
std::vector<std::vector<char>> memories;  // of the blocks of a cluster
context::fcontext_t scheduler;
const std::function<void()>* current_kernel;

// Two sets, so that a lane can post its next word while others still read the last ones.
uint32_t posted[2][kMaxThreads];
int turns[kMaxThreads / kWarpSize];

void suspend(State state, Site site) {
  fibres[threadIdx.x].state = state;
  fibres[threadIdx.x].site = site;
  scheduler = context::jump_fcontext(scheduler, nullptr).fctx;
}

void start(context::transfer_t from) {
  scheduler = from.fctx;
  (*current_kernel)();
  suspend(State::kDone, {"the end of the kernel", 0});
}

int64_t in_order(int64_t index, int64_t count) {
  static const char* order = std::getenv("EMULATOR_ORDER");
  static const bool reverse = order && std::strcmp(order, "reverse") == 0;
  return reverse ? count - 1 - index : index;
}

void require_together(int first, int other) {
  const Fibre &a = fibres[first], &b = fibres[other];
  if (a.state == b.state && a.site.line == b.site.line) return;
  const auto where = [](int thread) {
    const Site& site = fibres[thread].site;
    return "thread " + std::to_string(thread) + " is at " + site.file + ":" +
           std::to_string(site.line);
  };
  throw std::runtime_error("emulator: divergent barrier or shuffle: " + where(first) + " but " +
                           where(other));
}

// Runs a warp to the next block barrier, or to its end.
void run_warp(int warp) {
  const int first = warp * kWarpSize;
  do {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      threadIdx.x = first + in_order(lane, kWarpSize);
      Fibre& fibre = fibres[threadIdx.x];
      fibre.resume = context::jump_fcontext(fibre.resume, nullptr).fctx;
    }
    for (int lane = 1; lane < kWarpSize; ++lane) require_together(first, first + lane);
    turns[warp] ^= 1;
  } while (fibres[first].state == State::kAtWarp);
}

void start_block(int threads) {
  static const std::unique_ptr<char[]> stacks(new char[kMaxFibres * kStackBytes]);
  for (int thread = 0; thread < threads; ++thread) {
    char* top = stacks.get() + (fibres - all_fibres + thread + 1) * kStackBytes;
    fibres[thread].resume = context::make_fcontext(top, kStackBytes, start);
#ifdef __SANITIZE_ADDRESS__
    ASAN_UNPOISON_MEMORY_REGION(top - 1024, 1024);  // the frames that the last fibre never left
#endif
  }
}

// Runs a block to the next cluster barrier, or to its end.
void run_block(int threads) {
  const int warps = threads / kWarpSize;
  do {
    for (int warp = 0; warp < warps; ++warp) run_warp(in_order(warp, warps));
    for (int warp = 1; warp < warps; ++warp) require_together(0, warp * kWarpSize);
  } while (fibres[0].state == State::kAtBlock);
}

// Shared memory is poisoned when its block starts and when it ends, which exposes an access from
// another block that comes too early or too late.
void run_cluster(LaunchShape shape, int64_t first_block) {
  for (bool started = false, waiting = true; waiting; started = true) {
    waiting = false;
    for (int turn = 0; turn < shape.cluster; ++turn) {
      const int rank = in_order(turn, shape.cluster);
      fibres = all_fibres + rank * shape.threads;
      if (started && fibres[0].state == State::kDone) continue;
      blockIdx.x = first_block + rank;
      shared = memories[rank].data();
      if (!started) {
        std::fill_n(shared, shape.shared_bytes, '\xff');
        start_block(shape.threads);
      }
      run_block(shape.threads);
      waiting |= fibres[0].state != State::kDone;
      if (fibres[0].state == State::kDone) std::fill_n(shared, shape.shared_bytes, '\xff');
    }
  }
}

}  // namespace

void meet_block(Site site) { suspend(State::kAtBlock, site); }

void meet_cluster(Site site) { suspend(State::kAtCluster, site); }

void* in_block(const void* own, int rank) {
  return memories.at(rank).data() + (static_cast<const char*>(own) - shared);
}

const uint32_t* meet_warp(uint32_t word, Site site) {
  const int warp = threadIdx.x / kWarpSize;
  uint32_t* words = posted[turns[warp]];
  words[threadIdx.x] = word;
  suspend(State::kAtWarp, site);
  return words + warp * kWarpSize;
}

void run_grid(LaunchShape shape, const std::function<void()>& kernel) {
  if (shape.threads <= 0 || shape.threads > kMaxThreads || shape.threads % kWarpSize != 0) {
    throw std::runtime_error("emulator: a block must be whole warps, and 1024 threads at most");
  }
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);

  memories = std::vector(shape.cluster, std::vector<char>(shape.shared_bytes));
  current_kernel = &kernel;
  blockDim.x = shape.threads;
  gridDim.x = shape.blocks;
  const int64_t clusters = shape.blocks / shape.cluster;
  for (int64_t index = 0; index < clusters; ++index)
    run_cluster(shape, in_order(index, clusters) * shape.cluster);
}

}  // namespace pf::emulator
