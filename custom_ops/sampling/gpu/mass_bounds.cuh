// The mass that a cut keeps lies between two bounds that the summaries give. It is at most the
// whole mass of the tiles that the cut reaches, and at least the sum of their `least_kept`. Top-p
// by rejection asks only whether that mass is under a limit, and on a peaked row the bounds mostly
// answer without a load. Otherwise tiles are loaded, and their masses replace their bounds until
// the limit no longer lies between the two.
//
// A batch waits for its slowest row, whose candidate is near the end of the nucleus. So the tiles
// with the widest gap between their bounds go first, which spares such a row half of its loads.
//
// The bounds are floats, added in any order. They answer only if they clear the limit by more than
// their rounding, and an exact sum decides the rest. So the answer depends on the row alone.
#pragma once

#include "sampling/gpu/row_draws.cuh"

namespace pf {

struct Bounds {
  float upper = 0, lower = 0;
};

// A limit, with a margin for rounding. Bounds are summed as 32-bit shares of the row's total, which
// takes one step in a warp.
struct MassLimit {
  float under, over, unit, units_in_one;

  PF_DEVICE MassLimit(float limit, float total)
      : under(limit - 0x1p-16f * total),
        over(limit + 0x1p-16f * total),
        unit(0x1p-30f * total),
        units_in_one(reciprocal(unit)) {}

  PF_DEVICE bool is_settled_by(Bounds bounds) const {
    return bounds.upper < under || bounds.lower > over;
  }

  PF_DEVICE uint32_t to_word(float x) const { return static_cast<int>(rintf(x * units_in_one)); }
  PF_DEVICE float from_word(uint32_t word) const { return static_cast<int>(word) * unit; }
  PF_DEVICE Words to_words(Bounds x) const { return {to_word(x.upper), to_word(x.lower)}; }
  PF_DEVICE Bounds from_words(Words x) const { return {from_word(x.first), from_word(x.second)}; }
};

// If a tile's best score is over the cut's, the cut keeps that token and drops at most the 127
// others, none of which weighs more than the cut's score does.
PF_DEVICE float least_kept(const Cut& cut, const Weights& weights, TileSummary tile) {
  const float least = max(weights(tile.best), tile.weight - (kTile - 1) * weights(cut.score));
  return tile.best > cut.score ? least : 0;
}

template <RowKind kKind>
class MassBounds : public RowDraws<kKind> {
  using Base = RowDraws<kKind>;

 public:
  using Base::Base;
  using Base::num_tiles, Base::upper_key;

  // The row must be narrowed. `candidate` is its last draw, and lies behind the cut.
  PF_DEVICE bool mass_is_under(Key key, Mass limit, Key candidate) {
    const float total = to_weight(this->mass()), own = weights_(score_of(candidate));
    const MassLimit near(to_weight(limit), total);
    if (total - own < near.under) return true;
    if (candidate == storage_->lookahead.token && storage_->lookahead.ahead < near.under)
      return true;

    const Cut cut(key);
    Bounds own_bounds;
    uint32_t num_reached = 0;
    if (thread_idx() == 0) storage_->num_listed = 0;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int index) {
      const TileSummary tile = tiles_[index];
      if (!cut.keeps(tile.best, index * kTile)) return;
      own_bounds.upper += tile.weight;
      own_bounds.lower += least_kept(cut, weights_, tile);
      ++num_reached;
    });
    const auto sums = block_.reduce_both(near.to_words(own_bounds), num_reached, Sum{});
    const Bounds bounds = near.from_words(sums.first);

