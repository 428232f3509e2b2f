// A block's view of one row: the tile summaries, the proposal, and the draw.
// Tiles whose best token is behind a cut are never loaded. rules.h describes the interface.
#pragma once

#include "sampling/rules.h"
#include "sampling/tile.cuh"

namespace pf {

class Proposal {
 public:
  // Shared memory is this, then the staging area for edits, then the tiles and their list.
  struct alignas(16) Header {
    Block::Slots slots;
    uint32_t num_listed;
  };

  PF_HD static size_t shared_bytes(const Scores& scores, int threads) {
    const size_t tile_bytes =
        scores.scratch.tile_lists ? 0 : sizeof(TileSummary) + sizeof(uint16_t);
    return sizeof(Header) + staging_bytes(scores, threads) + scores.num_tiles() * tile_bytes;
  }

  PF_DEVICE Proposal(const Scores& scores, int64_t row, char* shared)
      : scores_(scores),
        row_(row),
        header_(reinterpret_cast<Header*>(shared)),
        block_(&header_->slots) {
    if (leads()) header_->num_listed = 0;
  }

  PF_DEVICE bool leads() const { return thread_idx() == 0; }
  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE Mass total() const { return total_; }
  PF_DEVICE float best_score() const { return score_of(best_tile_); }

  // From here on, a tile's `weight` is its part of the proposal, relative to the row's best token.
  PF_DEVICE void open(Scale scale, bool raw) {
    const SamplingScratch& scratch = scores_.scratch;
    TileSummary* summaries = (raw ? scratch.raw_summaries : scratch.summaries) + row_ * num_tiles();
    if (scratch.tile_lists) {
      tiles_ = summaries;
      list_ = scratch.tile_lists + row_ * num_tiles();
    } else {
      tiles_ = reinterpret_cast<TileSummary*>(reinterpret_cast<char*>(staging()) +
                                              staging_bytes(scores_, num_threads()));
      list_ = reinterpret_cast<uint16_t*>(tiles_ + num_tiles());
    }
    scale_ = scale;
    raw_ = raw;
    cut_ = kKeepAll;
    if (raw) __syncthreads();  // the first opening is still being read

    constexpr int kBatch = 5;  // loads in flight
    Key best = kNoKey;
    for (int first = thread_idx(); first < num_tiles(); first += kBatch * num_threads()) {
      TileSummary batch[kBatch];
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * num_threads() < num_tiles())
          batch[i] = summaries[first + i * num_threads()];
      }
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tile = first + i * num_threads();
        if (tile < num_tiles()) best = max(best, (tiles_[tile] = batch[i]).upper_key(tile));
      }
    }
    best_tile_ = block_.reduce(best, Max{});
    weights_ = Weights(scale, best_score());

    Mass mass = 0;
    for (int tile = thread_idx(); tile < num_tiles(); tile += num_threads()) {
      mass += to_mass(tiles_[tile].weight = tiles_[tile].weight_under(weights_));
    }
    total_ = block_.reduce(mass, Sum{});
  }

  PF_DEVICE Key best() {
    uint32_t token = ~0u;
    if (warp_idx() == 0) {
      const Tile tile = load(token_of(best_tile_) / kTile);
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
    for_each_token(cut, ~Key{0}, [&](Key key) { inverted = max(inverted, ~key); });
    return ~block_.reduce(inverted, Max{});
  }

  PF_DEVICE int count_from(Key key) {
    const Cut cut(key);
    uint32_t count = 0;
    for_each_listed(0, list_tiles_from(key), [&](const Tile& tile, bool counts) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) count += counts & cut.keeps(tile.scores[i], tile.token(i));
    });
    return block_.reduce(count, Sum{});
  }

  PF_DEVICE Mass narrow(Key key, const Question& question) {
    key = max(key, cut_);
    const Cut cut(key);

    // The summaries alone bound the mass, and on peaked rows that mostly settles the question.
    // A tile's best token is ahead of the cut, and no more than 127 of its others are behind.
    const float most_behind = (kTile - 1) * weights_(cut.score);
    Mass upper = 0, lower = 0;
    list_tiles([&](int index, TileSummary& tile) {
      if (tile.weight == 0) return false;
      if (!cut.keeps(tile.best, index * kTile)) return tile.weight = 0, false;
      upper += to_mass(tile.weight);
      if (tile.best > cut.score)
        lower += to_mass(max(weights_(tile.best), tile.weight - most_behind));
      return true;
    });
    const auto bounds = block_.reduce_both(upper, lower, Sum{});
    const int num_listed = close_list();
    upper = bounds.first;
    if (bounds.second >= question.high) return bounds.second;
    if (question.dropped != kNoKey && upper_key(token_of(question.dropped) / kTile) >= key) {
      const Mass without_own = upper - min(upper, weights_.mass_of(question.dropped));
      if (without_own < question.low) return without_own;
    }

    // Weigh the tiles anew. On flat rows a part of them usually sheds enough to accept.
    const int batch = question.low ? 3 * num_groups() : num_listed;
    for (int first = 0; first < num_listed && upper >= question.low; first += batch) {
      Mass shed = 0;
      for_each_listed(first, min(first + batch, num_listed), [&](const Tile& tile, bool counts) {
        const float weight =
            tile.weigh(weights_, [&](int i) { return cut.keeps(tile.scores[i], tile.token(i)); });
        if (!counts || tile_lane() != 0) return;
        const float before = tiles_[tile.index].weight, after = min(weight, before);
        tiles_[tile.index].weight = after;
        shed += to_mass(before) - to_mass(after);
      });
      upper -= block_.reduce(shed, Sum{});
    }
    cut_ = key;
    return upper;
  }

  // One half of the bits picks a tile and the other a token in it.
  PF_DEVICE Key draw(Bits128 bits) {
    const Found found = find(
        num_tiles(), [&](int tile) { return to_mass(tiles_[tile].weight); },
        [&](Mass total) { return multiply_high(bits.low, total); });
    if (found.index < 0) return kNoKey;

    // Every group of the first warp loads the tile, and the first four each take one run of it.
    Key token = kNoKey;
    if (warp_idx() == 0) {
      const Tile tile = load(found.index);
      const Weights weights(scale_, tiles_[found.index].best);
      const Cut cut(cut_);
      const uint32_t first = found.index * kTile + lane_idx() * kRun;
      float scores[kRun];
      Mass ends[kRun], mass = 0;
      PF_UNROLL
      for (int i = 0; i < kRun; ++i) {
        scores[i] = scale_.masked();
        PF_UNROLL
        for (int run = 0; run < kRuns; ++run)
          scores[i] = group_idx() == run ? tile.scores[run * kRun + i] : scores[i];
        ends[i] = mass += cut.keeps(scores[i], first + i) ? to_mass(weights(scores[i])) : 0;
      }
      const Prefix<Mass> prefix = warp_scan(mass);
      const Mass target = multiply_high(bits.high, prefix.total) - prefix.before;  // wraps if ahead
      PF_UNROLL
      for (int i = kRun - 1; i >= 0; --i) {
        if (target < ends[i]) token = make_key(scores[i], first + i);
      }
      token = warp_reduce(token, Max{});
    }
    return block_.broadcast(token, leads());
  }

  PF_DEVICE int num_tiles() const { return scores_.num_tiles(); }
  PF_DEVICE Key upper_key(int tile) const { return tiles_[tile].upper_key(tile); }

  // The whole warp calls this.
  PF_DEVICE Tile load(int index) const {
    Tile tile = Tile::load(scores_, row_, index);
    if (!raw_) tile.adjust(scores_, row_, staging());
    tile.sanitize(scale_);
    return tile;
  }

 protected:
  // The item whose span of the running sum holds a target. If none does, the index is -1 and
  // `before` is the sum of all.
  struct Found {
    Mass before;
    int index;
  };

  template <class MassAt, class TargetOf>
  PF_DEVICE Found find(int count, MassAt mass_at, TargetOf target_of) {
    const int per_thread = ceil_div<uint32_t>(count, num_threads()) | 1;  // odd spreads the banks
    const int begin = thread_idx() * per_thread, end = min(begin + per_thread, count);
    Mass own = 0;
    for (int i = begin; i < end; ++i) own += mass_at(i);
    const Prefix<Mass> prefix = block_.scan(own);
    const Mass target = target_of(prefix.total);
    if (target >= prefix.total) return {prefix.total, -1};

    Found found{prefix.before, begin};
    const bool owns = target - prefix.before < own;
    while (owns && found.before + mass_at(found.index) <= target)
      found.before += mass_at(found.index++);
    return block_.broadcast(found, owns);
  }

  // Calls `visit(key)` for each token in [low, high], in no fixed order.
  template <class Visit>
  PF_DEVICE void for_each_token(Key low, Key high, Visit visit) {
    const float low_score = score_of(low);
    for_each_listed(0, list_tiles_from(low), [&](const Tile& tile, bool counts) {
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (!counts || tile.scores[i] < low_score) continue;
        const Key key = make_key(tile.scores[i], tile.token(i));
        if (low <= key && key <= high) visit(key);
      }
    });
  }

  const Scores& scores_;
  const int64_t row_;
  Header* const header_;
  Block block_;
  Weights weights_;
  Key best_tile_;  // its upper key

 private:
  PF_DEVICE float* staging() const { return reinterpret_cast<float*>(header_ + 1); }

  // The counter only ever grows, which saves the barriers that a reset would need.
  template <class Wanted>
  PF_DEVICE void list_tiles(Wanted wanted) {
    __syncthreads();
    for (int tile = thread_idx(); tile < num_tiles(); tile += num_threads()) {
      if (wanted(tile, tiles_[tile]))
        list_[atomicAdd(&header_->num_listed, 1u) - num_listed_] = tile;
    }
  }

  // The length of the list, once a barrier has passed.
  PF_DEVICE int close_list() {
    const uint32_t before = num_listed_;
    num_listed_ = header_->num_listed;
    return num_listed_ - before;
  }

  PF_DEVICE int list_tiles_from(Key key) {
    const Cut cut(key);
    list_tiles(
        [&](int index, const TileSummary& tile) { return cut.keeps(tile.best, index * kTile); });
    __syncthreads();
    return close_list();
  }

  // A group with no tile left repeats its warp's first, and is told that it does not count.
  template <class Visit>
  PF_DEVICE void for_each_listed(int first, int last, Visit visit) const {
    constexpr int kGroupsPerWarp = kWarpSize / kTileLanes;
    for (int base = first + warp_idx() * kGroupsPerWarp; base < last; base += num_groups()) {
      const int slot = base + lane_idx() / kTileLanes;
      visit(load(list_[slot < last ? slot : base]), slot < last);
    }
  }

  TileSummary* tiles_;
  uint16_t* list_;
  uint32_t num_listed_ = 0;
  Scale scale_;
  bool raw_;
  Mass total_;
  Key cut_;  // the tile weights count the tokens that this keeps
};

}  // namespace pf
