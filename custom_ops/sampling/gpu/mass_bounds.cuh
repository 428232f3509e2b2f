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

#include "sampling/gpu/bound_pass.cuh"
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
    const BoundPass pass{
        .cut = cut,
        .weights = weights_,
        .limit = near,
        .given = given,
        .summaries = tiles_,
        .order = order,
        .most_listed =
            is_split ? static_cast<int>(ceil_div<uint32_t>(num_tiles(), stride)) : order.size,
        .interval = is_flat ? 4 : 2,
        .is_split = is_split};

    float between = 0;  // kept by the cut, but of a lower score than `next`
    const Bounds bounds = pass.run(
        loader_, block_, cluster_,
        [&](Tile& tile) {
          if (this->must_sanitize(cut)) tile.sanitize(scale_);
        },
        [&](Tile& tile, float min_score, float kept) {
          if (!next) return;
          const float floor = max(score_of(next), min_score);
          between += kept - tile.weigh_own(weights_, [=](float x) { return x >= floor; });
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
