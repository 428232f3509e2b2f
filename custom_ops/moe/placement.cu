// Placement alone, which moves no rows.
#include "moe/placer.cuh"

namespace pf {
namespace {

constexpr int kThreads = Placer::kThreads;

// Shared memory holds a mailbox, and then a count for each expert.
size_t counting_bytes(const Placement& placement) {
  return sizeof(Block::Mailbox) + placement.num_experts * sizeof(uint32_t);
}

PF_DEVICE Block::Mailbox* mailbox() { return reinterpret_cast<Block::Mailbox*>(shared_memory()); }

// Returns once the previous kernel has ended.
PF_DEVICE uint32_t* zeroed_counts(const Placement& placement) {
  auto* counts = reinterpret_cast<uint32_t*>(mailbox() + 1);
  for_each_spread(thread_idx(), placement.num_experts, num_threads(),
                  [&](int e) { counts[e] = 0; });
  warm_up(placement);
  __syncthreads();
  await_previous_kernel();
  return counts;
}

// Also gives no row to the padding at the end of its chunk, which no later block visits.
PF_KERNEL(kThreads, 2)
count_chunks_kernel(const Placement placement) {
  const Chunks& chunks = placement.chunks;
  const int top_k = placement.top_k, first = blockIdx.x * chunks.tokens.value(),
            last = first + min<int>(chunks.tokens.value(), placement.num_tokens - first);
  uint32_t *counts = zeroed_counts(placement), after_live = first * top_k;

  // In either layout the chunks cover the table, and these stores need not wait for the loads.
  if (int32_t* rows = placement.of_slots.rows) {
    for (uint32_t i = first * top_k + thread_idx(); i < static_cast<uint32_t>(last * top_k);
         i += kThreads)
      rows[i] = -1;
  }
  Placer::for_each_slot<8>(placement, first * top_k, last * top_k, [&](int slot, int expert) {
    atomicAdd(&counts[expert], 1u);
    after_live = slot + 1;
  });
  const int end = ceil_div(Block(mailbox()).reduce(after_live, Max{}), top_k);

  if (thread_idx() == 0) chunks.lengths[blockIdx.x] = end - first;
  for_each_spread(thread_idx(), placement.num_experts, kThreads, [&](int e) {
    chunks.counts[blockIdx.x * placement.num_experts + e] = counts[e];
  });
  Placer::clear_maps(placement, end, last - end);
}

// One block counts up to so many slots sooner than two launches do.
constexpr int kAloneThreads = 1024, kMaxSlotsCountedAlone = 24 * kAloneThreads;

// For a call that wants only each expert's count, its room and perhaps its end. A thread has at
// most one expert, and mostly one slot.
PF_KERNEL(kAloneThreads, 1)
count_alone_kernel(const Placement placement) {
  const ExpertTables& tables = placement.of_experts;
  const auto* ids = static_cast<const int64_t*>(placement.expert_ids.data);
  const uint32_t num_experts = placement.num_experts, e = thread_idx();
  uint32_t* counts = zeroed_counts(placement);
  const auto add = [&](int, uint64_t id) {
    if (id < num_experts) atomicAdd(&counts[id], 1u);
  };
  if (thread_idx() < placement.num_slots()) add(0, ids[thread_idx()]);
  for_each_loaded<4>(
      thread_idx() + num_threads(), placement.num_slots(), num_threads(),
      [&](int slot) { return ids[slot]; }, add);
  __syncthreads();

  const uint32_t count = e < num_experts ? counts[e] : 0,
                 room = placement.blocks_in(count) * placement.align.value();
  if (e < num_experts) {
    tables.counts[e] = count;
    tables.rooms[e] = room;
  }
  if (!tables.ends) return;
  const uint32_t end = Block(mailbox()).scan(room).before + room;
  if (e < num_experts) tables.ends.set(e, end);
}

bool can_count_alone(const Placement& placement) {
  return placement.of_experts.rooms && placement.first_expert == 0 &&
         placement.expert_ids.dtype == DType::kInt64 && placement.num_experts <= kAloneThreads &&
         placement.num_slots() <= kMaxSlotsCountedAlone;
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
  if (placement.of_slots.rows && lane_idx() < num_slots)
    placement.of_slots.rows[lane_idx()] = expert < 0 ? -1 : lane_idx();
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
  if (!placement.chunks.counts) return;
  launch(count_chunks_kernel, {placement.chunks.count, kThreads, counting_bytes(placement)}, stream,
         placement);
}

void run_gpu(const Placement& placement, Stream stream) {
  if (placement.of_rows.block_experts && placement.num_slots() <= kWarpSize &&
      placement.num_rows <= 8 * kThreads)
    return launch(sort_few_kernel, {1, kThreads}, stream, placement);

  const bool only_counts = !placement.of_slots.rows && !placement.of_rows;
  if (only_counts && can_count_alone(placement)) {
    const int threads = clamp(placement.num_slots(), placement.num_experts, +kAloneThreads);
    return launch(count_alone_kernel, {1, round_up(threads, kWarpSize), counting_bytes(placement)},
                  stream, placement);
  }

  // A batch takes as long as its last slot needs to look at the others.
  const int64_t teams = only_counts ? 0
                                    : min<int64_t>(ceil_div<int64_t>(placement.num_slots(), 32),
                                                   min(placement.num_tokens, runtime::sm_count()));
  const uint32_t reporters = Placer::num_reporters(placement);
  count_chunks(placement, stream);
  launch(place_kernel, {reporters + teams, kThreads, Placer::shared_bytes(placement)}, stream,
         placement, reporters);
}

}  // namespace pf
