// The scan of a Sampler's step. It takes each tile's edits from its request's tables, and leaves
// them in the form of edit_list.cuh, so the kernels after it are those of `sample`. A tile's
// entries start where its tokens do, which spares the prefix sum and the launch that it would need.
#include "common/launch.cuh"
#include "sampling/core/request_step.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/scan_tile.cuh"

namespace pf {
namespace {

// The codes of this lane's packs.
struct TileCodes {
  uint16_t packs[kPacksPerLane] = {};

  PF_DEVICE void load(const uint32_t* codes, int tile) {
    const auto* from =
        reinterpret_cast<const uint16_t*>(codes) + tile * (kTile / kPackSize) + tile_lane();
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack) packs[pack] = from[pack * kTileLanes];
  }

  PF_DEVICE uint32_t operator[](int i) const {
    return packs[i / kPackSize] >> i % kPackSize * TokenCode::kBits & TokenCode::kLookUp;
  }

  PF_DEVICE bool looks_up(int pack) const {
    const uint32_t pairs = packs[pack] & packs[pack] >> 2;
    return pairs & pairs >> 1 & 0x1111;
  }
};

// The tokens of a block that would complete a bad word, as a bitmask in shared memory.
class BlockBans {
 public:
  PF_HD static size_t bytes(int num_tiles) { return num_tiles * sizeof(TileMarks); }

  PF_DEVICE BlockBans(const RequestBatch& batch, const RequestAt& own, int first_tile,
                      int num_tiles)
      : first_token_(first_tile * kTile) {
    if (!own.header.num_bad_words) return;
    for_each_spread(thread_idx(), bytes(num_tiles) / 4, kScanThreads,
                    [&](int word) { words()[word] = 0; });
    __syncthreads();
    for_each_spread(thread_idx(), own.header.num_bad_words, kScanThreads, [&](int word) {
      const uint32_t token = own.completion_of(word, batch.drafts) - first_token_;
      if (token < static_cast<uint32_t>(num_tiles * kTile))
        atomicOr(words() + token / 32, 1u << token % 32);
    });
    __syncthreads();
  }

  PF_DEVICE bool holds(uint32_t token) const {
    return words()[(token - first_token_) / 32] >> token % 32 & 1;
  }

 private:
  PF_DEVICE static uint32_t* words() { return reinterpret_cast<uint32_t*>(shared_memory()); }

  const uint32_t first_token_;
};

// The edits of this lane's tokens.
struct TileEdits {
  Edit edits[kPerLane];

  // The loads of all packs are in flight at once.
  PF_DEVICE TileEdits(const Tile& tile, const TileCodes& codes, const Edit* table) {
    PF_UNROLL
    for (int first = 0; first < kPerLane; first += kPackSize) {
      Pack<float, kPackSize> stored{};
      if (codes.looks_up(first / kPackSize))
        stored = stored.load(reinterpret_cast<const float*>(table + tile.token(first)));
      PF_UNROLL
      for (int i = first; i < first + kPackSize; ++i) {
        edits[i] =
            codes[i] == TokenCode::kLookUp ? stored.words[i - first] : TokenCode::edit_of(codes[i]);
      }
    }
  }

  PF_DEVICE void add_drafts(const Tile& tile, const IdLists& drafts, const RequestAt& own) {
    for_each_spread(0, own.position, 1, [&](int position) {
      const uint64_t draft = drafts.at(own.request, position);
      if (draft / kTile != static_cast<uint32_t>(tile.index)) return;
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) edits[i] += tile.token(i) == static_cast<uint32_t>(draft);
    });
  }

  PF_DEVICE void add_bans(const Tile& tile, const BlockBans& bans) {
    PF_UNROLL
    for (int i = 0; i < kPerLane; ++i) edits[i] |= bans.holds(tile.token(i)) ? kBanned : 0;
  }

