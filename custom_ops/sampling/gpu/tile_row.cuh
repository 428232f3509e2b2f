// A block's view of one row, through the summaries of its tiles. rules.h describes the interface.
// A tile whose best token is behind a cut is never loaded.
#pragma once

#include "sampling/core/rules.h"
#include "sampling/gpu/running_sum.cuh"
#include "sampling/gpu/tile_list.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

enum class Source : int {
  kAny,
  kPlain,      // no edits or masks, and the tiles fit shared memory
  kUnscanned,  // the same, and the block summarises them in place of the scan kernel
};

template <Source kSource>
class TileRow {
  static constexpr bool kPlain = kSource != Source::kAny;

 public:
  static constexpr bool kSorted = false;

  // Shared memory is this, then the staging area for edits, then the tiles and their list.
  struct alignas(16) Header {
    Block::Mailbox mailbox;
    RunningSum::Storage sums;
    Bits128 bits[kNumRandoms];
    Key drawn[kMaxCandidates + 1];
    uint32_t num_listed;
  };

  PF_HD static size_t shared_bytes(const Scores& scores, int threads) {
    const size_t tile_bytes =
        scores.scratch.tile_lists ? 0 : sizeof(TileSummary) + sizeof(uint16_t);
    return sizeof(Header) + staging_bytes(scores, threads) + scores.num_tiles() * tile_bytes;
  }

  PF_DEVICE TileRow(const Scores& scores, int64_t row, char* shared)
      : scores_(scores),
        row_(row),
        header_(reinterpret_cast<Header*>(shared)),
        block_(&header_->mailbox),
        loader_(scores, row, staging()),
        list_(&header_->num_listed),
        sums_(&header_->sums, num_tiles()) {}

  PF_DEVICE bool leads() const { return thread_idx() == 0; }
  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE float best_score() const { return score_of(best_tile_); }
  PF_DEVICE int num_tiles() const { return scores_.num_tiles(); }
  PF_DEVICE Key upper_key(int tile) const { return tiles_[tile].upper_key(tile); }

  // The last warp has the fewest tiles to open. A barrier passes before anyone reads these.
  PF_DEVICE void seed(const Random& random) {
    static_assert(kNumRandoms <= kWarpSize);
    if (warp_idx() == num_warps() - 1 && lane_idx() < kNumRandoms)
      header_->bits[lane_idx()] = random(lane_idx());
  }

  PF_DEVICE Bits128 bits(int index) const { return header_->bits[index]; }

  PF_DEVICE void open(Scale scale, bool raw) {
    const SamplingScratch& scratch = scores_.scratch;
    TileSummary* summaries = (raw ? scratch.raw_summaries : scratch.summaries) + row_ * num_tiles();
    if (!kPlain && scratch.tile_lists) {
      tiles_ = summaries;
      list_.keep_in(scratch.tile_lists + row_ * num_tiles());
    } else {
      tiles_ = reinterpret_cast<TileSummary*>(reinterpret_cast<char*>(staging()) +
                                              (kPlain ? 0 : staging_bytes(scores_, num_threads())));
      list_.keep_in(reinterpret_cast<uint16_t*>(tiles_ + num_tiles()));
    }
    scale_ = scale;
    loader_.set_raw(raw);
    cut_ = kNoKey;
    summed_ = false;
    if (raw) __syncthreads();  // the first opening is still being read

    Key best = kNoKey;
    const auto note = [&](int tile, TileSummary summary) {
      tiles_[tile] = summary;
      best = max(best, summary.upper_key(tile));
    };
    if constexpr (kSource == Source::kUnscanned) {
      loader_.summarize_all(scale, tiles_);
      for_each_spread(thread_idx(), num_tiles(), num_threads(),
                      [&](int tile) { note(tile, tiles_[tile]); });
    } else {
      for_each_loaded<3>(
          thread_idx(), num_tiles(), num_threads(), [&](int tile) { return summaries[tile]; },
          note);
    }
    best_tile_ = block_.reduce(best, Max{});
    weights_ = Weights(scale, best_score());
  }

