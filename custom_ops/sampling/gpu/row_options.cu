// The small jobs around FastDeploy's ops, each of which needs a thread for a row.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "sampling/core/logprob_options.h"
#include "sampling/core/packed_rows.h"

namespace pf {
namespace {

constexpr int kThreads = 128;

template <class Params>
PF_KERNEL(kThreads, 1)
each_row_kernel(const Params params) {
  await_previous_kernel();
  if (grid_thread_idx() < params.num_rows) params.write(grid_thread_idx());
}

template <class Params>
void write_rows(const Params& params, Stream stream) {
  launch(each_row_kernel<Params>, {ceil_div(params.num_rows, kThreads), kThreads}, stream, params);
}

}  // namespace

void run_gpu(const LogprobOptionsParams& params, Stream stream) { write_rows(params, stream); }
void run_gpu(const RowSlotsParams& params, Stream stream) { write_rows(params, stream); }
void run_gpu(const CandidateCutParams& params, Stream stream) { write_rows(params, stream); }

}  // namespace pf
