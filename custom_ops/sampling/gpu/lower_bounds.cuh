// If k different tokens lie at or above a key, that key is a lower bound on the k-th token, and a
// selection need look no further down. Split the tokens into disjoint groups: each group holds a
// token as good as its maximum, so the k-th largest group maximum is such a bound. The groups are
// sets of tiles for a small k, and packs for a large one.
//
// The nucleus has bounds of its own, and some results here are only guesses. The selection checks
// each, so a poor one costs time and changes no result.
#pragma once

#include "sampling/gpu/mass_bounds.cuh"
#include "sampling/gpu/sort_buffer.cuh"

namespace pf {

// Up to this k, the summaries alone point to about k tiles that hold the best tokens.
constexpr int kMaxGroupedK = 200;

// How far down to look for the end of a nucleus, in turn. The first two are guesses, and only
// rounding can put the end under `safe`.
struct NucleusBounds {
  Key first, second, safe;
  Key few = kNoKey;  // a still higher guess, for a nucleus that is likely to be small
};

template <RowKind kKind>
class LowerBounds : public MassBounds<kKind> {
  using Base = MassBounds<kKind>;
  static constexpr size_t kBaseOffset = sizeof(RowHeader) + sizeof(SortBuffer::Storage);

 public:
  using Base::num_tiles, Base::upper_key;

  PF_HD static size_t shared_bytes(const Scores& scores) {
    return kBaseOffset + Base::shared_bytes(scores);
  }

  PF_DEVICE LowerBounds(const Scores& scores, BlockCoord coord)
      : Base(scores, coord, shared_memory() + kBaseOffset),
        buffer_(reinterpret_cast<SortBuffer::Storage*>(shared_memory() + sizeof(RowHeader))) {}

  // A lower bound on the mass of the first k tokens, or 0 if to select them is as quick. The row
  // must not be narrowed. Any k tokens give such a bound, and a summary offers its best token or
  // its other 127 together. This takes the offers that weigh the most for each token.
  PF_DEVICE Mass least_mass_of_best(int k) {
    if (k <= kMaxGroupedK) return 0;
    const auto for_each_offer = [&](auto visit) {
      const auto bin_of = [](float weight) {  // eight to an octave, from a weight of 1 down
        return clamp((127 << 3) - (bit_cast<int>(max(weight, 0.0f)) >> 20), 0, kBins - 1);
      };
      for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int index) {
        const TileSummary tile = this->tiles_[index];
        const float best = weights_(tile.best), rest = max(tile.weight - 1, 0.0f) * best;
        if (best > 0) visit(bin_of(best), 1u, best);
        if (rest > 0) visit(bin_of(rest / kTile), kTile - 1u, rest);
      });
    };