  // From here on, a tile's `weight` is that of the tokens kept, relative to the row's best token.
  PF_DEVICE Mass narrow(Key key) {
    if (key <= cut_ && summed_) return mass_;
    const bool from_summaries = key == kKeepAll && cut_ == kNoKey;
    if (key > cut_ && !from_summaries) {
      const Cut cut(key);
      list_.fill(num_tiles(), [&](int index) {
        tiles_[index].weight = 0;
        return cut.keeps(tiles_[index].best, index * kTile);
      });
      __syncthreads();
      for_each_listed(cut, 0, list_.close(), [&](const Tile& tile, float floor, bool counts) {
        const float weight = weigh(tile, floor);
        if (counts && tile_lane() == 0) tiles_[tile.index].weight = weight;
      });
      __syncthreads();
    }
    cut_ = max(cut_, key);
    summed_ = true;
    return mass_ = sums_.build(block_, [&](int index) {
      TileSummary& tile = tiles_[index];
      if (from_summaries) tile.weight = tile.weight_under(weights_);
      return to_mass(tile.weight);
    });
  }

  // Draws come several at a time, a warp for each, which takes no longer than one.
  PF_DEVICE Key draw(int index) {
    constexpr int kAtOnce = 4;
    static_assert(kMaxCandidates % kAtOnce == 0);
    if (index % kAtOnce == 0) {
      for (int own = index + warp_idx(); own < min(index + kAtOnce, kMaxCandidates + 1);
           own += num_warps()) {
        const Key token = draw_in_warp(bits(2 * own));
        if (lane_idx() == 0) header_->drawn[own] = token;
      }
      __syncthreads();
    }
    return header_->drawn[index];
  }

  PF_DEVICE bool weighs_under(Key key, Mass limit, Key dropped) {
    const Cut cut(key);

    // The summaries alone bound the mass, and on peaked rows that mostly settles the question.
    // A tile's best token is ahead of the cut, and no more than 127 of its others are behind.
    const float most_behind = (kTile - 1) * weights_(cut.score);
    Mass upper = 0, lower = 0;
    list_.fill(num_tiles(), [&](int index) {
      const TileSummary& tile = tiles_[index];
      if (!cut.keeps(tile.best, index * kTile)) return false;
      upper += to_mass(tile.weight);
      if (tile.best > cut.score)
        lower += to_mass(max(weights_(tile.best), tile.weight - most_behind));
      return true;
    });
    const auto bounds = block_.reduce_both(upper, lower, Sum{});
    const int num_listed = list_.close();
    upper = bounds.first;
    const Mass own = upper_key(token_of(dropped) / kTile) >= key ? weights_.mass_of(dropped) : 0;
    if (upper < limit + own) return true;
    if (bounds.second >= limit) return false;

    // Weigh the tiles. On flat rows a part of them usually sheds enough.
    const int batch = 5 * num_groups();
    for (int first = 0; first < num_listed && upper >= limit; first += batch) {
      Mass shed = 0;
      for_each_listed(cut, first, min(first + batch, num_listed),
                      [&](const Tile& tile, float floor, bool counts) {
                        const float before = tiles_[tile.index].weight,
                                    after = min(weigh(tile, floor), before);
                        if (counts && tile_lane() == 0) shed += to_mass(before) - to_mass(after);
                      });
      upper -= block_.reduce(shed, Sum{});
    }
    return upper < limit;
  }

  PF_DEVICE Key best() {
    uint32_t token = ~0u;
    if (warp_idx() == 0) {
      Tile tile = load(token_of(best_tile_) / kTile);
      tile.sanitize(scale_);
      PF_UNROLL
      for (int i = kPerLane - 1; i >= 0; --i) {
        if (tile.scores[i] == best_score()) token = tile.token(i);
      }
      token = warp_reduce(token, Min{});
    }
    // The bound holds even if another stream overwrites the input meanwhile.
    return make_key(best_score(),
                    min<uint32_t>(block_.broadcast(token, leads()), scores_.vocab - 1));
  }

