// A thread takes a slot, and a block counts in shared memory.
#include "moe/replicas.h"

#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {
namespace {

constexpr int kThreads = 1024;
constexpr int kSlotsOfOneBlock = 3 * kThreads;  // which need not clear its outputs first

PF_KERNEL(kThreads, 1)
replicas_kernel(const ReplicaParams params) {
  auto* loads = reinterpret_cast<int32_t*>(shared_memory());
  int32_t* counts = loads + params.num_experts;
  for_each_spread(thread_idx(), params.num_experts + params.num_physical, kThreads,
                  [&](int i) { loads[i] = 0; });
  __syncthreads();
  await_previous_kernel();

  PF_UNROLL_BY(1)
  for (int64_t slot = grid_thread_idx(); slot < params.num_slots; slot += num_grid_threads()) {
    const int expert = params.expert_of(slot);
    const int64_t id = params.ids[slot] = expert < 0 ? -1 : params.choose(slot, expert);
    if (expert >= 0) atomicAdd(&loads[expert], 1);
    if (id >= 0 && params.counts) atomicAdd(&counts[id], 1);
  }
  __syncthreads();

  const auto write = [](const int32_t* own, int size, int32_t* to, bool adds) {
    for_each_spread(thread_idx(), size, kThreads, [&](int i) {
      if (!adds) to[i] = own[i];
      if (adds && own[i]) atomicAdd(&to[i], own[i]);
    });
  };
  write(loads, params.num_experts, params.loads, params.adds_to_loads || gridDim.x > 1);
  write(counts, params.num_physical, params.counts, gridDim.x > 1);
}

}  // namespace

void run_gpu(const ReplicaParams& params, Stream stream) {
  const int64_t blocks =
      params.num_slots <= kSlotsOfOneBlock
          ? 1
          : min<int64_t>(ceil_div<int64_t>(params.num_slots, kThreads), runtime::sm_count());
  if (blocks > 1) {
    fill_zeros(params.counts, params.num_physical * sizeof(int32_t), stream);
    if (!params.adds_to_loads)
      fill_zeros(params.loads, params.num_experts * sizeof(int32_t), stream);
  }
  launch(replicas_kernel,
         {blocks, kThreads, (params.num_experts + params.num_physical) * sizeof(int32_t)}, stream,
         params);
}

}  // namespace pf
