// The kernel that makes the outputs of a verification, for any rules.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/core/emit.h"

namespace pf {

// A block for each request, and a thread for each position.
template <class Rules>
LaunchShape emit_shape(const EmitParams<Rules>& params) {
  const int wanted = max<int>(params.verify.per_request(), params.verify.draw.kept.width / 2);
  return {params.num_outputs, round_up(min(wanted, kMaxDrafts + 1), kWarpSize),
          sizeof(Block::Mailbox)};
}

// If there are rows, the kernels that draw from them have waited for the inputs.
template <class Rules>
PF_DEVICE void await_inputs(const EmitParams<Rules>& params) {
  if (params.verify.num_rows == 0) await_previous_kernel();
}

// Returns this position's token, and the request's end.
template <class Rules>
PF_DEVICE Outcome emit_request(const EmitParams<Rules>& params, Block& block, bool is_idle) {
  const uint32_t request = blockIdx.x, position = thread_idx();
  const bool exists = position < params.verify.per_request();
  const Position known =
      exists && !is_idle ? params.position_at(request, position) : Position{-1, -1};
  await_previous_kernel();

  const Outcome own = params.outcome_at(position, known);
  const End end{block.reduce(own.end.order, Min{}, End::kNever)};
  if (exists) params.emit(request, position, own.token, end);
  params.pad_lists(request, end, thread_idx(), num_threads());
  return {own.token, end};
}

template <class Rules>
PF_KERNEL(kMaxDrafts + 1, 1)
emit_kernel(const EmitParams<Rules> params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  await_inputs(params);
  emit_request(params, block, false);
}

template <class Rules>
void run_gpu(const EmitParams<Rules>& params, Stream stream) {
  launch(emit_kernel<Rules>, emit_shape(params), stream, params);
}

}  // namespace pf