    // If the cut reaches the candidate's tile, the upper bound need not count the candidate.
    const bool counts_own = upper_key(token_of(candidate) / kTile) >= key;
    if (bounds.upper - (counts_own ? own : 0.0f) < near.under) return true;
    if (bounds.lower > near.over) return false;
    const Bounds tight = tighten(bounds, near, cut, sums.second, candidate);
    return near.is_settled_by(tight) ? tight.upper < near.under : mass_from(cut) < limit;
  }

 protected:
  using Base::block_, Base::cluster_, Base::list_, Base::loader_, Base::storage_, Base::tiles_,
      Base::scale_, Base::weights_;

 private:
  // The candidate that would be tested if this one were refused.
  PF_DEVICE Key next_after(Key candidate) const {
    Key next = kNoKey;
    for (int i = this->last_draw() + 1; i % Base::kDrawBatch && !next; ++i) {
      if (storage_->drawn[i] > candidate) next = storage_->drawn[i];
    }
    return next;
  }

  // Loads tiles until the bounds settle, or none is left. On a flat row a refusal needs nearly
  // every tile, so the same pass also bounds the mass ahead of the next candidate.
  PF_DEVICE Bounds tighten(const Bounds given, const MassLimit& near, const Cut& cut,
                           int num_reached, Key candidate) {
    const bool is_split = this->is_worth_splitting(num_reached),
               is_flat = num_reached > max(256, num_tiles() - num_tiles() / 8);
    const Key next = is_flat ? next_after(candidate) : kNoKey;
    const float mean_gap = (given.upper - given.lower) * reciprocal(num_tiles());

    // The blocks of a cluster take tiles in turn, and so have about as many.
    const int stride = is_split ? cluster_.size() : 1;
    const auto order = list_.fill_in_two_classes(
        &storage_->num_listed, is_split ? cluster_.rank() : 0, num_tiles(), stride, [&](int index) {
          const TileSummary tile = tiles_[index];
          const bool is_wide = tile.weight - least_kept(cut, weights_, tile) >= mean_gap;
          return cut.keeps(tile.best, index * kTile) ? !is_wide : -1;
        });
    const int most_listed = is_split ? ceil_div<uint32_t>(num_tiles(), stride) : order.size,
              steps_between_sums = is_flat ? 4 : 2;

    // A loop of its own for float32 logits, with fewer branches, is no faster on an H200.
    Bounds bounds, change;
    float between = 0;  // kept by the cut, but of a lower score than `next`
    order.visit_until(
        loader_, most_listed, steps_between_sums,
        [&](Tile& tile, bool is_active) {
          if (this->must_sanitize(cut)) tile.sanitize(scale_);
          const TileSummary whole = tiles_[tile.index];
          const float min_score = tile.min_score_for(cut), known = least_kept(cut, weights_, whole);
          const float kept = tile.weigh_own(weights_, [=](float x) { return x >= min_score; });
          if (!is_active) return;
          change.upper += kept - whole.weight / kTileLanes;
          change.lower += kept - known / kTileLanes;
          if (!next) return;
          const float floor = max(score_of(next), min_score);
          between += kept - tile.weigh_own(weights_, [=](float x) { return x >= floor; });
        },
        [&] {
          const Bounds sums = near.from_words(this->reduce(is_split, near.to_words(change), Sum{}));
          bounds = {given.upper + sums.upper, given.lower + sums.lower};
          return near.is_settled_by(bounds);
        });
    if (!next || bounds.upper < near.under) return bounds;

    between = near.from_word(this->reduce(is_split, near.to_word(between), Sum{}));
    if (thread_idx() == 0) storage_->lookahead = {next, bounds.upper - between};
    __syncthreads();
    return bounds;
  }

  // Exactly, for about one candidate in 30,000.
  PF_DEVICE Mass mass_from(const Cut& cut) {
    const int num_listed = this->list_from(cut, [](int) {});
    Mass mass = 0;
    this->pass(loader_, cut, num_listed, false,
               [&](const Tile& tile, float min_score, bool is_active) {
                 const float weight = this->weight_from(tile, min_score);
                 if (is_active && tile_lane() == 0) mass += to_mass(weight);
               });
    return block_.reduce(mass, Sum{});
  }
};

}  // namespace pf
