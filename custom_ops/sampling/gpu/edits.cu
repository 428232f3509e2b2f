// Turns each row's id lists into edited scores, in token order, with the start of each tile's
// share. A bitmap of the tokens named gives each its place; integer atomics then merge repeats.
#include "common/launch.cuh"
#include "sampling/gpu/tile.cuh"

namespace pf {
namespace {

constexpr int kThreads = 512;
constexpr int kWindowTiles = 2048;  // larger vocabularies take several windows

struct TileBits {
  uint32_t words[kTile / 32];
  uint32_t start;

  PF_DEVICE uint32_t count_before(int position) const {
    uint32_t count = 0;
    PF_UNROLL
    for (int word = 0; word < kTile / 32; ++word) {
      const int bits = clamp(position - 32 * word, 0, 32);
      count += __popc(words[word] & static_cast<uint32_t>((uint64_t{1} << bits) - 1));
    }
    return count;
  }
};

PF_KERNEL(kThreads, 3)
index_edits_kernel(const Scores scores) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  auto* tiles = reinterpret_cast<TileBits*>(shared_memory() + sizeof(Block::Mailbox));
  const SamplingScratch& scratch = scores.scratch;
  const int64_t row = blockIdx.x;
  uint32_t* starts = scratch.edit_starts + row * (scores.num_tiles() + 1);
  Edit* edits = scratch.edits + row * scratch.edit_capacity;
  float* edited = scratch.edited_scores + row * scratch.edit_capacity;
  uint32_t* bias_slots =
      scratch.bias_slots ? scratch.bias_slots + row * scratch.edit_capacity : nullptr;
  await_previous_kernel();

  const Edits::Penalties penalties = scores.edits.penalties(row);
  uint32_t num_edits = 0;
  for (int first_tile = 0; first_tile < scores.num_tiles(); first_tile += kWindowTiles) {
    const int num_tiles = min(+kWindowTiles, scores.num_tiles() - first_tile);
    const auto in_window = [&](int token) {
      return static_cast<uint32_t>(token / kTile - first_tile) < static_cast<uint32_t>(num_tiles);
    };
    if (first_tile) __syncthreads();
    for (int tile = thread_idx(); tile < num_tiles; tile += num_threads()) tiles[tile] = {};
    __syncthreads();

    // Mark the tokens.
    uint32_t num_generated = 0;
    scores.edits.for_each_mention(
        row, scores.vocab, thread_idx(), num_threads(), [&](int token, Edit kind, int) {
          num_generated += kind == kGeneratedOnce;
          if (in_window(token))
            atomicOr(&tiles[token / kTile - first_tile].words[token % kTile / 32],
                     1u << token % 32);
        });
    const bool holds_eos = scores.edits.holds_eos(row, block.reduce(num_generated, Sum{}));

    // Give each tile its range, and clear it.
    const int per_thread = ceil_div(num_tiles, num_threads());
    const int begin = thread_idx() * per_thread, end = min(begin + per_thread, num_tiles);
    uint32_t marked = 0;
    for (int tile = begin; tile < end; ++tile) marked += tiles[tile].count_before(kTile);
    const Prefix<uint32_t> prefix = block.scan(marked);
    uint32_t start = num_edits + prefix.before;
    for (int tile = begin; tile < end; ++tile) {
      starts[first_tile + tile] = tiles[tile].start = start;
      start += tiles[tile].count_before(kTile);
    }
    for (uint32_t entry = thread_idx(); entry < prefix.total; entry += num_threads()) {
      edits[num_edits + entry] = 0;
      if (bias_slots) bias_slots[num_edits + entry] = 0;
    }
    num_edits += prefix.total;
    __syncthreads();

    // Merge each mention into its token's word.
    scores.edits.for_each_mention(
        row, scores.vocab, thread_idx(), num_threads(), [&](int token, Edit kind, int slot) {
          if (!in_window(token)) return;
          const TileBits& tile = tiles[token / kTile - first_tile];
          const uint32_t entry = tile.start + tile.count_before(token % kTile);
          const bool is_flag = kind != kGeneratedOnce && (kind != kHeldEos || holds_eos);
          atomicOr(&edits[entry], token % kTile | (is_flag ? kind : 0));
          if (kind == kGeneratedOnce) atomicAdd(&edits[entry], kind);
          if (kind == 0) atomicMax(&bias_slots[entry], static_cast<uint32_t>(slot + 1));
          edited[entry] = scores.input(row, token);
        });
  }
  if (thread_idx() == 0) starts[scores.num_tiles()] = num_edits;
  __syncthreads();

  for_each_loaded<4>(
      thread_idx(), num_edits, num_threads(),
      [&](int entry) { return Pair<Edit, float>{edits[entry], edited[entry]}; },
      [&](int entry, Pair<Edit, float> loaded) {
        edited[entry] = scores.edits.apply(row, penalties, loaded.second, loaded.first,
                                           bias_slots ? bias_slots[entry] : 0);
      });
}

}  // namespace

void index_edits(const Scores& scores, Stream stream) {
  if (!scores.edits.any()) return;
  const int work = max(scores.edits.num_slots(), scores.num_tiles());
  const size_t bytes =
      sizeof(Block::Mailbox) + min(scores.num_tiles(), kWindowTiles) * sizeof(TileBits);
  launch(index_edits_kernel, {scores.num_rows, min(round_up(work, kWarpSize), kThreads), bytes},
         stream, scores);
}

}  // namespace pf
