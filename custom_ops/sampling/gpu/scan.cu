// The passes over every token: summarise each tile, or write its edited scores back.
//
// A summary depends on its own tile alone: it is the best score, and for logits the sum of weights
// relative to that. So the scan needs no reduction across the row. A reader rescales each sum to
// the row's best score, as in Milakov and Gimelshein, "Online normalizer calculation for softmax"
// (2018).
#include "common/launch.cuh"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/replay.cuh"
#include "sampling/gpu/tile.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;
constexpr int kTilesPerBlock = kThreads / kTileLanes;

// The kernel that lists edits has itself waited for the inputs. So they load while it runs.
template <class Load>
PF_DEVICE void load_inputs(bool has_lists, Load load) {
  if (!has_lists) await_previous_kernel();
  load();
  if (has_lists) await_previous_kernel();
}

// kPlain leaves out edits, masks and the raw summary, and with them some registers.
template <class T, bool kPlain>
PF_KERNEL(kThreads, kPlain ? 6 : 5)
scan_kernel(const Scores scores, const RealOption temperature, const uint32_t blocks_per_row) {
  const SamplingScratch& scratch = scores.scratch;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles();
  const int index = (blockIdx.x - row * blocks_per_row) * kTilesPerBlock + lane_group_idx();
  const T* data = static_cast<const T*>(scores.data) + row * scores.row_stride;

  // Lane groups past the end repeat the last tile, because their warp needs them for shuffles.
  const int loaded = min(index, num_tiles - 1);
  StoredTile<T> stored;
  float row_temperature;
  load_inputs(!kPlain && scratch.is_edited, [&] {
    stored.template load<true>(data, scores.vocab, loaded);
    row_temperature =
        temperature.rows ? temperature.rows[scores.slots[row].request] : temperature.scalar;
  });
  TileChanges changes;
  if constexpr (!kPlain) changes.load(scores, row, is_edited(scores, row), loaded);

  Tile tile = Tile::widen(stored, loaded);
  const auto summarize = [&](Scale at, TileSummary* summaries) {
    const TileSummary summary = tile.summarize(at);
    if (tile_lane() == 0 && index < num_tiles)
      summaries[int64_t{row} * num_tiles + index] = summary;
  };
  if constexpr (!kPlain) {
    if (scratch.raw_summaries) summarize(Scale::of(false, 1.0f), scratch.raw_summaries);
    tile.apply_changes(scores, row, changes);
  }
  summarize(Filters::scale_at(kPlain && scores.are_probs, row_temperature), scratch.summaries);
  if (tile_lane() == 0 && index == num_tiles - 1) count_replay(scratch, row);
}

template <class T>
PF_KERNEL(kThreads, 4)
rewrite_kernel(const RewriteParams params, const uint32_t blocks_per_row) {
  const Scores& scores = params.scores;
  const uint32_t listed = blockIdx.x / blocks_per_row;
  const int index = (blockIdx.x - listed * blocks_per_row) * kTilesPerBlock + lane_group_idx();
  const int loaded = min(index, scores.num_tiles() - 1);

  int64_t row;
  StoredTile<T> stored;
  float temperature = 1;
  const auto exists = [&] { return 0 <= row && row < scores.num_rows; };
  const auto data = [&] { return static_cast<T*>(scores.data) + row * scores.row_stride; };
  load_inputs(scores.scratch.is_edited, [&] {
    row = params.rows ? params.rows[listed] : listed;
    if (!exists()) return;
    stored.load(data(), scores.vocab, loaded);
    const Slot slot = scores.slots[row];
    if (slot) temperature = params.temperature[slot.request];
  });
  if (!exists()) return;

  TileChanges changes;
  changes.load(scores, row, is_edited(scores, row), loaded);
  Tile tile = Tile::widen(stored, loaded);
  tile.apply_changes(scores, row, changes);
  if (index >= scores.num_tiles()) return;

  // Most calls change few tokens, so only packs that differ are written.
  PF_UNROLL
  for (int pack = 0; pack < kPacksPerLane; ++pack) {
    float* values = tile.scores + pack * kPackSize;
    bool changed = false;
    PF_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      values[i] = params.finish(values[i], temperature);
      changed |= values[i] != stored.packs[pack][i];
    }
    const int token = tile.token(pack * kPackSize);
    if (changed) Pack<T, kPackSize>::round(values).store_some(data() + token, scores.vocab - token);
  }
}

}  // namespace

void scan_tiles(const Scores& scores, const RealOption& temperature, Stream stream) {
  list_edits(scores, stream);
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kTilesPerBlock);
  const bool plain = is_plain(scores) && !scores.scratch.raw_summaries;
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    launch(plain ? scan_kernel<T, true> : scan_kernel<T, false>,
           {scores.num_rows * blocks_per_row, kThreads}, stream, scores, temperature,
           blocks_per_row);
  });
}

void run_gpu(const RewriteParams& params, Stream stream) {
  const Scores& scores = params.scores;
  list_edits(scores, stream);
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kTilesPerBlock);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    launch(rewrite_kernel<decltype(type)>, {params.num_listed * blocks_per_row, kThreads}, stream,
           params, blocks_per_row);
  });
}

}  // namespace pf
