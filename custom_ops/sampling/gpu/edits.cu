// Lists the edits of every row, ahead of a scan.
#define PF_LONG_KERNELS

#include "sampling/gpu/edit_list.cuh"
#include "sampling/gpu/launchers.h"

namespace pf {
namespace {

constexpr int kMaxThreads = kWarpSize > 32 ? 512 : 1024;

PF_KERNEL(kMaxThreads, 1)
list_edits_kernel(const Scores scores, const Slicing slicing, const EditList::Space space) {
  const uint32_t row = blockIdx.x / slicing.count;
  const TileRange tiles = slicing.range(blockIdx.x - row * slicing.count, scores.num_tiles());
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  await_previous_kernel();
  EditList::write<true>(scores, row, tiles, block, space);
}

}  // namespace

void list_edits(const Scores& scores, Stream stream) {
  if (!scores.scratch.is_edited) return;
  const int64_t sms = runtime::sm_count(), per_sm = ceil_div(scores.num_rows, sms);

  // Each slice reads the whole history, so more of them soon cost what they save.
  const int64_t count = clamp<int64_t>(sms / scores.num_rows, 1, scores.num_rows <= 4 ? 16 : 8);
  const int threads = per_sm <= 1 && count <= 4 ? kMaxThreads : per_sm <= 2 ? 512 : 256;
  const Slicing slicing = Slicing::into_at_most(count, scores.num_tiles());
  LaunchShape shape{
      scores.num_rows * slicing.count,
      min(threads, round_up(max<int>(scores.scratch.max_edits, slicing.tiles_each), kWarpSize)),
      sizeof(Block::Mailbox)};
  const EditList::Space space =
      EditList::reserve(scores, slicing, sizeof(Block::Mailbox), shape.shared_bytes);
  launch(list_edits_kernel, shape, stream, scores, slicing, space);
}

}  // namespace pf
