// A graph freezes its kernels' arguments, so unseeded rows take their variety from a count of the
// replays. It is the only state that outlives a call.
#pragma once

#include "sampling/core/params.h"

namespace pf {

// A kernel that scans and draws cannot wait for one block to count, so each row has a counter.
constexpr int kCountedRows = 16384;

static __device__ unsigned long long replay_counts[kCountedRows];

// One thread calls this for each row, a barrier ahead of `replay_of`.
PF_DEVICE void count_replay(const SamplingScratch& scratch, int64_t row) {
  if (scratch.replay && row < kCountedRows) scratch.replay[row] = atomicAdd(&replay_counts[row], 1);
}

PF_DEVICE uint64_t replay_of(const SamplingScratch& scratch, uint32_t row) {
  return scratch.replay[row % kCountedRows];
}

}  // namespace pf