  // Edits the scores, and lists the new ones from `listed` on. Returns the marks of the pack whose
  // number is this lane's. The whole warp calls this.
  PF_DEVICE uint32_t apply(Tile& tile, const RequestAt& own, const float* biases,
                           float* listed) const {
    uint32_t own_marks = 0;
    PF_UNROLL
    for (int first = 0; first < kPerLane; first += kPackSize) {
      uint32_t marks = 0;
      Edit any = 0;
      PF_UNROLL
      for (int i = 0; i < kPackSize; ++i) {
        marks |= (edits[first + i] != 0) << i;
        any |= edits[first + i];
      }
      if (!ballot(any)) continue;

      if (any & kHasBias) {
        PF_UNROLL
        for (int i = first; i < first + kPackSize; ++i) {
          if (edits[i] & kHasBias) tile.scores[i] += biases[tile.token(i)];
        }
      }
      const uint32_t shift = tile_lane() * kPackSize;
      marks = group_reduce(marks << shift, kTileLanes, Sum{});
      float* next = listed + __popc(marks & ((1u << shift) - 1));
      PF_UNROLL
      for (int i = first; i < first + kPackSize; ++i) {
        if (edits[i]) *next++ = tile.scores[i] = own.apply(tile.scores[i], edits[i]);
      }
      listed += __popc(marks);
      if (tile_lane() == first / kPackSize) own_marks = marks;
    }
    return own_marks;
  }
};

// Each lane group takes kTiles tiles.
template <class T, int kTiles, Moments kMoments>
PF_KERNEL(kScanThreads, 4)
request_scan_kernel(const Scores scores, const RequestBatch batch, const uint32_t blocks_per_row) {
  constexpr int kBlockTiles = kTiles * kScanLaneGroups;
  const SamplingScratch& scratch = scores.scratch;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const int num_tiles = scores.num_tiles();
  const int block_first = (blockIdx.x - row * blocks_per_row) * kBlockTiles;
  const int first = block_first + lane_group_idx();
  await_previous_kernel();

  // Lane groups past the end repeat the last tile, because their warp needs them for shuffles.
  const auto loaded = [&](int i) { return min(first + i * kScanLaneGroups, num_tiles - 1); };
  StoredTile<T> stored[kTiles];
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) stored[i].template load_for_scan<true>(scores, row, loaded(i));
  const Slot slot = scores.slots[row];
  if (!slot) return;
  const RequestAt own = batch.at(slot.request, slot.position);
  const bool edited = own.has_edits();
  if (first == 0 && thread_idx() == 0) {
    batch.copy_options(own);
    scratch.is_edited[row] = edited;
  }

  TileCodes codes[kTiles];
  TileChanges masks[kTiles];
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    if (edited) codes[i].load(batch.table.codes(own.state), loaded(i));
    masks[i].load(scores, row, false, loaded(i));
  }
  const BlockBans bans(batch, own, block_first, kBlockTiles);

  const Scale scale = Filters::scale_at(false, own.header.runs() ? own.header.temperature : 0);
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const int64_t at = int64_t{row} * num_tiles + loaded(i);
    const auto edit = [&](Tile& tile) {
      if (edited) {
        TileEdits edits(tile, codes[i], batch.table.edits(own.state));
        if (own.header.penalizes) edits.add_drafts(tile, batch.drafts, own);
        if (own.header.num_bad_words) edits.add_bans(tile, bans);
        const uint32_t marks = edits.apply(tile, own, batch.table.biases(own.state),
                                           scratch.edited_scores + at * kTile);
        if (tile_lane() < kPacksPerLane) scratch.marks[at].words[tile_lane()] = marks;
        if (tile_lane() == 0) scratch.edit_starts[at] = tile.index * kTile;
      }
      tile.apply_bitmask(scores, masks[i]);
    };
    scan_tile<false, kMoments>(
        scratch, Tile::widen(stored[i], loaded(i)), scale, at, tile_lane() == 0,
        [&] { return !edited && !scores.bitmask; }, edit);
  }
}

template <class T, int kTiles, Moments kMoments>
void launch_scan(const Scores& scores, Stream stream) {
  const uint32_t blocks_per_row = ceil_div(scores.num_tiles(), kTiles * kScanLaneGroups);
  launch(
      request_scan_kernel<T, kTiles, kMoments>,
      {scores.num_rows * blocks_per_row, kScanThreads, BlockBans::bytes(kTiles * kScanLaneGroups)},
      stream, scores, *scores.requests, blocks_per_row);
}

}  // namespace

void scan_requests(const Scores& scores, Stream stream) {
  dispatch_float_on_host(scores.dtype, [&](auto type) {
    using T = decltype(type);
    if (scores.scratch.are_moments_raw) return launch_scan<T, 1, Moments::kRaw>(scores, stream);
    if (scores.scratch.moments) return launch_scan<T, 1, Moments::kProcessed>(scores, stream);
    if (fills_card_with_tiles(scores, 2 * kScanLaneGroups))
      return launch_scan<T, 4 / sizeof(T), Moments::kNone>(scores, stream);
    launch_scan<T, 1, Moments::kNone>(scores, stream);
  });
}

}  // namespace pf
