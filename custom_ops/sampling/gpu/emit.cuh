// The kernel that makes the outputs of a verification, for any rules.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/core/emit.h"

namespace pf {

// A block for each request, and a thread for each position.
template <class Rules>
PF_KERNEL(kMaxDrafts + 1, 1)
emit_kernel(const EmitParams<Rules> params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  const uint32_t request = blockIdx.x, position = thread_idx();
  const bool exists = position < params.verify.per_request();

  // If there are rows, the kernels that draw from them have waited for the inputs.
  if (params.verify.draw.scores.num_rows == 0) await_previous_kernel();
  const Position known = exists ? params.position_at(request, position) : Position{-1, -1};
  await_previous_kernel();

  const auto own = params.outcome_at(position, known);
  const End end{block.reduce(own.end.order, Min{}, End::kNever)};
  if (exists) params.emit(request, position, own.token, end);
  params.pad_lists(request, end, thread_idx(), num_threads());
}

template <class Rules>
void run_gpu(const EmitParams<Rules>& params, Stream stream) {
  const int wanted = max<int>(params.verify.per_request(), params.verify.draw.kept.width / 2);
  const int threads = round_up(min(wanted, kMaxDrafts + 1), kWarpSize);
  launch(emit_kernel<Rules>, {params.num_outputs, threads, sizeof(Block::Mailbox)}, stream, params);
}

}  // namespace pf
