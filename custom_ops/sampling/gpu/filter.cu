// Writes filtered rows. When rows are few, several blocks each find the same cut and write a slice
// of the row, which is quicker than a further launch.
#define PF_LONG_KERNELS

#include "sampling/core/row_filter.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/select.cuh"

namespace pf {
namespace {

PF_KERNEL(kMaxRowThreads, 1)
filter_kernel(const FilterParams params, const uint32_t slices) {
  const Scores& scores = params.scores;
  const uint32_t row_idx = blockIdx.x / slices, slice = blockIdx.x - row_idx * slices;
  const Request request = params.filters.request(scores, row_idx);
  SelectingRow<RowKind::kGeneral> row(
      scores, {.row = row_idx, .state_row = row_idx, .rank = 0, .cluster_size = 1});
  row.loader().set_edited(is_edited(scores, row_idx));
  await_previous_kernel();
  const RowFilter filter(row, params, request);

  // A warp takes its tiles together, and loads the next ones while it writes.
  const int step = slices * num_lane_groups(), group = lane_group_in_warp();
  const auto keeps_any = [&](int index) {
    return index < row.num_tiles() && row.upper_key(index) >= filter.cut();
  };
  TileLoader<RowKind::kGeneral>::Pending next;
  const auto start_loading = [&](int first) {
    if (!ballot(keeps_any(first + group))) return false;
    next = row.loader().start(min(first + group, row.num_tiles() - 1));
    return true;
  };

  const int start = slice * num_lane_groups() + lane_group_idx() - group;
  bool is_loading = start_loading(start);
  for_each_spread(start, ceil_div(scores.width, kTile), step, [&](int first) {
    const bool is_loaded = is_loading;
    Tile tile;
    if (is_loaded) tile = row.loader().finish(next);
    is_loading = start_loading(first + step);

    tile.index = first + group;
    if (is_loaded && keeps_any(tile.index)) {
      tile.sanitize(request.scale);
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) tile.scores[i] = filter(tile.scores[i], tile.token(i));
    } else {
      PF_UNROLL
      for (float& score : tile.scores) score = filter.dropped();
    }
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) {
      const int token = tile.token(pack * kPackSize);
      Vector<float>::round(tile.scores + pack * kPackSize)
          .store_some(params.out + int64_t{row_idx} * scores.width + token, scores.width - token);
    }
  });
}

}  // namespace

void run_gpu(const FilterParams& params, Stream stream) {
  const Scores& scores = params.scores;
  if (scores.num_rows == 0) return;
  scan_tiles(scores, params.filters.temperature, stream);

  // A row whose tiles stay in global memory is updated there, and so cannot be shared.
  const int64_t most_slices = scores.scratch.tile_states ? 1 : ceil_div(scores.num_tiles(), 64);
  const uint32_t slices = clamp<int64_t>(runtime::sm_count() / scores.num_rows, 1, most_slices);
  launch(filter_kernel,
         SelectingRow<RowKind::kGeneral>::launch_shape(scores, scores.num_rows * slices), stream,
         params, slices);
}

}  // namespace pf
