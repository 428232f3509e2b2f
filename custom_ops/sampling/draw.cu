// Finishes each row with one block: cut, weigh, draw and report.
#include "sampling/sample_row.h"
#include "sampling/select.cuh"

namespace pf {
namespace {

// What a row's block does. The tokens are the same under each.
enum class Duties : int {
  kFinish,    // all that follows the scan kernel
  kScanToo,   // with rows enough to fill the card, one row's finish hides behind another's scan
  kAssisted,  // with SMs to spare, a second block reports the row's best raw logprobs meanwhile
};

// A step's latency is the length of this code, so the usual call gets a form without edits or
// reports.
template <bool kPlain>
PF_KERNEL(kMaxRowThreads, 1)
draw_kernel(const DrawParams params, const Duties duties) {
  const bool assists = !kPlain && blockIdx.x >= params.scores.num_rows;
  const uint32_t row_idx = assists ? blockIdx.x - params.scores.num_rows : blockIdx.x;

  // The options were ready before the scan kernel began, so they load while it runs.
  if (duties == Duties::kScanToo) await_previous_kernel();
  const Request request = params.filters.request(params.scores, row_idx);
  Random random = params.seeds.for_row(row_idx);
  SelectingRow<kPlain> row(params.scores, row_idx, duties == Duties::kScanToo);
  await_previous_kernel(params);

  if (random.unseeded && params.scores.scratch.replay)
    random.offset = *params.scores.scratch.replay;
  sample_row<!kPlain>(row, params, row_idx, request, random,
                      {!assists, assists || duties != Duties::kAssisted});
}

}  // namespace

void run_gpu(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  const int sms = runtime::sm_count();
  const bool in_shared = !scores.scratch.tile_lists,
             plain = is_plain(scores) && in_shared && params.report == Report::kNothing;

  Duties duties = Duties::kFinish;
  if (plain && scores.num_rows >= tune("FUSE", sms)) duties = Duties::kScanToo;
  if (params.report == Report::kRawLogprobs && params.num_top && in_shared &&
      2 * scores.num_rows <= sms)
    duties = Duties::kAssisted;

  duties == Duties::kScanToo ? count_replay(scores.scratch.replay, stream)
                             : scan_tiles(scores, params.filters, stream);
  if (tune("SKIP", 0)) return;
  const int64_t blocks = scores.num_rows * (duties == Duties::kAssisted ? 2 : 1);
  launch(plain ? draw_kernel<true> : draw_kernel<false>, row_launch_shape(scores, blocks), stream,
         params, duties);
}

}  // namespace pf
