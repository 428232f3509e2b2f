// The passes over every token: summarise each tile, or write its edited scores back.
#include "common/launch.cuh"
#include "sampling/gpu/tile.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;
constexpr int kGroups = kThreads / kTileLanes;

// The only state that outlives a call. A graph freezes its kernels' arguments, so unseeded rows
// take their variety from here.
__device__ unsigned long long num_replays;

PF_DEVICE void count_replay_once(uint64_t* replay) {
  if (replay && grid_thread_idx() == 0) *replay = atomicAdd(&num_replays, 1);
}

PF_KERNEL(kWarpSize, 1)
count_replay_kernel(uint64_t* replay) {
  await_previous_kernel();
  count_replay_once(replay);
}

// kPlain leaves out edits, masks and the raw summary, and with them a third of the registers.
template <class T, bool kPlain>
PF_KERNEL(kThreads, kPlain ? 6 : 4)
scan_kernel(const Scores scores, const Filters filters, const uint32_t blocks_per_row) {
  const SamplingScratch& scratch = scores.scratch;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles();
  const int index = (blockIdx.x - row * blocks_per_row) * kGroups + group_idx();
  const T* data = static_cast<const T*>(scores.data) + row * scores.row_stride;
  await_previous_kernel();

  // Groups past the end repeat the last tile, because their warp needs them for its shuffles.
  const int loaded = min(index, num_tiles - 1);
  StoredTile<T> stored;
  TileChanges changes;
  stored.load(data, scores.vocab, loaded);
  if constexpr (!kPlain) changes.load(scores, row, loaded);
  const Scale scale = Filters::scale_at(scores, filters.temperature[row]);

  Tile tile = Tile::widen(stored, loaded);
  const auto summarize = [&](Scale at, TileSummary* summaries) {
    const TileSummary summary = tile.summarize(at);
    if (tile_lane() == 0 && index < num_tiles)
      summaries[int64_t{row} * num_tiles + index] = summary;
  };
  if constexpr (!kPlain) {
    if (scratch.raw_summaries) summarize(Scale::of(false, 1.0f), scratch.raw_summaries);
    tile.adjust(scores, row, changes, reinterpret_cast<float*>(shared_memory()));
  }
  summarize(scale, scratch.summaries);
  count_replay_once(scratch.replay);
}

template <class T>
PF_KERNEL(kThreads, 4)
rewrite_kernel(const RewriteParams params, const uint32_t blocks_per_row) {
  const Scores& scores = params.scores;
  const uint32_t listed = blockIdx.x / blocks_per_row;
  const int index = (blockIdx.x - listed * blocks_per_row) * kGroups + group_idx();
  await_previous_kernel();
  const int64_t row = params.rows ? params.rows[listed] : listed;
  if (row < 0 || row >= scores.num_rows) return;

  StoredTile<T> stored;
  TileChanges changes;
  const int loaded = min(index, scores.num_tiles() - 1);
  stored.load(static_cast<const T*>(scores.data) + row * scores.row_stride, scores.vocab, loaded);
  changes.load(scores, row, loaded);
  Tile tile = Tile::widen(stored, loaded);
  tile.adjust(scores, row, changes, reinterpret_cast<float*>(shared_memory()));
  if (index >= scores.num_tiles()) return;

  // Most calls change few tokens, so only runs that differ are written.
  const float temperature = params.temperature[row];
  PF_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    float* values = tile.scores + run * kRun;
    bool changed = false;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = params.finish(values[i], temperature);
      changed |= values[i] != stored.runs[run][i];
    }
    const int token = tile.token(run * kRun);
    T* to = static_cast<T*>(scores.data) + row * scores.row_stride + token;
    if (changed) Pack<T, kRun>::round(values).store_some(to, scores.vocab - token);
  }
}

}  // namespace

void count_replay(uint64_t* replay, Stream stream) {
  if (replay) launch(count_replay_kernel, {1, kWarpSize}, stream, replay);
}

void scan_tiles(const Scores& scores, const Filters& filters, Stream stream) {
  index_edits(scores, stream);
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kGroups);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    launch(is_plain(scores) ? scan_kernel<T, true> : scan_kernel<T, false>,
           {scores.num_rows * blocks_per_row, kThreads, staging_bytes(scores, kThreads)}, stream,
           scores, filters, blocks_per_row);
  });
}

void run_gpu(const RewriteParams& params, Stream stream) {
  const Scores& scores = params.scores;
  index_edits(scores, stream);
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kGroups);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    launch(rewrite_kernel<decltype(type)>,
           {params.num_listed * blocks_per_row, kThreads, staging_bytes(scores, kThreads)}, stream,
           params, blocks_per_row);
  });
}

}  // namespace pf
