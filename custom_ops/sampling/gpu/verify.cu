// The two small kernels around the sampler's: one says whose each packed row is, and one cuts each
// request's tokens to its output.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/gpu/launchers.h"

namespace pf {
namespace {

constexpr int kMaxThreads = 1024;

// One block, so that a barrier lies between clearing the table and filling it.
PF_KERNEL(kMaxThreads, 1)
assign_rows_kernel(const VerifyParams params) {
  await_previous_kernel();
  for_each_spread(thread_idx(), params.draw.scores.num_rows, num_threads(),
                  [&](int row) { params.row_slots[row] = kNoSlot; });
  __syncthreads();
  for_each_spread(thread_idx(), params.num_slots(), num_threads(), [&](uint32_t slot) {
    const int64_t row =
        params.claimed_row(slot / params.per_request(), slot % params.per_request());
    if (row >= 0) atomicMin(params.row_slots + row, slot);
  });
}

// A block for each request, and a thread for each position.
PF_KERNEL(kMaxDrafts + 1, 1)
emit_kernel(const VerifyParams params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  const uint32_t request = blockIdx.x, position = thread_idx();
  const bool exists = position < params.per_request();

  // If there are rows, the kernels that draw from them have waited for the inputs.
  if (params.draw.scores.num_rows == 0) await_previous_kernel();
  const Position known = exists ? params.position_at(request, position) : Position{-1, -1};
  await_previous_kernel();

  const VerifyParams::Outcome own = params.outcome_at(position, known);
  const uint32_t length = block.reduce(own.length, Min{}, ~0u);
  if (exists) params.emit(request, position, own, length);
  params.pad_top(request, length, thread_idx(), num_threads());
}

}  // namespace

void run_gpu(const VerifyParams& params, Stream stream) {
  const Scores& scores = params.draw.scores;
  if (params.num_outputs() == 0) return;
  if (scores.num_rows && params.row_starts) {
    const int64_t threads = round_up(max<int64_t>(params.num_slots(), scores.num_rows), kWarpSize);
    launch(assign_rows_kernel, {1, static_cast<int>(min<int64_t>(threads, kMaxThreads))}, stream,
           params);
  }
  if (scores.num_rows && params.draft_probs) {
    accept_rows(params, stream);
  } else if (!draw_greedily_by_position(params, stream)) {
    run_gpu(params.draw, stream);
  }
  launch(emit_kernel,
         {params.num_outputs(), round_up<int>(params.per_request(), kWarpSize),
          sizeof(Block::Mailbox)},
         stream, params);
}

}  // namespace pf
