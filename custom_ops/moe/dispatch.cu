// A slot's row is the number of earlier slots with the same expert. Each block counts those for
// itself, so rows are in token order and no block waits for another. Then it reads each of its
// tokens once and writes it to all that token's rows.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "moe/permute.h"

namespace pf {
namespace {

constexpr int kThreads = 512, kBlocksPerSm = 2;
constexpr int64_t kBytesPerBlock = 224 * 1024;
constexpr int kBatch = 128;  // slots placed at a time

struct Shared {
  Block::Mailbox mailbox;
  int experts[kBatch], rows[kBatch];
};

// Calls `visit(slot, expert)` for this rank's slots in [first, last), spread over the block.
template <class Visit>
PF_DEVICE void for_each_slot(const DispatchParams& params, int first, int last, Visit visit) {
  constexpr int kLoads = 4;
  for (int64_t base = int64_t{first} + thread_idx(); base < last; base += kLoads * kThreads) {
    int64_t ids[kLoads];
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i)
      ids[i] = base + i * kThreads < last ? params.expert_ids[base + i * kThreads] : -1;
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (const int expert = params.local_expert(ids[i]); expert >= 0)
        visit(base + i * kThreads, expert);
    }
  }
}

PF_KERNEL(kThreads, 1)
count_chunks_kernel(const DispatchParams params) {
  auto* counts = reinterpret_cast<uint32_t*>(shared_memory());
  for (int e = thread_idx(); e < params.num_experts; e += kThreads) counts[e] = 0;
  __syncthreads();
  await_previous_kernel();

  const int first = blockIdx.x * params.chunk_slots();
  for_each_slot(params, first, first + min(params.chunk_slots(), params.num_slots() - first),
                [&](int, int expert) { atomicAdd(&counts[expert], 1u); });
  __syncthreads();
  for (int e = thread_idx(); e < params.num_experts; e += kThreads)
    params.chunk_counts[blockIdx.x * params.num_experts + e] = counts[e];
}

// For each expert: `earlier` gets its slots before `first_slot`, and `totals` all of them if
// wanted.
PF_DEVICE void count_slots(const DispatchParams& params, int first_slot, bool wants_totals,
                           uint32_t* earlier, uint32_t* totals) {
  const int own_chunk = params.chunk_counts ? first_slot / params.chunk_slots() : 0;
  const int num_chunks = !params.chunk_counts ? 0 : wants_totals ? params.num_chunks() : own_chunk;
  for (int e = thread_idx(); e < params.num_experts; e += kThreads) {
    uint32_t before = 0, total = 0;
    PF_UNROLL_BY(8)
    for (int chunk = 0; chunk < num_chunks; ++chunk) {
      const uint32_t count = params.chunk_counts[chunk * params.num_experts + e];
      before += chunk < own_chunk ? count : 0;
      total += count;
    }
    earlier[e] = before;
    totals[e] = total;
  }
  __syncthreads();

  const bool counts_all = wants_totals && !params.chunk_counts;
  for_each_slot(params, own_chunk * params.chunk_slots(),
                counts_all ? params.num_slots() : first_slot, [&](int slot, int expert) {
                  if (slot < first_slot) atomicAdd(&earlier[expert], 1u);
                  if (counts_all) atomicAdd(&totals[expert], 1u);
                });
  __syncthreads();
}

// Replaces each total by the expert's first row. The first block also reports the layout.
PF_DEVICE void lay_out_experts(const DispatchParams& params, Block& block, uint32_t* totals) {
  uint32_t rows = 0, dropped = 0;
  for (int first = 0; first < params.num_experts; first += kThreads) {
    const int e = first + thread_idx();
    const uint32_t total = e < params.num_experts ? totals[e] : 0;
    const uint32_t kept = params.dropless() ? total : min<uint32_t>(total, params.capacity);
    const Prefix<uint32_t> prefix = block.scan(params.dropless() ? total : total - kept);
    if (e < params.num_experts) {
      totals[e] = params.dropless() ? rows + prefix.before : e * params.capacity;
      if (blockIdx.x == 0) {
        params.counts[e] = kept;
        params.offsets[e] = totals[e];
      }
    }
    (params.dropless() ? rows : dropped) += prefix.total;
  }
  if (blockIdx.x == 0 && thread_idx() == 0) {
    params.offsets[params.num_experts] = params.dropless() ? rows : params.num_rows();
    *params.dropped = dropped;
  }
}

