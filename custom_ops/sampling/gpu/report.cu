// Reports logprobs. It needs the token only at the end, so it runs beside the kernel that draws.
#define PF_LONG_KERNELS

#include "sampling/core/report_row.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/select.cuh"

namespace pf {
namespace {

// The filters would cost the other reports registers.
template <bool kFiltered, RowKind kKind>
PF_KERNEL(kMaxRowThreads, 1)
report_kernel(const DrawParams params) {
  const Scores& scores = params.scores;
  const uint32_t row_idx = blockIdx.x, state_row = params.draws() ? gridDim.x + row_idx : row_idx;
  SelectingRow<kKind> row(scores,
                          {.row = row_idx, .state_row = state_row, .rank = 0, .cluster_size = 1});
  row.loader().set_edited(is_edited(scores, row_idx));
  if (!params.draws()) await_previous_kernel();
  const Slot slot = scores.slots[row_idx];
  if (!slot) return await_previous_kernel();
  report_row<kFiltered>(row, params, row_idx, slot, [] { await_previous_kernel(); });
}

void report_logprobs(const DrawParams& params, Stream stream) {
  const bool plain = is_plain(params.scores) && !params.scores.scratch.tile_states;
  launch(params.report != Report::kFilteredLogprobs ? report_kernel<false, RowKind::kGeneral>
         : plain                                    ? report_kernel<true, RowKind::kPlain>
                                                    : report_kernel<true, RowKind::kGeneral>,
         SelectingRow<RowKind::kGeneral>::launch_shape(params.scores, params.scores.num_rows),
         stream, params);
}

}  // namespace

void report_rows(const DrawParams& params, Stream stream) {
  if (params.reports()) report_logprobs(params, stream);
  if (params.finds_kept()) find_kept(params, stream);
  if (params.sums_moments()) sum_entropies(params, stream);
}

void run_gpu(const ReportParams& params, Stream stream) { report_logprobs(params.draw, stream); }

}  // namespace pf