    Histogram& histogram = this->borrow_histogram();
    histogram.clear();
    __syncthreads();
    for_each_offer([&](int bin, uint32_t count, float) { histogram.add(bin, count); });
    __syncthreads();
    const uint32_t too_many = histogram.locate<uint32_t>(block_, cluster_, false, k + 1).bin;
    Mass mass = 0;
    for_each_offer([&](uint32_t bin, uint32_t, float weight) {
      if (bin < too_many) mass += to_mass(weight);
    });
    return block_.reduce(mass, Sum{});
  }

 protected:
  using Base::block_, Base::cluster_, Base::top_key_, Base::weights_;

  // The last key that is not masked.
  PF_DEVICE Key bottom() const { return first_key(weights_.are_probs ? 0.0f : -kInfinity) + 1; }

  PF_DEVICE Key guess_bound(int k) {
    __syncthreads();
    return k <= kMaxGroupedK ? bound_from_tile_groups(k) : bound_from_packs(k);
  }

  // The mass over the limit is `tail` times that of the best token. All the tokens lighter than
  // tail / vocab together weigh less than that, so the nucleus ends before them. In a language
  // model's row it mostly ends above tail / 1,000.
  PF_DEVICE NucleusBounds nucleus_bounds(Mass limit) {
    const float tail = to_weight(this->mass() - limit) / weights_(this->best_score());
    const float share = tail / 1000;
    const Key safe = this->cut_at_share(tail / this->vocab());
    const bool is_flat = share > 0.125f, is_small = 2 * limit < this->mass();
    if (is_flat || is_small)
      return {bound_from_tile_groups(64), is_flat ? safe : this->cut_at_share(share), safe};
    const bool is_narrow = this->mass() - limit > this->mass() / 16;
    return {this->cut_at_share(share), this->cut_at_share(share / 8), safe,
            is_narrow ? this->cut_at_share(8 * share) : kNoKey};
  }

  // A row's best tokens crowd into few tiles, so the summaries alone give too low a bound for a
  // large k. This loads the best tiles, and finds the bin of their k-th largest pack maximum. If
  // fewer than k packs are over `lowest`, it guesses that score.
  PF_DEVICE Key bound_from_packs(int k) {
    const float best = this->best_score(),
                lowest = weights_.are_probs ? best * 0x1p-31f : best - 31;
    const Bins bins(last_key(lowest), first_key(best), !weights_.are_probs);
    Histogram& histogram = this->borrow_histogram();
    const auto count = [&](float score) {
      if (score >= lowest) histogram.add(bins.of(last_key(score), score), 1u);
    };

    histogram.clear();
    __syncthreads();
    for_each_spread(thread_idx(), num_tiles(), num_threads(),
                    [&](int tile) { count(this->best_of(tile)); });
    __syncthreads();

    // The best k tokens mostly lie in the best 3k/4 tiles, and not far behind the best k/3.
    constexpr int kMarginBins = 32;  // about 2 in logits
    const Pair<int, int> reached = histogram.locate_both(block_, k / 3, 3 * k / 4);
    const Key tile_cut = bins.lowest(min(reached.first + kMarginBins, reached.second));
    histogram.clear();
    const bool is_split =
        this->for_each_tile_from(tile_cut, [&](const Tile& tile, uint32_t, bool is_active) {
          PF_UNROLL
          for (int pack = 0; pack < kPacksPerLane; ++pack) {
            const float* scores = tile.scores + pack * kPackSize;
            if (is_active)
              count(min(max(max(scores[0], scores[1]), max(scores[2], max(scores[3], -kInfinity))),
                        best));
          }
        });
    this->sync(is_split);
    const int bin = histogram.locate<uint32_t>(block_, cluster_, is_split, k).bin;
    if (is_split) cluster_.stop_reading();
    return bin < 0 ? last_key(lowest) : bins.lowest(bin);
  }

  // Tile t belongs to group t % num_groups, and the summaries give each group's maximum. They do
  // not say which token of a tile is its best, so the bound is for the tile's last. A barrier must
  // have passed since the buffer was last read.
  PF_DEVICE Key bound_from_tile_groups(int k) {
    if (k > num_tiles()) return kKeepAll;
    const int num_groups = min<int>(round_up<uint32_t>(k + k / 2, 32), +SortBuffer::kMaxRankSort);
    SortBuffer::for_each_with_lanes(num_groups, [&](int group, int part, int lanes) {
      Key best = kNoKey;
      for_each_spread(group + part * num_groups, num_tiles(), lanes * num_groups,
                      [&](int tile) { best = max(best, upper_key(tile)); });
      best = group_reduce(best, lanes, Max{});
      if (part == 0 && group < num_groups) buffer_.keys()[group] = best;
    });
    __syncthreads();
    Key bound = kNoKey;
    buffer_.for_each_ranked(num_groups, [&](Key key, int rank) {
      if (rank == k - 1) bound = key - (kTile - 1);
    });
    return block_.broadcast(bound, bound != kNoKey);
  }

  // A lower bound on the best token of every tile that is not masked.
  PF_DEVICE Key bound_from_worst_tile() {
    Key inverted = ~top_key_;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int tile) {
      if (upper_key(tile) >= bottom()) inverted = max(inverted, ~upper_key(tile));
    });
    return ~block_.reduce(inverted, Max{}) - (kTile - 1);
  }

  // The low end of the next window, when the keys from `low` up fell short of the target.
  PF_DEVICE Key next_bound(Key low, Key bottom) {
    if (const Key worst = bound_from_worst_tile(); worst < low) return max(worst, bottom);
    const Key lowest = weights_.are_probs ? bottom : last_key(this->best_score() - 60);
    return lowest < low ? max(lowest, bottom) : bottom;
  }

  SortBuffer buffer_;
};

}  // namespace pf
