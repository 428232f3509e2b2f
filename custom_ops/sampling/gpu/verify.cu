// Verification around the sampler's kernels: it first says whose each packed row is.
#include "common/write_each.cuh"
#include "sampling/gpu/emit.cuh"
#include "sampling/gpu/launchers.h"

namespace pf {
namespace {

constexpr int kMaxThreads = 1024;

// One block, so that a barrier lies between clearing the table and filling it.
PF_KERNEL(kMaxThreads, 1)
assign_rows_kernel(const VerifyParams params) {
  await_previous_kernel();
  for_each_spread(thread_idx(), params.num_rows, num_threads(),
                  [&](int row) { params.row_slots[row] = kNoSlot; });
  __syncthreads();
  for_each_spread(thread_idx(), params.num_slots(), num_threads(), [&](uint32_t slot) {
    const int64_t row =
        params.claimed_row(slot / params.per_request(), slot % params.per_request());
    if (row >= 0) atomicMin(params.row_slots + row, slot);
  });
}

}  // namespace

void run_gpu(const JoinListsParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

void run_gpu(const VerifyParams& params, Stream stream) {
  const Scores& scores = params.draw.scores;
  if (scores.num_requests == 0) return;
  if (params.num_rows && params.row_starts) {
    const int64_t threads = round_up(max<int64_t>(params.num_slots(), params.num_rows), kWarpSize);
    launch(assign_rows_kernel, {1, static_cast<int>(min<int64_t>(threads, kMaxThreads))}, stream,
           params);
  }
  if (scores.num_rows && params.draft_probs) {
    accept_rows(params, stream);
  } else if (!draw_greedily_by_position(params, stream)) {
    run_gpu(params.draw, stream);
  }
}

template void run_gpu(const EmitParams<TokenBudget>& params, Stream stream);

}  // namespace pf
