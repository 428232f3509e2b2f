// The best token of each row, for a call that wants nothing else. It needs no weights, and so no
// tiles: each warp finds the best of a stretch, and a second kernel the best of those. One cluster
// for both took longer than the two launches.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "sampling/gpu/launchers.h"

namespace pf {
namespace {

constexpr int kThreads = 128, kPerLane = 16, kTurn = kPerLane * kWarpSize, kLongTurns = 4;

struct GreedyParams {
  const void* logits;
  int64_t row_stride;
  uint32_t vocab, num_stretches, blocks_per_row;
  Key* bests;  // [B, num_stretches]
  int64_t* token_ids;
  bool* valid;
};

// Of this lane's part of the turn from `first` on. NaN is never the best, and infinity ties with
// the largest float.
template <class T>
PF_DEVICE Key best_in_turn(const T* row, uint32_t first, uint32_t end) {
  constexpr int kLength = kVectorLength<T>, kLoads = kPerLane / kLength,
                kStep = kLength * kWarpSize;
  first += lane_idx() * kLength;
  Vector<T> vectors[kLoads];
  PF_UNROLL
  for (int i = 0; i < kLoads; ++i)
    vectors[i] = first + i * kStep < end ? Vector<T>::load_once(row + first + i * kStep)
                                         : Vector<T>::all(-kInfinity);

  float tops[2] = {-kInfinity, -kInfinity};
  PF_UNROLL
  for (int i = 0; i < kPerLane; ++i)
    tops[i % 2] = max(vectors[i / kLength][i % kLength], tops[i % 2]);
  const float top = min(max(tops[0], tops[1]), +kLargestFloat);
  uint32_t place = 0;
  PF_UNROLL
  for (int i = kPerLane - 1; i >= 0; --i) {
    if (vectors[i / kLength][i % kLength] >= top) place = i / kLength * kStep + i % kLength;
  }
  return make_key(top, first + place);
}

template <class T, int kTurns>
PF_KERNEL(kThreads, 16)
stretch_kernel(const GreedyParams params) {
  const uint32_t row = blockIdx.x / params.blocks_per_row;
  const uint32_t stretch = (blockIdx.x - row * params.blocks_per_row) * num_warps() + warp_idx();
  const uint32_t first = stretch * kTurns * kTurn;
  const T* logits = static_cast<const T*>(params.logits) + row * params.row_stride;
  Key* to = params.bests + int64_t{row} * params.num_stretches + stretch;
  await_previous_kernel();
  if (first >= params.vocab) return;

  Key best = best_in_turn(logits, first, params.vocab);
  for_each_spread(1, kTurns, 1, [&](int turn) {
    best = max(best, best_in_turn(logits, first + turn * kTurn, params.vocab));
  });
  best = warp_reduce(best, Max{});
  if (lane_idx() == 0) *to = best;
}

PF_KERNEL(kThreads, 8)
pick_kernel(const GreedyParams params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  const Key* bests = params.bests + int64_t{blockIdx.x} * params.num_stretches;
  await_previous_kernel();
  Key best = kNoKey;
  for_each_loaded<3>(
      thread_idx(), params.num_stretches, num_threads(), [&](int i) { return bests[i]; },
      [&](int, Key key) { best = max(best, key); });
  best = block.reduce(best, Max{});
  if (thread_idx() != 0) return;
  const bool valid = best > first_key(-kInfinity);
  params.token_ids[blockIdx.x] = valid ? token_of(best) : 0;
  params.valid[blockIdx.x] = valid;
}

}  // namespace

bool draw_greedily(const DrawParams& params, Stream stream) {
  const Scores& scores = params.scores;
  const int length = kVectorBytes / size_of(scores.dtype);
  const bool is_whole_vectors = is_aligned(scores.data, kVectorBytes) &&
                                scores.vocab % length == 0 && scores.row_stride % length == 0;
  if (!params.filters.are_all_greedy() || scores.are_probs || params.report != Report::kNothing ||
      !is_plain(scores) || !is_whole_vectors)
    return false;

  static_assert(kTurn >= kTile && sizeof(Key) == sizeof(TileSummary));

  // Longer stretches leave less to pick from, which pays once there are many waves of blocks.
  const bool is_large =
      scores.num_rows * scores.vocab > int64_t{runtime::sm_count()} * 1024 * kTurn;
  const uint32_t num_stretches = ceil_div(scores.vocab, (is_large ? kLongTurns : 1) * kTurn);
  const GreedyParams greedy{.logits = scores.data,
                            .row_stride = scores.row_stride,
                            .vocab = static_cast<uint32_t>(scores.vocab),
                            .num_stretches = num_stretches,
                            .blocks_per_row = ceil_div(num_stretches, kThreads / kWarpSize),
                            .bests = reinterpret_cast<Key*>(scores.scratch.summaries),
                            .token_ids = params.token_ids,
                            .valid = params.valid};
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    launch(is_large ? stretch_kernel<T, kLongTurns> : stretch_kernel<T, 1>,
           {scores.num_rows * greedy.blocks_per_row, kThreads}, stream, greedy);
  });
  launch(pick_kernel,
         {scores.num_rows, min<int>(kThreads, round_up(ceil_div(num_stretches, 3), kWarpSize)),
          sizeof(Block::Mailbox)},
         stream, greedy);
  return true;
}

}  // namespace pf
