// Draws each row's token, and chooses the kernels of a call. Every route gives the same tokens,
// because a tile is always summed in one order (tile.cuh) and sums across tiles are integers. So
// the block size, the cluster size and whether the scan is fused into the draw are chosen for speed
// alone. sample_row.h has the steps of a draw, and tile_row.cuh is the guide to the row that they
// run on.
#define PF_LONG_KERNELS

#include "sampling/core/sample_row.h"
#include "sampling/gpu/edit_list.cuh"
#include "sampling/gpu/fused_scan.cuh"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/replay.cuh"
#include "sampling/gpu/select.cuh"

namespace pf {
namespace {

struct Plan {
  uint32_t log2_cluster_size = 0;
  Slicing slicing;  // empty if a scan kernel has run
  EditList::Space space;
};

// The kernel for edited rows spills a few registers. On an H100, a form without the spills gains at
// most 3% at small batches, and loses up to 28% at 256 rows.
template <RowKind kKind>
PF_KERNEL(kMaxRowThreads, 1)
draw_kernel(const DrawParams params, const Plan plan) {
  const Scores& scores = params.scores;
  const SamplingScratch& scratch = scores.scratch;
  const BlockCoord coord = BlockCoord::in_clusters(plan.log2_cluster_size);
  const uint32_t row_idx = coord.row, rank = coord.rank;
  constexpr bool kPlain = kKind == RowKind::kPlain;
  SelectingRow<kKind> row(scores, coord);
  TileLoader<kKind>& loader = row.loader();

  // To keep the request in shared memory is no faster on an H100.
  Request request;
  Random random;

  // Only logits have edits, and only probabilities a threshold. To say so saves code and registers.
  const bool are_probs = kKind != RowKind::kEdited && scores.are_probs;
  const auto read_options = [&](Slot slot) {
    request = params.filters.request(scores, slot.request);
    request.scale.are_probs = are_probs;
    if (kKind == RowKind::kEdited) request.threshold = 0;
    random = params.seeds.for_slot(slot);
  };

  if (kKind != RowKind::kGeneral && plan.slicing.count) {
    const TileRange tiles = plan.slicing.range(rank, scores.num_tiles());
    await_previous_kernel();
    const FusedScan<kKind> scan(scores, loader, tiles);
    const Slot slot = scores.slots[row_idx];
    if (!slot) return;
    const float temperature = params.filters.temperature[slot.request];
    if (!kPlain && scratch.is_edited)
      loader.set_edited(EditList::write<false>(scores, row_idx, tiles, row.block(), plan.space));
    scan.run(Filters::scale_at(are_probs, temperature),
             row.cluster().has_others() ? scratch.summaries + int64_t{row_idx} * scores.num_tiles()
                                        : row.fill_in_place());
    if (rank == 0 && thread_idx() == num_threads() - 1) count_replay(scratch, row_idx);
    read_options(scores.slots[row_idx]);  // to keep the slot would cost the scan registers
    row.cluster().sync();
  } else {
    if (!kPlain) await_options(scores);
    const Slot slot = scores.slots[row_idx];
    if (!slot) return await_previous_kernel();
    row.cluster().meet_around([&] { read_options(slot); });
    loader.set_edited(!kPlain && is_edited(scores, row_idx));
    await_previous_kernel();
  }
  if (random.unseeded && scratch.replay) random.offset = replay_of(scratch, row_idx);
  sample_row(row, params, row_idx, request, random);
}

bool can_fuse_scan(const Scores& scores) {
  return scores.vocab >= kTile && !needs_general_row(scores) && !scores.requests &&
         is_aligned(scores.data, kPackSize * size_of(scores.dtype)) &&
         scores.row_stride % kPackSize == 0 &&
         !(scores.scratch.replay && scores.num_rows > kCountedRows);
}

// Whether a row may have to go through many of its tiles again. A cluster costs the others up to
// half a microsecond, which the k of the ops on probabilities is seldom large enough to repay.
bool may_need_long_passes(const DrawParams& params) {
  const Filters& filters = params.filters;
  if (filters.top_k.rows) return !params.scores.are_probs;
  if (filters.top_k.scalar > 0) return filters.top_k.scalar > kMaxGroupedK;
  return filters.top_p.rows || filters.top_p.scalar < 1 || filters.min_p.rows ||
         filters.min_p.scalar > 0;
}

bool fills_card_evenly(int64_t blocks) {
  const int64_t wave = 2 * runtime::sm_count();
  return blocks > 2 * wave || 16 * blocks >= 15 * round_up(blocks, wave);
}

}  // namespace

void run_gpu(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  const int64_t rows = scores.num_rows;
  if (rows == 0 || draw_greedily(params, stream)) return;
  if (!params.draws()) {
    scan_tiles(scores, params.filters.temperature, stream);
    return report_rows(params, stream);
  }

  const auto kernel = needs_general_row(scores) ? draw_kernel<RowKind::kGeneral>
                      : is_plain(scores)        ? draw_kernel<RowKind::kPlain>
                                                : draw_kernel<RowKind::kEdited>;
  const bool has_long_passes = may_need_long_passes(params);
  LaunchShape shape = SelectingRow<RowKind::kGeneral>::launch_shape(scores, rows, has_long_passes);
  if (!has_long_passes && rows > 4 * runtime::sm_count()) shape.threads = min(shape.threads, 128);

  // Where clusters of four would fill the card, half-size blocks are up to 6% faster on an H200.
  if (has_long_passes && 16 < rows && 4 * rows <= runtime::sm_count())
    shape.threads = min(shape.threads, kMaxRowThreads / 2);
  shape.cluster = cluster_for_rows(kernel, shape, params);

  // Outside a graph, a second launch costs the host more than it saves the card.
  const bool has_short_scan =
      shape.cluster > 1 || scores.num_tiles() * kTileLanes <= 2 * shape.threads;
  const bool fuses_scan =
      params.only_draws() && can_fuse_scan(scores) &&
      (fills_card_evenly(rows) || (has_short_scan && !runtime::is_capturing(stream)));
  if (!fuses_scan && !has_long_passes) shape.cluster = 1;

  Plan plan;
  plan.log2_cluster_size = __builtin_ctz(shape.cluster);
  shape.blocks = rows * shape.cluster;
  if (fuses_scan) {
    plan.slicing = Slicing::into_at_most(shape.cluster, scores.num_tiles());
    plan.space = EditList::reserve(scores, plan.slicing, sizeof(RowHeader), shape.shared_bytes);
  } else {
    scan_tiles(scores, params.filters.temperature, stream);
  }
  if (!fuses_scan && is_unfiltered(params)) {
    draw_unfiltered(params, shape.threads, stream);
  } else {
    launch(kernel, shape, stream, params, plan);
  }
  report_rows(params, stream);
}

}  // namespace pf
