// The entropy of each row before the filters. It runs beside the kernel that draws.
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/row_sums.cuh"

namespace pf {
namespace {

PF_KERNEL(kMaxSumThreads, 1)
entropy_kernel(const DrawParams params) {
  const Scores& scores = params.scores;
  if (const Slot slot = scores.slots[blockIdx.x]) {
    const RowSums sums =
        sum_row(scores, blockIdx.x, params.scale_of(slot, scores.scratch.are_moments_raw));
    if (thread_idx() == 0) params.entropy[slot.index] = sums.entropy();
  }
  await_previous_kernel();  // so that the next kernel also waits for the draw
}

}  // namespace

void sum_entropies(const DrawParams& params, Stream stream) {
  launch(entropy_kernel, row_sums_shape(params.scores), stream, params);
}

}  // namespace pf
