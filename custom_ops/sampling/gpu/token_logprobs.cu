// Reads the logits once. A first small kernel fetches the given tokens' scores. The scan then
// summarises each tile as the sampler's does, and counts its tokens that score at least as high as
// each given one. A last kernel sums each row's tiles.
#include "sampling/core/token_logprobs.h"

#include "common/write_each.cuh"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/row_sums.cuh"
#include "sampling/gpu/tile.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256, kLaneGroups = kThreads / kTileLanes;
constexpr int kWindowWords = 8192;

// A bitmap drops repeated ids, and gives the others back in order. It covers a window of the
// vocabulary at a time.
PF_KERNEL(kThreads, 4)
list_kept_kernel(const GivenTokens given, const KeptTable table) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  uint32_t* words = reinterpret_cast<uint32_t*>(shared_memory() + sizeof(Block::Mailbox));
  const int64_t row = blockIdx.x;
  await_previous_kernel();

  int count = 0;
  for_each_spread(0, given.logits.vocab, 32 * kWindowWords, [&](uint32_t start) {
    const uint32_t size = min<uint32_t>(given.logits.vocab - start, 32 * kWindowWords);
    const int num_words = ceil_div(size, 32);
    for_each_spread(thread_idx(), num_words, kThreads, [&](int i) { words[i] = 0; });
    __syncthreads();
    given.kept.for_each(row, thread_idx(), given.kept.width, kThreads, [&](uint32_t id, int) {
      if (id - start < size) atomicOr(&words[(id - start) / 32], 1u << id % 32);
    });
    __syncthreads();

    // An odd number of words each keeps the threads on different banks.
    const int each = ceil_div(num_words, kThreads) | 1, first = thread_idx() * each;
    const int last = min(first + each, num_words);
    uint32_t own = 0;
    for_each_spread(first, last, 1, [&](int i) { own += __popc(words[i]); });
    const Prefix<uint32_t> prefix = block.scan(own);
    int32_t* next = table.ids + row * table.width + count + prefix.before;
    for_each_spread(first, own ? last : 0, 1, [&](int i) {
      for (uint32_t bits = words[i]; bits; bits &= bits - 1)
        *next++ = start + 32 * i + __ffs(bits) - 1;
    });
    count += prefix.total;
    __syncthreads();
  });

  for_each_spread(thread_idx(), table.width, kThreads, [&](int column) {
    const int32_t id = column < count ? table.ids[row * table.width + column] : KeptTable::kNoToken;
    table.set(row, column, id, column < count ? given.logits.input(row, id) : -kInfinity);
  });
}

// The arithmetic of a 16-bit row takes nearly as long as its loads. So each lane group takes kTiles
// tiles, which share the work of finding their row and of adding to its ranks.
template <class T, int kTiles>
PF_KERNEL(kThreads, 3)
count_scan_kernel(const TokenLogprobsParams params, const uint32_t blocks_per_row) {
  const Scores& scores = params.summed;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles(), per_row = params.given.per_row;
  const int first = (blockIdx.x - row * blocks_per_row) * kTiles * kLaneGroups + lane_group_idx();
  const T* data = static_cast<const T*>(scores.data) + row * scores.row_stride;

  // The kernel that fetches scores has itself waited for the inputs, so they load while it runs.
  // Lane groups past the end repeat the last tile, because their warp needs them for shuffles.
  if (!per_row) await_previous_kernel();
  StoredTile<T> stored[kTiles];
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i)
    stored[i].template load<true>(data, scores.vocab, min(first + i * kLaneGroups, num_tiles - 1));
  const Scale scale = params.given.scale_of(row);
  await_previous_kernel();

  const float* given = params.logprobs + int64_t{row} * per_row;
  const auto add_to_rank = [&](int column, float own) {
    const uint32_t count = warp_reduce(static_cast<uint32_t>(own), Sum{});
    auto* ranks = reinterpret_cast<unsigned long long*>(params.ranks) + int64_t{row} * per_row;
    if (lane_idx() == 0 && count) atomicAdd(ranks + column, count);
  };
  TileSummary* summaries = scores.scratch.summaries + int64_t{row} * num_tiles + first;
  float* moments = scores.scratch.moments + int64_t{row} * num_tiles + first;
  const float first_given = per_row ? given[0] : -kInfinity;
  float first_count = 0;

  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const int index = first + i * kLaneGroups;
    if (index - lane_group_in_warp() >= num_tiles) break;
    Tile tile = Tile::widen(stored[i], index);
    float moment;
    const TileSummary summary = tile.summarize(scale, &moment);
    if (tile_lane() == 0 && index < num_tiles) {
      summaries[i * kLaneGroups] = summary;
      moments[i * kLaneGroups] = moment;
    }

    // A likely token is behind the best of few tiles.
    const auto count_from = [&](float score) {
      float own = 0;
      if (score > -kInfinity && summary.best >= score && index < num_tiles) {
        PF_UNROLL
        for (const float other : tile.scores) own += other >= score ? 1.0f : 0.0f;
      }
      return own;
    };
    first_count += count_from(first_given);
    for_each_spread(1, per_row, 1,
                    [&](int column) { add_to_rank(column, count_from(given[column])); });
  }
  add_to_rank(0, first_count);
}

PF_KERNEL(kMaxSumThreads, 1)
finish_kernel(const TokenLogprobsParams params) {
  await_previous_kernel();
  const RowSums sums = sum_row(params.summed, blockIdx.x, params.given.scale_of(blockIdx.x));
  params.finish(blockIdx.x, sums, thread_idx(), num_threads());
}

}  // namespace

void run_gpu(const TokenLogprobsParams& params, Stream stream) {
  const Scores& scores = params.summed;
  if (params.table.width) {
    const size_t words = min(ceil_div(params.given.logits.vocab, 32), +kWindowWords);
    launch(list_kept_kernel, {scores.num_rows, kThreads, sizeof(Block::Mailbox) + 4 * words},
           stream, params.given, params.table);
  }
  write_each(params, params.given.count(), stream);
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kMostTiles = 8 / sizeof(T);
    const bool is_large = fills_card_with_tiles(scores, kMostTiles * kLaneGroups);
    const uint32_t blocks_per_row =
        ceil_div(scores.num_tiles(), (is_large ? kMostTiles : 1) * kLaneGroups);
    launch(is_large ? count_scan_kernel<T, kMostTiles> : count_scan_kernel<T, 1>,
           {scores.num_rows * blocks_per_row, kThreads}, stream, params, blocks_per_row);
  });
  launch(finish_kernel, row_sums_shape(scores), stream, params);
}

void run_gpu(const NameColumnsParams& params, Stream stream) {
  write_each(params, params.num_rows * params.per_row, stream);
}

}  // namespace pf
