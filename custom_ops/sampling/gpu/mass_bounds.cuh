// The mass that a cut keeps lies between two bounds that the summaries give. It is at most the
// whole mass of the tiles that the cut reaches, and at least the sum of their `least_kept`. Top-p
// by rejection asks only whether that mass is under a limit, and on a peaked row the bounds mostly
// answer without a load. Otherwise tiles are loaded in batches, and their exact masses replace
// their bounds until the limit no longer lies between the two.
#pragma once

#include "sampling/gpu/row_draws.cuh"

namespace pf {

template <RowKind kKind>
class MassBounds : public RowDraws<kKind> {
  using Base = RowDraws<kKind>;

 public:
  using Base::Base;
  using Base::num_tiles, Base::upper_key;

  // The row must be narrowed. `candidate` is its last draw, and lies behind the cut.
  PF_DEVICE bool mass_is_under(Key key, Mass limit, Key candidate) {
    if (candidate == storage_->lookahead.token && storage_->lookahead.ahead < limit) return true;
    const Cut cut(key);

    Mass upper = 0, lower = 0;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int index) {
      const TileSummary tile = tiles_[index];
      if (!cut.keeps(tile.best, index * kTile)) return;
      upper += to_mass(tile.weight);
      lower += least_kept(cut, tile);
    });
    const auto bounds = block_.reduce_both(upper, lower, Sum{});
    upper = bounds.first;

    // If the cut reaches the candidate's tile, the upper bound need not count the candidate.
    const Mass own =
        upper_key(token_of(candidate) / kTile) >= key ? weights_.mass_of(candidate) : 0;
    if (upper < limit + own) return true;
    return !surely_reaches(bounds.second, limit) && tighten_bounds(cut, upper, limit, candidate);
  }

 protected:
  using Base::block_, Base::cluster_, Base::list_, Base::loader_, Base::reduce, Base::storage_,
      Base::tiles_, Base::weight_from, Base::weights_;

 private:
  // If a tile's best score is over the cut's, the cut keeps that token and drops at most the 127
  // others, none of which weighs more than the cut's score does.
  PF_DEVICE Mass least_kept(const Cut& cut, TileSummary tile) const {
    const float most_dropped = (kTile - 1) * weights_(cut.score);
    return tile.best > cut.score ? to_mass(max(weights_(tile.best), tile.weight - most_dropped))
                                 : 0;
  }

  // The margin is more than a summary's rounding, so the exact sum would reach the limit too.
  PF_DEVICE static bool surely_reaches(Mass lower, Mass limit) {
    return lower >= limit + (limit >> 14);
  }

  // The upper bound less the lower, over [first, last) of the list.
  PF_DEVICE Mass gap_of(const Cut& cut, int first, int last) {
    Mass gap = 0;
    for_each_spread(first + thread_idx(), last, num_threads(), [&](int i) {
      const TileSummary tile = tiles_[list_[i]];
      gap += to_mass(tile.weight) - min(least_kept(cut, tile), to_mass(tile.weight));
    });
    return block_.reduce(gap, Sum{});
  }

  // Returns whether the mass is under the limit. On a flat row a refusal needs nearly every tile,
  // so the same pass also bounds the mass ahead of the candidate that would be tested next.
  PF_DEVICE bool tighten_bounds(const Cut& cut, Mass upper, Mass limit, Key candidate) {
    const int num_listed = this->list_from(cut, [](int) {}),
              batch = 5 * num_lane_groups() * cluster_.size();
    const bool is_split = this->is_worth_splitting(num_listed);
    Key next = kNoKey;
    const bool is_flat = num_listed > max(256, num_tiles() - num_tiles() / 8);
    for (int i = this->last_draw() + 1; is_flat && i % Base::kDrawBatch && !next; ++i) {
      if (storage_->drawn[i] > candidate) next = storage_->drawn[i];
    }

    Mass between = 0;  // kept by the cut, but of a lower score than `next`
    for (int first = 0; first < num_listed && upper >= limit; first += batch) {
      Mass dropped = 0;
      this->pass(loader_, cut, first, min(first + batch, num_listed), is_split,
                 [&](const Tile& tile, float min_score, bool is_active) {
                   const float whole = tiles_[tile.index].weight,
                               kept = min(weight_from(tile, min_score), whole);
                   const float ahead = next ? min(weight_from(tile, score_of(next)), kept) : kept;
                   if (!is_active || tile_lane() != 0) return;
                   dropped += to_mass(whole) - to_mass(kept);
                   between += to_mass(kept) - to_mass(ahead);
                 });
      upper -= reduce(is_split, dropped, Sum{});
      if (!is_flat && upper >= limit && first + batch < num_listed &&
          surely_reaches(upper - gap_of(cut, first + batch, num_listed), limit))
        break;
    }
    if (upper < limit || !next) return upper < limit;

    upper -= reduce(is_split, between, Sum{});
    if (thread_idx() == 0) storage_->lookahead = {next, upper};
    __syncthreads();
    return false;
  }
};

}  // namespace pf
