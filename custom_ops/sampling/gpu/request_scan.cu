// The scan of a Sampler's step. It takes each tile's edits from its request's tables, and leaves
// them in the form of edit_list.cuh, so the kernels after it are those of `sample`. A tile's
// entries start where its tokens do, which spares the prefix sum and the launch that it would need.
#include "common/launch.cuh"
#include "sampling/core/request_step.h"
#include "sampling/gpu/launchers.h"
#include "sampling/gpu/scan_tile.cuh"

namespace pf {
namespace {

// A lane group's shared memory.
struct alignas(16) StagedTile {
  float scores[kTile];
  float listed[kTile];  // the edited ones
};

PF_DEVICE StagedTile* staged_tiles() { return reinterpret_cast<StagedTile*>(shared_memory()); }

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

  // Of the kPerLane tokens from `token` on.
  PF_DEVICE uint32_t bits_from(uint32_t token) const {
    return words()[(token - first_token_) / 32] >> token % 32 & ((1 << kPerLane) - 1);
  }

 private:
  PF_DEVICE static uint32_t* words() {
    return reinterpret_cast<uint32_t*>(staged_tiles() + kScanLaneGroups);
  }

  const uint32_t first_token_;
};

// Most tokens have no edit, so a lane visits only those that do. It takes kPerLane consecutive
// tokens, whose codes are one word, and finds their scores in shared memory. To share the edits out
// evenly among the lanes is no faster on an H200, and slower at small batches.
class TileEditor {
 public:
  using Codes = uint64_t;
  static_assert(kPerLane * TokenCode::kBits == 8 * sizeof(Codes));

  PF_DEVICE static Codes load_codes(const RequestBatch& batch, const RequestAt& own, int tile) {
    return reinterpret_cast<const Codes*>(
        batch.table.codes(own.state))[tile * kTileLanes + tile_lane()];
  }

  PF_DEVICE TileEditor(const RequestBatch& batch, const RequestAt& own, const BlockBans& bans,
                       int tile, Codes codes)
      : batch_(batch), own_(own), first_(tile * kTile + tile_lane() * kPerLane), codes_(codes) {
    if (own.header.num_bad_words) banned_ = bans.bits_from(first_);
    for_each_draft([&](int i) { drafted_ |= 1 << i; });
    marks_ = nonzero(codes) | nonzero(codes >> 32) << 8 | banned_ | drafted_;
  }

  PF_DEVICE uint16_t marks() const { return marks_; }

  // Edits the scores, and lists the new ones. The whole warp calls this.
  PF_DEVICE void apply(Tile& tile, float* listed) const {
    using Scores4 = Pack<float, kPackSize>;
    if (!ballot(marks_)) return;
    StagedTile& staged = staged_tiles()[lane_group_idx()];
    Scores4* packs = reinterpret_cast<Scores4*>(staged.scores) + tile_lane();
    sync_warp();  // after the last tile's reads
    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack)
      packs[pack * kTileLanes] = Scores4::round(tile.scores + pack * kPackSize);
    const Prefix<uint32_t> entries = warp_scan<kTileLanes, uint32_t>(__popc(marks_));
    sync_warp();

    float *scores = staged.scores + tile_lane() * kPerLane, *next = staged.listed + entries.before;
    PF_UNROLL_BY(1)
    for (uint32_t left = marks_; left; left &= left - 1) {
      const int i = __ffs(left) - 1;
      *next++ = scores[i] = edited(i, scores[i]);
    }
    sync_warp();

    PF_UNROLL
    for (int pack = 0; pack < kPacksPerLane; ++pack)
      packs[pack * kTileLanes].widen(tile.scores + pack * kPackSize);

    // Whole sectors, since memory must read one to write a part of it.
    for_each_spread(tile_lane() * kPackSize, round_up(entries.total, 8), kPackStride,
                    [&](int at) { Scores4::load(staged.listed + at).store(listed + at); });
  }

 private:
  // A bit for each of eight codes.
  PF_DEVICE static uint32_t nonzero(uint32_t codes) {
    codes |= codes >> 2;
    codes = (codes | codes >> 1) & 0x11111111;
    return ((codes | codes >> 3) & 0x03030303) * 0x01041040 >> 24;
  }

  // Visits this lane's tokens among the drafts that count as generated.
  template <class Visit>
  PF_DEVICE void for_each_draft(Visit visit) const {
    for_each_spread(0, own_.header.penalizes ? own_.position : 0, 1, [&](int position) {
      const uint64_t i = static_cast<uint64_t>(batch_.drafts.at(own_.request, position)) - first_;
      if (i < kPerLane) visit(i);
    });
  }

  PF_DEVICE float edited(int i, float score) const {
    const uint32_t code = codes_ >> i * TokenCode::kBits & TokenCode::kLookUp;
    Edit edit = batch_.table.decode(own_.state, first_ + i, code, score);
    if ((banned_ | drafted_) >> i & 1) {
      if (banned_ >> i & 1) return -kInfinity;
      for_each_draft([&](int drafted) { edit += drafted == i; });
    }
    return own_.apply(score, edit);
  }

  const RequestBatch& batch_;
  const RequestAt& own_;
  const uint32_t first_;
  const Codes codes_;
  uint32_t marks_, banned_ = 0, drafted_ = 0;
};

// Each lane group takes kTiles tiles.
template <class T, int kTiles, Moments kMoments>
PF_KERNEL(kScanThreads, 6 - kTiles)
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
  const bool speaks_for_row = first == 0 && thread_idx() == 0;
  if (!slot) {
    if (speaks_for_row) scratch.is_edited[row] = false;
    return;
  }
  const RequestAt own = batch.at(slot.request, slot.position);
  const bool edited = own.has_edits();
  if (speaks_for_row) {
    batch.copy_options(own);
    scratch.is_edited[row] = edited;
  }

  TileEditor::Codes codes[kTiles];
  TileChanges masks[kTiles];
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    codes[i] = edited ? TileEditor::load_codes(batch, own, loaded(i)) : 0;
    masks[i].load(scores, row, false, loaded(i));
  }
  const BlockBans bans(batch, own, block_first, kBlockTiles);

  const Scale scale = Filters::scale_at(false, own.header.runs() ? own.header.temperature : 0);
  PF_UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const int64_t at = int64_t{row} * num_tiles + loaded(i);
    const auto edit = [&](Tile& tile) {
      if (edited) {
        const TileEditor editor(batch, own, bans, tile.index, codes[i]);
        editor.apply(tile, scratch.edited_scores + at * kTile);
        reinterpret_cast<uint16_t*>(scratch.marks + at)[tile_lane()] = editor.marks();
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
  launch(request_scan_kernel<T, kTiles, kMoments>,
         {scores.num_rows * blocks_per_row, kScanThreads,
          kScanLaneGroups * sizeof(StagedTile) + BlockBans::bytes(kTiles * kScanLaneGroups)},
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
