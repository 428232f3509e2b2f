// The passes over every token: summarise each tile, or write its edited scores back.
//
// A summary depends on its own tile alone: it is the best score, and for logits the sum of weights
// relative to that. So the scan needs no reduction across the row. A reader rescales each sum to
// the row's best score, as in Milakov and Gimelshein, "Online normalizer calculation for softmax"
// (2018).
#include "common/launch.cuh"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/replay.cuh"
#include "sampling/gpu/scan_tile.cuh"

namespace pf {
namespace {

// The kernel that lists edits has itself waited for the inputs. So they load while it runs.
template <class Load>
PF_DEVICE void load_inputs(bool has_lists, Load load) {
  if (!has_lists) await_previous_kernel();
  load();
  if (has_lists) await_previous_kernel();
}

// kPlain leaves out edits, masks, shards and the raw summary, and with them some registers. Each
// lane group takes kTiles tiles.
template <class T, int kTiles, bool kPlain, Moments kMoments>
PF_KERNEL(kScanThreads, (kPlain ? 7 : 6) - kTiles)
scan_kernel(const Scores scores, const RealOption temperature, const uint32_t blocks_per_row) {
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles();
  const int first =
      (blockIdx.x - row * blocks_per_row) * kTiles * kScanLaneGroups + lane_group_idx();

  // Lane groups past the end repeat the last tile, because their warp needs them for shuffles.
  const auto loaded = [&](int i) { return min(first + i * kScanLaneGroups, num_tiles - 1); };
  StoredTile<T> stored[kTiles];
  float row_temperature;
  load_inputs(!kPlain && scores.scratch.is_edited, [&] {
    PF_UNROLL
    for (int i = 0; i < kTiles; ++i)
      stored[i].template load_for_scan<!kPlain>(scores, row, loaded(i));
    row_temperature =
        temperature.rows ? temperature.rows[scores.slots[row].request] : temperature.scalar;
  });
  TileChanges changes[kTiles];
  if constexpr (!kPlain) {
    const bool edited = is_edited(scores, row);
    PF_UNROLL
    for (int i = 0; i < kTiles; ++i) changes[i].load(scores, row, edited, loaded(i));
  }

  const bool are_probs = kPlain && kMoments == Moments::kNone && scores.are_probs;
  const Scale scale = Filters::scale_at(are_probs, row_temperature);
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const int index = first + i * kScanLaneGroups;
    scan_tile<kPlain, kMoments>(
        scores.scratch, Tile::widen(stored[i], loaded(i)), scale, int64_t{row} * num_tiles + index,
        tile_lane() == 0 && index < num_tiles,
        [&] { return !scores.bitmask && !ballot(changes[i].marks); },
        [&](Tile& tile) { tile.apply_changes(scores, row, changes[i]); });
  }
  if (thread_idx() == 0 && first == 0) count_replay(scores.scratch, row);
}

template <class T>
PF_KERNEL(kScanThreads, 4)
rewrite_kernel(const RewriteParams params, const uint32_t blocks_per_row) {
  const Scores& scores = params.scores;
  const uint32_t listed = blockIdx.x / blocks_per_row;
  const int index = (blockIdx.x - listed * blocks_per_row) * kScanLaneGroups + lane_group_idx();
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

template <class T, int kTiles>
void launch_scan(const Scores& scores, const RealOption& temperature, Stream stream) {
  const SamplingScratch& scratch = scores.scratch;
  const bool plain = is_plain(scores) && !scratch.raw_summaries;
  const auto kernel = !scratch.moments ? (plain ? scan_kernel<T, kTiles, true, Moments::kNone>
                                                : scan_kernel<T, kTiles, false, Moments::kNone>)
                      : scratch.are_moments_raw ? scan_kernel<T, kTiles, false, Moments::kRaw>
                      : plain ? scan_kernel<T, kTiles, true, Moments::kProcessed>
                              : scan_kernel<T, kTiles, false, Moments::kProcessed>;
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kTiles * kScanLaneGroups);
  launch(kernel, {scores.num_rows * blocks_per_row, kScanThreads}, stream, scores, temperature,
         blocks_per_row);
}

}  // namespace

// Many 16-bit rows are bound by their instructions, and two tiles share those that find their row.
void scan_tiles(const Scores& scores, const RealOption& temperature, Stream stream) {
  if (scores.requests) return scan_requests(scores, stream);
  list_edits(scores, stream);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    if (fills_card_with_tiles(scores, 2 * kScanLaneGroups))
      return launch_scan<T, 4 / sizeof(T)>(scores, temperature, stream);
    launch_scan<T, 1>(scores, temperature, stream);
  });
}

void run_gpu(const RewriteParams& params, Stream stream) {
  const Scores& scores = params.scores;
  list_edits(scores, stream);
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kScanLaneGroups);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    launch(rewrite_kernel<decltype(type)>, {params.num_listed * blocks_per_row, kScanThreads},
           stream, params, blocks_per_row);
  });
}

}  // namespace pf
