// No token of a tile has a higher key than the tile's `upper_key`, which its summary gives. So a
// block can hold a row as one summary a tile, and need never load a tile that is behind a cut.
//
// The row has the interface of rules.h. A chain of classes builds it, each on the one before:
//
//   TileRow        tile_row.cuh       holds the summaries, and looks up single tokens
//   RowPasses      row_passes.cuh     visits the tiles that a cut reaches
//   RowDraws       row_draws.cuh      draws a token by its weight
//   MassBounds     mass_bounds.cuh    tests a drawn token against top-p
//   LowerBounds    lower_bounds.cuh   guesses how far down a selection must look
//   SelectingRow   select.cuh         finds the k-th token, or the end of the nucleus
//
// Every thread of the block makes each call, unless its comment says otherwise. The blocks of a
// cluster each hold all the summaries and take the same steps. They exchange results only after a
// pass over many tiles, which they split.
#pragma once

#include "sampling/core/rules.h"
#include "sampling/gpu/histogram.cuh"
#include "sampling/gpu/prefix_sum.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

// The start of a block's shared memory. An edit list may borrow the rest until the row is opened.
struct alignas(16) RowHeader {
  Block::Mailbox block;
  Cluster::Mailbox cluster;
  Bits128 bits[kNumRandoms];
};

// The row that a block works on, and the block's rank in that row's cluster.
struct BlockCoord {
  uint32_t row;
  uint32_t state_row;  // its row of the scratch's tile states
  int rank, cluster_size;

  // For a launch that gives each row one cluster.
  PF_DEVICE static BlockCoord in_clusters(uint32_t log2_size) {
    const uint32_t row = blockIdx.x >> log2_size;
    return {row, row, static_cast<int>(blockIdx.x - (row << log2_size)), 1 << log2_size};
  }
};

// All but the summaries is ready before a scan kernel lets the next one start. Only that of a
// Sampler writes the options too.
PF_DEVICE void await_options(const Scores& scores) {
  if (scores.requests) await_previous_kernel();
}

// No member of a row may point at another. nvcc would move the row to local memory, and with it the
// params that it refers to.
template <RowKind kKind>
class TileRow {
 public:
  static constexpr bool kSorted = false;

  // In shared memory. The summaries and then the list of tiles follow it, if they fit.
  struct alignas(16) Storage {
    union {
      PrefixSum::Storage sums;
      Histogram histogram;
    };
    Key drawn[kMaxCandidates + 1];
    uint32_t num_listed;
    struct {
      Key token;    // a later candidate
      float ahead;  // an upper bound on the weight ahead of it
    } lookahead;
  };

  PF_HD static size_t shared_bytes(const Scores& scores) {
    const size_t tile_bytes =
        scores.scratch.tile_states ? 0 : sizeof(TileSummary) + sizeof(uint16_t);
    return sizeof(Storage) + scores.num_tiles() * tile_bytes;
  }

  PF_DEVICE TileRow(const Scores& scores, BlockCoord coord, char* shared)
      : scores_(scores),
        storage_(reinterpret_cast<Storage*>(shared)),
        block_(&header().block),
        cluster_(&header().cluster, coord.rank, coord.cluster_size),
        row_(coord.row),
        loader_(scores, coord.row),
        tiles_(kKind == RowKind::kGeneral && scores.scratch.tile_states
                   ? reinterpret_cast<TileSummary*>(scores.scratch.tile_states +
                                                    int64_t{coord.state_row} * num_tiles())
                   : reinterpret_cast<TileSummary*>(storage_ + 1)) {}

  PF_DEVICE bool is_leader() const { return thread_idx() == 0 && cluster_.rank() == 0; }
  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE float best_score() const { return score_of(top_key_); }
  PF_DEVICE int vocab() const { return scores_.vocab; }
  PF_DEVICE int num_tiles() const { return scores_.num_tiles(); }
  PF_DEVICE Key upper_key(int tile) const { return tiles_[tile].upper_key(tile); }
  PF_DEVICE static RowHeader& header() { return *reinterpret_cast<RowHeader*>(shared_memory()); }
  PF_DEVICE Block& block() { return block_; }
  PF_DEVICE const Cluster& cluster() const { return cluster_; }
  PF_DEVICE TileLoader<kKind>& loader() { return loader_; }