// Rows move in units of type Unit. Blocks that share tokens each take a slice of the columns.
template <class Unit>
PF_KERNEL(kThreads, kBlocksPerSm)
dispatch_kernel(const DispatchParams params, const uint32_t num_slices) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  auto* earlier = reinterpret_cast<uint32_t*>(&shared + 1);
  uint32_t* starts = earlier + params.num_experts;
  Block block(&shared.mailbox);

  const uint32_t team = blockIdx.x / num_slices, slice = blockIdx.x % num_slices,
                 num_teams = gridDim.x / num_slices;
  const uint32_t each = params.num_tokens / num_teams, extra = params.num_tokens % num_teams;
  const int first_slot = (team * each + min(team, extra)) * params.top_k;
  const int last_slot = first_slot + (each + (team < extra)) * params.top_k;
  const uint32_t row_units = params.row_bytes / sizeof(Unit),
                 per_slice = round_up(ceil_div(row_units, num_slices), 8);
  const uint32_t first_unit = min(slice * per_slice, row_units),
                 num_units = min(per_slice, row_units - first_unit);
  await_previous_kernel();

  const bool wants_totals = params.dropless() || blockIdx.x == 0;
  const auto expert_of = [&](int64_t slot) {
    return slot < last_slot ? params.local_expert(params.expert_ids[slot]) : -1;
  };
  int expert = thread_idx() < kBatch ? expert_of(int64_t{first_slot} + thread_idx()) : -1;
  count_slots(params, first_slot, wants_totals, earlier, starts);
  if (wants_totals) lay_out_experts(params, block, starts);

  for (int64_t batch = first_slot; batch < last_slot; batch += kBatch) {
    const int size = min<int64_t>(kBatch, last_slot - batch);
    if (thread_idx() < kBatch) shared.experts[thread_idx()] = expert;
    __syncthreads();

    if (thread_idx() < size) {
      int row = -1;
      if (expert >= 0) {
        int rank = earlier[expert];
        for (int other = 0; other < thread_idx(); ++other) rank += shared.experts[other] == expert;
        row = params.dropless()        ? starts[expert] + rank
              : rank < params.capacity ? expert * params.capacity + rank
                                       : -1;
      }
      shared.rows[thread_idx()] = row;
      if (slice == 0) params.slots[batch + thread_idx()] = row;
    }
    __syncthreads();
    if (expert >= 0) atomicAdd(&earlier[expert], 1u);
    expert = thread_idx() < kBatch ? expert_of(batch + kBatch + thread_idx()) : -1;

    const int first_token = static_cast<uint32_t>(batch) / params.top_k;
    const uint32_t num_tokens =
        static_cast<uint32_t>(batch + size - 1) / params.top_k - first_token + 1;
    constexpr int kLoads = 4;
    for (uint32_t base = thread_idx(); base < num_tokens * num_units; base += kLoads * kThreads) {
      Unit units[kLoads];
      uint32_t tokens[kLoads], columns[kLoads];
      PF_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        const uint32_t item = base + load * kThreads;
        tokens[load] = first_token + item / num_units;
        columns[load] = first_unit + item % num_units;
        if (item < num_tokens * num_units)
          units[load] = static_cast<const Unit*>(
              params.x)[uint64_t{tokens[load]} * row_units + columns[load]];
      }
      PF_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        if (base + load * kThreads >= num_tokens * num_units) break;
        const int own = tokens[load] * params.top_k - batch;
        Unit* column = static_cast<Unit*>(params.out) + columns[load];
        for (int i = max(own, 0); i < min(own + params.top_k, size); ++i) {
          if (const int row = shared.rows[i]; row >= 0)
            column[uint64_t{row_units} * static_cast<uint32_t>(row)] = units[load];
        }
      }
    }
    for (int item = slice * kThreads + thread_idx(); item < size * params.scales.count;
         item += num_slices * kThreads) {
      const int i = item % size;
      if (shared.rows[i] >= 0)
        params.copy_scale(static_cast<uint32_t>(batch + i) / params.top_k, shared.experts[i],
                          shared.rows[i], item / size);
    }
    __syncthreads();
  }
}

template <class Unit>
void launch_dispatch(const DispatchParams& params, Stream stream) {
  // Every block counts slots before it copies, so only large inputs get more than one an SM.
  const int64_t bytes_per_sm = params.num_slots() * params.row_bytes / runtime::sm_count();
  const int blocks =
      runtime::sm_count() * clamp<int64_t>(ceil_div(bytes_per_sm, kBytesPerBlock), 1, 8);
  const int teams = clamp(params.num_tokens, 1, blocks);
  const uint32_t slices = clamp<int64_t>(params.row_bytes / sizeof(Unit) / 128, 1, blocks / teams);
  const size_t bytes = sizeof(Shared) + 2 * params.num_experts * sizeof(uint32_t);
  launch(dispatch_kernel<Unit>, {teams * slices, kThreads, bytes}, stream, params, slices);
}

}  // namespace

void run_gpu(const DispatchParams& params, Stream stream) {
  if (params.zero_padding) {
    fill_zeros(params.out, params.num_rows() * params.row_bytes, stream);
    fill_zeros(params.scales.to, params.scales.storage_bytes, stream);
  }
  if (params.chunk_counts) {
    launch(count_chunks_kernel,
           {params.num_chunks(), kThreads, params.num_experts * sizeof(uint32_t)}, stream, params);
  }

  const auto fits = [&](size_t unit) {
    return params.row_bytes % unit == 0 && is_aligned(params.x, unit);
  };
  if (fits(kVectorBytes)) return launch_dispatch<Vector<float>>(params, stream);
  if (fits(2)) return launch_dispatch<uint16_t>(params, stream);
  launch_dispatch<uint8_t>(params, stream);
}

}  // namespace pf
