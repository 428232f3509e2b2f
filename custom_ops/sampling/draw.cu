// Finishes each row with one block: cut, weigh, draw and report.
#include "sampling/select.cuh"

namespace pf {
namespace {

template <bool kReports>
PF_KERNEL(512, 2)
draw_kernel(const DrawParams params) {
  // The options were ready before the scan began, so they load while it runs.
  const Request request = params.filters.request(params.scores, blockIdx.x);
  SelectingRow row(params.scores, blockIdx.x);
  await_previous_kernel();
  sample_row<kReports>(row, params, blockIdx.x, request);
}

}  // namespace

void run_gpu(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  scan_tiles(scores, params.filters, stream);
  launch(params.report == Report::kNothing ? draw_kernel<false> : draw_kernel<true>,
         row_launch_shape(scores, scores.num_rows), stream, params);
}

}  // namespace pf
