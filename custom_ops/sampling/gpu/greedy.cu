// The best token of a row is the one with the largest key, so a call that wants nothing else needs
// no weights and no tiles. Each warp finds the largest key of a chunk of the row, and a second
// kernel the largest of those. On an H100, one cluster that does both is slower than two launches.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "sampling/gpu/launchers.h"

namespace pf {
namespace {

constexpr int kThreads = 128, kPerLane = 16, kWarpStep = kPerLane * kWarpSize, kLongSteps = 4;
constexpr int64_t kBytesWorthALaunch = 768 * 1024;  // for each SM

struct GreedyParams {
  const void* logits;
  int64_t row_stride;
  uint32_t vocab, num_chunks, blocks_per_row;
  Key* bests;  // [B, num_stretches]
  int64_t* token_ids;
  bool* valid;
};

// Which row a launch gives to each index of its grid, or -1, and whether its token is needed.
struct EveryRow {
  PF_DEVICE int64_t operator[](uint32_t index) const { return index; }
  PF_DEVICE bool is_needed(uint32_t, int64_t) const { return true; }
};

struct RowsAtPosition {
  VerifyParams verify;
  uint32_t position;

  PF_DEVICE int64_t operator[](uint32_t request) const { return verify.own_row(request, position); }
  PF_DEVICE bool is_needed(uint32_t request, int64_t row) const {
    return position == 0 ||
           verify.draw.token_ids[row - 1] == verify.draft_at(request, position - 1);
  }
};

// Of this lane's part of the kWarpStep tokens from `first` on. NaN is never the best, and infinity
// ties with the largest float.
template <class T>
PF_DEVICE Key best_in_step(const T* row, uint32_t first, uint32_t end) {
  constexpr int kLength = kVectorLength<T>, kLoads = kPerLane / kLength,
                kStride = kLength * kWarpSize;
  const bool is_whole = first + kWarpStep <= end;
  first += lane_idx() * kLength;
  Vector<T> vectors[kLoads];
  PF_UNROLL
  for (int i = 0; i < kLoads; ++i)
    vectors[i] = first + i * kStride < end ? Vector<T>::load_once(row + first + i * kStride)
                                           : Vector<T>::all(-kInfinity);

  // The vocabulary may end inside a vector. The rest of that is the row's padding.
  if (!is_whole && end % kLength) {
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i)
      vectors[i] = vectors[i].first_or(end - first - i * kStride, from_float<T>(-kInfinity));
  }

  float maxima[2] = {-kInfinity, -kInfinity};
  PF_UNROLL
  for (int i = 0; i < kPerLane; ++i)
    maxima[i % 2] = max(vectors[i / kLength][i % kLength], maxima[i % 2]);
  const float best = min(max(maxima[0], maxima[1]), +kLargestFloat);
  uint32_t offset = 0;
  PF_UNROLL
  for (int i = kPerLane - 1; i >= 0; --i) {
    if (vectors[i / kLength][i % kLength] >= best) offset = i / kLength * kStride + i % kLength;
  }
  return make_key(best, first + offset);
}

template <class T, int kSteps, class Rows>
PF_KERNEL(kThreads, 16)
chunk_argmax_kernel(const GreedyParams params, const Rows rows) {
  const uint32_t index = blockIdx.x / params.blocks_per_row;
  const uint32_t chunk = (blockIdx.x - index * params.blocks_per_row) * num_warps() + warp_idx();
  const uint32_t first = chunk * kSteps * kWarpStep;
  await_previous_kernel();
  const int64_t row = rows[index];
  if (first >= params.vocab || row < 0 || !rows.is_needed(index, row)) return;
  const T* logits = static_cast<const T*>(params.logits) + row * params.row_stride;
  Key* to = params.bests + row * params.num_chunks + chunk;

  Key best = best_in_step(logits, first, params.vocab);
  for_each_spread(1, kSteps, 1, [&](int step) {
    best = max(best, best_in_step(logits, first + step * kWarpStep, params.vocab));
  });
  best = warp_reduce(best, Max{});
  if (lane_idx() == 0) *to = best;
}

template <class Rows>
PF_KERNEL(kThreads, 8)
row_argmax_kernel(const GreedyParams params, const Rows rows) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  await_previous_kernel();
  const int64_t row = rows[blockIdx.x];
  if (row < 0) return;
  const bool is_needed = rows.is_needed(blockIdx.x, row);
  const Key* bests = params.bests + row * params.num_chunks;
  Key best = kNoKey;
  for_each_loaded<3>(
      thread_idx(), is_needed ? params.num_chunks : 0, num_threads(),
      [&](int i) { return bests[i]; }, [&](int, Key key) { best = max(best, key); });
  best = block.reduce(best, Max{});
  if (thread_idx() != 0) return;
  const bool valid = best > first_key(-kInfinity);
  params.token_ids[row] = !is_needed ? -2 : valid ? int64_t{token_of(best)} : 0;  // no draft is -2
  params.valid[row] = valid;
}

