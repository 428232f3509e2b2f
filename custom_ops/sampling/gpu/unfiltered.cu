// Draws from plain rows that have no filter, as rollouts do. It takes the steps of the kernel in
// draw.cu and gives its tokens, but with a tenth of its code.
#include "sampling/core/sample_row.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/replay.cuh"
#include "sampling/gpu/row_draws.cuh"

namespace pf {
namespace {

using Row = RowDraws<RowKind::kPlain>;

PF_KERNEL(kMaxRowThreads, 1)
unfiltered_kernel(const DrawParams params) {
  const Scores& scores = params.scores;
  const uint32_t row_idx = blockIdx.x;
  Row row(scores, BlockCoord::in_clusters(0), shared_memory() + sizeof(RowHeader));

  // All but the summaries was ready before the scan kernel let this one start.
  const Slot slot = scores.slots[row_idx];
  if (!slot) return await_previous_kernel();
  const float temperature = params.filters.temperature[slot.request];
  Random random = params.seeds.for_slot(slot);
  warm_up(params);
  await_previous_kernel();
  if (random.unseeded && scores.scratch.replay) random.offset = replay_of(scores.scratch, row_idx);

  row.open(Filters::scale_at(false, temperature), false);
  row.seed(random);
  const bool valid = row.best_score() > -kInfinity;
  Key token = kNoKey;
  if (valid && temperature > 0) {
    row.narrow(kKeepAll);
    token = row.draw_alone();
  } else if (valid) {
    token = row.best();
  }
  if (thread_idx() != 0) return;
  params.token_ids[row_idx] = token == kNoKey ? 0 : token_of(token);
  params.valid[row_idx] = valid;
}

}  // namespace

bool is_unfiltered(const DrawParams& params) {
  const Filters& filters = params.filters;
  const Scores& scores = params.scores;
  return !filters.top_p.rows && filters.top_p.scalar == 1 && !filters.top_k.rows &&
         filters.top_k.scalar <= 0 && !filters.min_p.rows && filters.min_p.scalar == 0 &&
         !scores.are_probs && is_plain(scores) && !scores.scratch.tile_states && params.valid &&
         filters.nucleus != Nucleus::kInclusive;
}

void draw_unfiltered(const DrawParams& params, int threads, Stream stream) {
  launch(unfiltered_kernel,
         {params.scores.num_rows, threads, sizeof(RowHeader) + Row::shared_bytes(params.scores)},
         stream, params);
}

}  // namespace pf
