// The passes over every token: summarise each tile, or write its edited scores back.
#include "common/launch.cuh"
#include "sampling/tile.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;
constexpr int kGroups = kThreads / kTileLanes;

// The only state that outlives a call. A graph freezes its kernels' arguments, so unseeded rows
// take their variety from here.
__device__ unsigned long long num_replays;

// kPlain leaves out edits, masks and the raw summary, and with them a third of the registers.
template <class T, int kTilesPerGroup, bool kPlain>
PF_KERNEL(kThreads, kPlain ? 6 : 4)
scan_kernel(const Scores scores, const Filters filters, const uint32_t blocks_per_row) {
  const SamplingScratch& scratch = scores.scratch;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles();
  const int first = (blockIdx.x - row * blocks_per_row) * kGroups * kTilesPerGroup + group_idx();
  await_previous_kernel();

  // Groups past the end repeat the last tile, because their warp needs them for its shuffles.
  StoredTile<T> stored[kTilesPerGroup];
  PF_UNROLL
  for (int i = 0; i < kTilesPerGroup; ++i)
    stored[i].load(scores, row, min(first + i * kGroups, num_tiles - 1));
  const Scale scale = Filters::scale_at(scores, filters.temperature_of(row));

  PF_UNROLL
  for (int i = 0; i < kTilesPerGroup; ++i) {
    const int index = first + i * kGroups;
    const auto summarize = [&](Tile tile, Scale at, TileSummary* summaries) {
      tile.sanitize(at);
      const TileSummary summary = tile.summarize(at);
      if (tile_lane() == 0 && index < num_tiles)
        summaries[int64_t{row} * num_tiles + index] = summary;
    };
    Tile tile = Tile::widen(stored[i], min(index, num_tiles - 1));
    if constexpr (!kPlain) {
      if (scratch.raw_summaries) summarize(tile, Scale::of(false, 1.0f), scratch.raw_summaries);
      tile.adjust(scores, row, reinterpret_cast<float*>(shared_memory()));
    }
    summarize(tile, scale, scratch.summaries);
  }
  if (scratch.replay && grid_thread_idx() == 0) *scratch.replay = atomicAdd(&num_replays, 1);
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
  stored.load(scores, row, min(index, scores.num_tiles() - 1));
  Tile tile = Tile::widen(stored, min(index, scores.num_tiles() - 1));
  tile.adjust(scores, row, reinterpret_cast<float*>(shared_memory()));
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
    T* to = static_cast<T*>(scores.data) + row * scores.width + token;
    if (changed) Pack<T, kRun>::round(values).store_some(to, scores.vocab - token);
  }
}

template <class T, int kTilesPerGroup>
void launch_scan(const Scores& scores, const Filters& filters, Stream stream) {
  const bool plain = !scores.edits.any() && !scores.bitmask && !scores.scratch.raw_summaries;
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kGroups * kTilesPerGroup);
  launch(plain ? scan_kernel<T, kTilesPerGroup, true> : scan_kernel<T, kTilesPerGroup, false>,
         {scores.num_rows * blocks_per_row, kThreads, staging_bytes(scores, kThreads)}, stream,
         scores, filters, blocks_per_row);
}

}  // namespace

void scan_tiles(const Scores& scores, const Filters& filters, Stream stream) {
  index_edits(scores, stream);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    launch_scan<T, sizeof(float) / sizeof(T)>(scores, filters,
                                              stream);  // 64 bytes a thread in flight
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