  PF_DEVICE Key last_from(Key cut) {
    Key inverted = 0;
    for_each_tile_from(cut, [&](const Tile& tile, uint32_t kept) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (kept >> i & 1) inverted = max(inverted, ~make_key(tile.scores[i], tile.token(i)));
      }
    });
    return ~block_.reduce(inverted, Max{});
  }

  PF_DEVICE int count_from(Key cut) {
    uint32_t count = 0;
    for_each_tile_from(cut, [&](const Tile&, uint32_t kept) { count += __popc(kept); });
    return block_.reduce(count, Sum{});
  }

  // The whole warp calls this. The scores are not yet sanitised.
  PF_DEVICE Tile load(int index) const { return loader_.load(index); }

 protected:
  // Calls `visit(tile, kept)`, where bit i says whether the cut keeps this lane's score i.
  template <class Visit>
  PF_DEVICE void for_each_tile_from(Key key, Visit visit) {
    const Cut cut(key);
    list_.fill(num_tiles(),
               [&](int index) { return cut.keeps(tiles_[index].best, index * kTile); });
    __syncthreads();
    for_each_listed(cut, 0, list_.close(), [&](const Tile& tile, float floor, bool counts) {
      uint32_t kept = 0;
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) kept |= tile.scores[i] >= floor ? 1u << i : 0;
      visit(tile, counts ? kept : 0);
    });
  }

  const Scores& scores_;
  const int64_t row_;
  Header* const header_;
  Block block_;
  Weights weights_;
  Key best_tile_;  // its upper key
  bool summed_;

 private:
  PF_DEVICE float* staging() const { return reinterpret_cast<float*>(header_ + 1); }

  PF_DEVICE float weigh(const Tile& tile, float floor) const {
    return tile.weigh(weights_, [=](float score) { return score >= floor; });
  }

  // One half of the bits picks a tile and the other a token in it.
  PF_DEVICE Key draw_in_warp(Bits128 random) const {
    if (mass_ == 0) return kNoKey;
    const int index = sums_
                          .locate(multiply_high(random.low, mass_),
                                  [&](int tile) { return to_mass(tiles_[tile].weight); })
                          .index;

    // Every group loads the tile, and the first four each take one run of it.
    const Tile tile = load(index);
    const Weights weights(scale_, tiles_[index].best);
    const Cut cut(cut_);
    const uint32_t first = index * kTile + lane_idx() * kRun;
    float scores[kRun];
    Mass ends[kRun], mass = 0;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      scores[i] = -kInfinity;
      PF_UNROLL
      for (int run = 0; run < kRuns; ++run)
        scores[i] = lane_idx() / kTileLanes == run ? tile.scores[run * kRun + i] : scores[i];
      scores[i] = scale_.sanitize(scores[i]);
      mass += to_mass(cut.keeps(scores[i], first + i) ? weights(scores[i]) : 0.0f);
      ends[i] = mass;
    }
    const Prefix<Mass> prefix = warp_scan(mass);
    const Mass target = multiply_high(random.high, prefix.total) - prefix.before;  // wraps if ahead
    int place = kRun - 1;
    float score = scores[place];
    PF_UNROLL
    for (int i = kRun - 2; i >= 0; --i) {
      if (target < ends[i]) {
        place = i;
        score = scores[i];
      }
    }
    return warp_reduce(target < mass ? make_key(score, first + place) : kNoKey, Max{});
  }

  // Calls `visit(tile, floor, counts)`, where the cut keeps the scores from `floor` up.
  template <class Visit>
  PF_DEVICE void for_each_listed(const Cut& cut, int first, int last, Visit visit) const {
    // Comparing with the floor already drops NaN, and all else that sanitising would mask.
    const bool sanitizes = best_score() == scale_.largest() || cut.score <= scale_.masked();
    list_.for_each(loader_, first, last, [&](Tile& tile, bool counts) {
      if (sanitizes) tile.sanitize(scale_);
      const float floor = tile.floor_for(cut);
      visit(tile, floor, counts);
    });
  }

  TileLoader<kPlain> loader_;
  TileList list_;
  const RunningSum sums_;

  TileSummary* tiles_;
  Scale scale_;
  Key cut_;  // the tile weights count the tokens that this keeps
  Mass mass_;
};

}  // namespace pf
