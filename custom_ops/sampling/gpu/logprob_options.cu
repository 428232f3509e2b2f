// A thread for each row.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/core/logprob_options.h"

namespace pf {
namespace {

constexpr int kThreads = 128;

PF_KERNEL(kThreads, 1)
logprob_options_kernel(const LogprobOptionsParams params) {
  await_previous_kernel();
  if (grid_thread_idx() < params.num_rows) params.write(grid_thread_idx());
}

}  // namespace

void run_gpu(const LogprobOptionsParams& params, Stream stream) {
  launch(logprob_options_kernel, {ceil_div(params.num_rows, kThreads), kThreads}, stream, params);
}

}  // namespace pf