bool is_plainly_greedy(const DrawParams& params) {
  const Scores& scores = params.scores;
  const int length = kVectorBytes / size_of(scores.dtype);
  const bool is_aligned_everywhere = is_aligned(scores.data, kVectorBytes) &&
                                     scores.row_stride % length == 0 &&
                                     round_up(scores.vocab, length) <= scores.width;
  return params.filters.are_all_greedy() && !scores.are_probs && params.only_draws() &&
         is_plain(scores) && is_aligned_everywhere;
}

template <int kSteps, class Rows>
void launch_greedy(const DrawParams& params, int64_t count, const Rows& rows, Stream stream) {
  static_assert(kWarpStep >= kTile && sizeof(Key) == sizeof(TileSummary));
  const Scores& scores = params.scores;
  const uint32_t num_chunks = ceil_div(scores.vocab, kSteps * kWarpStep);
  const GreedyParams greedy{.logits = scores.data,
                            .row_stride = scores.row_stride,
                            .vocab = static_cast<uint32_t>(scores.vocab),
                            .num_chunks = num_chunks,
                            .blocks_per_row = ceil_div(num_chunks, kThreads / kWarpSize),
                            .bests = reinterpret_cast<Key*>(scores.scratch.summaries),
                            .token_ids = params.token_ids,
                            .valid = params.valid};
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    launch(chunk_argmax_kernel<decltype(type), kSteps, Rows>,
           {count * greedy.blocks_per_row, kThreads}, stream, greedy, rows);
  });
  launch(row_argmax_kernel<Rows>,
         {count, min<int>(kThreads, round_up(ceil_div(num_chunks, 3), kWarpSize)),
          sizeof(Block::Mailbox)},
         stream, greedy, rows);
}

}  // namespace

bool draw_greedily(const DrawParams& params, Stream stream) {
  if (!is_plainly_greedy(params)) return false;

  // Longer chunks leave the second kernel less to read, which pays with many waves of blocks.
  const int64_t rows = params.scores.num_rows;
  if (rows * params.scores.vocab > int64_t{runtime::sm_count()} * 1024 * kWarpStep) {
    launch_greedy<kLongSteps>(params, rows, EveryRow{}, stream);
  } else {
    launch_greedy<1>(params, rows, EveryRow{}, stream);
  }
  return true;
}

bool draw_greedily_by_position(const VerifyParams& params, Stream stream) {
  const Scores& scores = params.draw.scores;
  const int64_t bytes_each =
      scores.num_rows / params.per_request() * scores.vocab * size_of(scores.dtype);
  if (!is_plainly_greedy(params.draw) || scores.num_rows != params.num_rows ||
      bytes_each < runtime::sm_count() * kBytesWorthALaunch)
    return false;
  for (uint32_t position = 0; position < params.per_request(); ++position)
    launch_greedy<kLongSteps>(params.draw, scores.num_requests, RowsAtPosition{params, position},
                              stream);
  return true;
}

}  // namespace pf