  template <class T>
  PF_DEVICE T broadcast(const T& value) {
    return block_.broadcast(value, thread_idx() == 0);
  }

  template <class Visit>
  PF_DEVICE void for_range(int first, int last, Visit visit) const {
    for_each_spread(first + thread_idx(), cluster_.rank() ? 0 : last, num_threads(), visit);
  }

  // A block that scans the whole row itself can write the summaries straight here.
  PF_DEVICE TileSummary* fill_in_place() {
    is_filled_ = true;
    return tiles_;
  }

  // The last warp has the least to do next. A barrier must pass before anyone reads the bits.
  PF_DEVICE void seed(const Random& random) {
    static_assert(kNumRandoms <= kWarpSize);
    if (warp_idx() == num_warps() - 1 && lane_idx() < kNumRandoms)
      header().bits[lane_idx()] = random(lane_idx());
  }

  PF_DEVICE Bits128 bits(int index) const { return header().bits[index]; }

  // A row can be opened only once.
  PF_DEVICE void open(Scale scale, bool raw) {
    const SamplingScratch& scratch = scores_.scratch;
    const TileSummary* summaries = is_filled_ ? tiles_
                                              : (raw ? scratch.raw_summaries : scratch.summaries) +
                                                    int64_t{row_} * num_tiles();
    scale_ = scale;
    loader_.set_raw(raw);

    Key best = kNoKey;
    for_each_loaded<3>(
        thread_idx(), num_tiles(), num_threads(), [&](int tile) { return summaries[tile]; },
        [&](int tile, TileSummary summary) {
          tiles_[tile] = summary;
          best = max(best, summary.upper_key(tile));
        });
    top_key_ = block_.reduce(best, Max{});
    weights_ = Weights(scale, best_score());
  }

  PF_DEVICE Key best() {
    uint32_t token = ~0u;
    if (warp_idx() == 0) {
      const auto tile = loader_.load_by_warp(token_of(top_key_) / kTile);
      PF_UNROLL
      for (int i = kPackSize - 1; i >= 0; --i) {
        if (scale_.sanitize(tile.scores[i]) == best_score()) token = tile.first_token + i;
      }
      token = warp_reduce(token, Min{});
    }
    // The id stays in range even if another stream overwrites the input meanwhile.
    return make_key(best_score(),
                    min<uint32_t>(block_.broadcast(token, thread_idx() == 0), scores_.vocab - 1));
  }

  PF_DEVICE Key key_of(uint32_t token) const {
    const auto tile = loader_.load_by_warp(token / kTile);
    const float score =
        choose(token % kPackSize, tile.scores[0], tile.scores[1], tile.scores[2], tile.scores[3]);
    return make_key(scale_.sanitize(shuffle(score, token % kTile / kPackSize)), token);
  }

 protected:
  PF_DEVICE float best_of(int tile) const { return tiles_[tile].best; }

  // Whether the cut may keep a token of the tile.
  PF_DEVICE bool reaches(const Cut& cut, int tile) const {
    return cut.keeps(tiles_[tile].best, tile * kTile);
  }

  // Keeps the tokens that weigh at least this share of the best.
  PF_DEVICE Key cut_at_share(float share) const {
    return last_key(scale_.least_score(best_score(), share));
  }

  const Scores& scores_;
  Storage* const storage_;
  Block block_;
  Cluster cluster_;
  Weights weights_;
  Key top_key_;  // the highest upper key of any tile
  const uint32_t row_;
  TileLoader<kKind> loader_;
  TileSummary* const tiles_;
  Scale scale_;

 private:
  bool is_filled_ = false;
};

}  // namespace pf
