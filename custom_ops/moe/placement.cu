// Placement alone, which moves no rows.
#include "moe/placer.cuh"

namespace pf {
namespace {

constexpr int kThreads = Placer::kThreads;

PF_KERNEL(kThreads, 1)
count_chunks_kernel(const Placement placement) {
  auto* counts = reinterpret_cast<uint32_t*>(shared_memory());
  for (int e = thread_idx(); e < placement.num_experts; e += kThreads) counts[e] = 0;
  __syncthreads();
  await_previous_kernel();

  const int first = blockIdx.x * placement.chunk_slots();
  Placer::for_each_slot(placement, first,
                        first + min(placement.chunk_slots(), placement.num_slots() - first),
                        [&](int, int expert) { atomicAdd(&counts[expert], 1u); });
  __syncthreads();
  for (int e = thread_idx(); e < placement.num_experts; e += kThreads)
    placement.chunk_counts[blockIdx.x * placement.num_experts + e] = counts[e];
}

PF_KERNEL(kThreads, 2)
place_kernel(const Placement placement, const uint32_t num_reporters) {
  warm_up(placement);
  Placer placer(placement);
  if (blockIdx.x < num_reporters) return placer.report(blockIdx.x, num_reporters);
  placer.place(blockIdx.x - num_reporters, gridDim.x - num_reporters, true,
               [](const Placer::Batch&, uint32_t, int) {});
}

// Sorts so few slots that a warp can compare them all, and never looks at the other experts.
PF_KERNEL(kThreads, 1)
sort_few_kernel(const Placement placement) {
  const RowTables& tables = placement.of_rows;
  const int num_slots = placement.num_slots(), num_blocks = placement.blocks_in(placement.num_rows);
  warm_up(placement);
  await_previous_kernel();
  const int64_t id = thread_idx() < num_slots ? placement.expert_ids[thread_idx()] : INT64_MIN;
  for_each_spread(thread_idx(), placement.num_rows, kThreads, [&](int row) {
    tables.slots[row] = num_slots;
    if (row < num_blocks) tables.block_experts[row] = -1;
  });
  __syncthreads();
  if (warp_idx() > 0) return;

  // An expert's bits, from the highest, part the lanes into those with a lower one and the same.
  const int expert = placement.local_expert(id);
  LaneMask lower = 0, same = ballot(expert >= 0);
  PF_UNROLL
  for (int bit = kMaxExperts; bit > 0; bit /= 2) {
    const LaneMask set = ballot(expert & bit);
    lower |= expert & bit ? same & ~set : 0;
    same &= expert & bit ? set : ~set;
  }
  const auto [own_block, place] = placement.align.divide(count_lanes(same & lanes_before()));
  const LaneMask openers = ballot(expert >= 0 && place == 0);
  const uint32_t block = count_lanes(openers & lower) + own_block;
  if (expert >= 0) tables.slots[block * placement.align.value() + place] = lane_idx();
  if (expert >= 0 && place == 0) tables.block_experts[block] = tables.first_label + expert;
  if (lane_idx() == 0) *placement.of_experts.end = count_lanes(openers) * placement.align.value();
}

}  // namespace

void count_chunks(const Placement& placement, Stream stream) {
  if (!placement.chunk_counts) return;
  launch(count_chunks_kernel,
         {placement.num_chunks(), kThreads, placement.num_experts * sizeof(uint32_t)}, stream,
         placement);
}

void run_gpu(const Placement& placement, Stream stream) {
  if (placement.of_rows.block_experts && placement.num_slots() <= kWarpSize &&
      placement.num_rows <= 8 * kThreads)
    return launch(sort_few_kernel, {1, kThreads}, stream, placement);

  // A batch takes as long as its last slot needs to look at the others.
  const bool only_counts = !placement.of_slots.rows && !placement.of_rows;
  const int64_t teams = only_counts ? 0
                                    : min<int64_t>(ceil_div<int64_t>(placement.num_slots(), 32),
                                                   min(placement.num_tokens, runtime::sm_count()));
  const uint32_t reporters = Placer::num_reporters(placement);
  count_chunks(placement, stream);
  launch(place_kernel, {reporters + teams, kThreads, Placer::shared_bytes(placement)}, stream,
         placement, reporters);
}

}  // namespace pf
