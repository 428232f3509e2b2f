// Finishes each row with one block: cut, weigh, draw and report. Every form gives the same tokens.
#include "sampling/core/sample_row.h"
#include "sampling/gpu/select.cuh"

namespace pf {
namespace {

// A step's latency is the length of this code, so the usual call has a form without edits or
// reports. Blocks past the last row assist: they report its best raw logprobs meanwhile.
template <Source kSource>
PF_KERNEL(kMaxRowThreads, 1)
draw_kernel(const DrawParams params) {
  constexpr bool kReports = kSource == Source::kAny;
  const Scores& scores = params.scores;
  const bool assists = kReports && blockIdx.x >= scores.num_rows;
  const uint32_t row_idx = assists ? blockIdx.x - scores.num_rows : blockIdx.x;

  // The options were ready before the scan kernel began, so they load while it runs.
  if (kSource == Source::kUnscanned) await_previous_kernel();
  const Request request = params.filters.request(scores, row_idx);
  Random random = params.seeds.for_row(row_idx);
  SelectingRow<kSource> row(scores, row_idx);
  await_previous_kernel();

  if (random.unseeded && scores.scratch.replay) random.offset = *scores.scratch.replay;
  sample_row<kReports>(row, params, row_idx, request, random,
                       {.token = !assists, .best = assists || gridDim.x == scores.num_rows});
}

}  // namespace

void run_gpu(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  const int64_t rows = scores.num_rows, sms = runtime::sm_count();
  const bool fits_shared = !scores.scratch.tile_lists;
  const bool plain = is_plain(scores) && fits_shared && params.report == Report::kNothing;

  // With more rows than the card holds at once, one row's finish hides behind another's scan.
  const bool aligned = is_aligned(scores.data, kVectorBytes) && scores.row_stride % kRun == 0 &&
                       scores.vocab >= kTile;
  if (plain && aligned && rows > 4 * sms) {
    count_replay(scores.scratch.replay, stream);
    return launch(draw_kernel<Source::kUnscanned>, row_launch_shape(scores, rows), stream, params);
  }
  scan_tiles(scores, params.filters, stream);
  const bool assisted =
      params.report == Report::kRawLogprobs && params.num_top && fits_shared && 2 * rows <= sms;
  launch(plain ? draw_kernel<Source::kPlain> : draw_kernel<Source::kAny>,
         row_launch_shape(scores, assisted ? 2 * rows : rows), stream, params);
}

}  // namespace pf
