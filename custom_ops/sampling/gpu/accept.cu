// Takes the place of the kernel that draws, when the drafts come with their probabilities.
#define PF_LONG_KERNELS

#include "sampling/gpu/launchers.h"
#include "sampling/gpu/replay.cuh"
#include "sampling/gpu/residual.cuh"

namespace pf {
namespace {

template <RowKind kKind>
PF_KERNEL(kMaxRowThreads, 1)
accept_kernel(const VerifyParams params, const uint32_t log2_cluster_size) {
  const DrawParams& draw = params.draw;
  const Scores& scores = draw.scores;
  const BlockCoord coord = BlockCoord::in_clusters(log2_cluster_size);
  AcceptingRow<kKind> row(scores, coord);

  if (kKind != RowKind::kPlain) await_options(scores);
  const Slot slot = scores.slots[coord.row];
  if (!slot) return await_previous_kernel();
  Request request;
  Random random;
  Proposal proposal;
  row.cluster().meet_around([&] {
    request = draw.filters.request(scores, slot.request);
    random = draw.seeds.for_slot(slot);
    proposal = params.proposal_at(slot);
  });
  request.scale.are_probs = false;  // to say so saves code
  row.loader().set_edited(kKind != RowKind::kPlain && is_edited(scores, coord.row));
  await_previous_kernel();

  if (random.unseeded && scores.scratch.replay)
    random.offset = replay_of(scores.scratch, coord.row);
  accept_row(row, draw, coord.row, request, random, proposal);
}

}  // namespace

void accept_rows(const VerifyParams& params, Stream stream) {
  const DrawParams& draw = params.draw;
  const Scores& scores = draw.scores;
  const bool fits_shared = !scores.scratch.tile_states;
  const auto kernel = fits_shared && is_plain(scores) ? accept_kernel<RowKind::kPlain>
                                                      : accept_kernel<RowKind::kGeneral>;
  LaunchShape shape = SelectingRow<RowKind::kGeneral>::launch_shape(scores, scores.num_rows);
  shape.cluster = cluster_for_rows(kernel, shape, draw);
  shape.blocks *= shape.cluster;

  scan_tiles(scores, draw.filters.temperature, stream);
  launch(kernel, shape, stream, params, __builtin_ctz(shape.cluster));
  report_rows(draw, stream);
}

}  // namespace pf
