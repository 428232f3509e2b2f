// Finds each row's kept set. It needs the token only at the end, so it runs beside the kernel that
// draws. A set wider than the sort buffer gets several blocks, which each find the same cut and
// sort their own columns.
#define PF_LONG_KERNELS

#include "sampling/core/kept_row.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/select.cuh"

namespace pf {
namespace {

struct Plan {
  uint32_t log2_cluster_size, slices, columns_each;
};

template <RowKind kKind>
PF_KERNEL(kMaxRowThreads, 1)
kept_kernel(const DrawParams params, const Plan plan) {
  const Scores& scores = params.scores;
  BlockCoord coord = BlockCoord::in_clusters(plan.log2_cluster_size);
  const int first = coord.row % plan.slices * plan.columns_each;
  coord.row /= plan.slices;
  coord.state_row = (1 + params.reports()) * scores.num_rows + coord.row;
  SelectingRow<kKind> row(scores, coord);

  const Slot slot = scores.slots[coord.row];
  if (!slot) return await_previous_kernel();
  row.cluster().meet_around(
      [&] { row.loader().set_edited(kKind != RowKind::kPlain && is_edited(scores, coord.row)); });
  kept_row(row, params, coord.row, slot,
           {first, min<int>(first + plan.columns_each, params.kept.width)},
           [] { await_previous_kernel(); });
}

}  // namespace

void find_kept(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  const bool fits_shared = !scores.scratch.tile_states;
  const auto kernel = fits_shared && is_plain(scores) ? kept_kernel<RowKind::kPlain>
                                                      : kept_kernel<RowKind::kGeneral>;

  // A row whose tiles stay in global memory is updated there, and so cannot be shared.
  const uint32_t width = max(params.kept.width, 1);
  const uint32_t columns_each = fits_shared ? SortBuffer::kCapacity : width;
  const uint32_t slices = ceil_div(width, columns_each);
  LaunchShape shape =
      SelectingRow<RowKind::kGeneral>::launch_shape(scores, scores.num_rows * slices);
  if (slices == 1) shape.cluster = cluster_for_rows(kernel, shape, params);
  shape.blocks *= shape.cluster;
  launch(kernel, shape, stream, params,
         Plan{static_cast<uint32_t>(__builtin_ctz(shape.cluster)), slices, columns_each});
}

}  // namespace pf
