// The kernels that change the state of a Sampler's requests.
#include "common/write_each.cuh"
#include "sampling/core/request_admission.h"
#include "sampling/core/request_step.h"
#include "sampling/gpu/emit.cuh"

namespace pf {
namespace {

// A block for each request, and a thread for each position. Only this kernel changes a state during
// a step, so all that it reads of one can load while the draw runs.
PF_KERNEL(kMaxDrafts + 1, 1)
advance_kernel(const AdvanceParams params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  const RequestBatch& batch = params.emit.rules;
  const uint32_t request = blockIdx.x, position = thread_idx();
  await_inputs(params.emit);
  const bool is_idle =
      block.reduce(uint32_t{batch.repeats_slot(request, position, num_threads())}, Max{});
  const RequestAt own =
      is_idle ? RequestAt{nullptr, {}, request, position} : batch.at(request, position);

  const auto [token, end] = emit_request(params.emit, block, is_idle);
  params.append(own, token, end);
}

}  // namespace

void run_gpu(const ClearSlotParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

void run_gpu(const EnterListsParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

void run_gpu(const AdvanceParams& params, Stream stream) {
  launch(advance_kernel, emit_shape(params.emit), stream, params);
}

}  // namespace pf
