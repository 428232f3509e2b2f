// Every token that a cut keeps lies in a tile whose upper key the cut keeps too. A pass lists those
// tiles from the summaries, and loads only them, each by one lane group. A long list is split among
// the blocks of the cluster, which must then combine their results.
#pragma once

#include "sampling/gpu/tile_list.cuh"
#include "sampling/gpu/tile_row.cuh"

namespace pf {

template <RowKind kKind>
class RowPasses : public TileRow<kKind> {
  using Base = TileRow<kKind>;

 public:
  using Base::best_score, Base::num_tiles;

  PF_DEVICE RowPasses(const Scores& scores, BlockCoord coord, char* shared)
      : Base(scores, coord, shared), list_(reinterpret_cast<uint16_t*>(tiles_ + num_tiles())) {}

  PF_DEVICE Key last_from(Key cut) {
    Key inverted = 0;
    const bool is_split = for_each_tile_from(cut, [&](const Tile& tile, uint32_t kept, bool) {
      for_each_key(tile, kept, [&](Key key, float) { inverted = max(inverted, ~key); });
    });
    return ~reduce(is_split, inverted, Max{});
  }

  PF_DEVICE int count_from(Key cut) {
    uint32_t count = 0;
    const bool is_split =
        for_each_tile_from(cut, [&](const Tile&, uint32_t kept, bool) { count += __popc(kept); });
    return reduce(is_split, count, Sum{});
  }

  PF_DEVICE Mass moment_from(Key key) {
    const Cut cut(key);
    const int num_listed = list_from(cut, [](int) {});
    Mass moment = 0;
    pass(loader_, cut, num_listed, is_worth_splitting(num_listed),
         [&](const Tile& tile, float min_score, bool is_active) {
           const float own =
               tile.own_moment(this->weights(), [=](float score) { return score >= min_score; });
           if (is_active) moment += to_mass(own);
         });
    return reduce(is_worth_splitting(num_listed), moment, Sum{});
  }

 protected:
  using Base::block_, Base::cluster_, Base::loader_, Base::reaches, Base::scale_, Base::tiles_;

  // Calls `visit(tile, kept, is_active)`, where bit i of `kept` says whether the cut keeps this
  // lane's score i. Returns whether the pass was split.
  template <class Visit>
  PF_DEVICE bool for_each_tile_from(Key key, Visit visit) {
    const Cut cut(key);
    const int num_listed = list_from(cut, [](int) {});
    visit_kept(cut, num_listed, is_worth_splitting(num_listed), visit);
    return is_worth_splitting(num_listed);
  }

  // The same by this block alone, for a cut that reaches few tiles. `count` is as in TileList.
  template <class Visit>
  PF_DEVICE void for_few_tiles_from(Key key, uint32_t* count, Visit visit) {
    const Cut cut(key);
    const int num_listed =
        list_.fill_unordered(count, num_tiles(), [&](int index) { return reaches(cut, index); });
    visit_kept(cut, num_listed, false, visit);
  }

  // Calls `visit(key, score)` for each bit of this lane's `kept`. There are mostly one or two.
  template <class Visit>
  PF_DEVICE static void for_each_key(const Tile& tile, uint32_t kept, Visit visit) {
    PF_UNROLL_BY(1)
    for (; kept; kept &= kept - 1) {
      const uint32_t i = __ffs(kept) - 1;
      const float score = tile.score_at(i);
      visit(make_key(score, tile.token(i)), score);
    }
  }

  // Lists the tiles that the cut reaches, and returns their number.
  template <class OnSkipped>
  PF_DEVICE int list_from(const Cut& cut, OnSkipped on_skipped) {
    return list_.fill(
        block_, num_tiles(), [&](int index) { return reaches(cut, index); }, on_skipped);
  }

  // To combine the blocks' results takes as long as to load two tiles in each lane group.
  PF_DEVICE bool is_worth_splitting(int num_listed) const {
    return cluster_.has_others() && num_listed > 3 * num_lane_groups();
  }

  // Calls `visit(tile, min_score, is_active)` for the listed tiles. The cut keeps the tile's scores
  // from `min_score` up.
  template <class Loader, class Visit>
  PF_DEVICE void pass(const Loader& loader, const Cut& cut, int num_listed, bool is_split,
                      Visit visit) const {
    int first = 0, last = num_listed;
    if (is_split) {
      const int per_block = ceil_div<uint32_t>(num_listed, cluster_.size());
      first = cluster_.rank() * per_block;
      last = min(last, first + per_block);
    }

    list_.for_each(loader, first, last, [&](auto& tile, bool is_active) {
      if (must_sanitize(cut)) tile.sanitize(scale_);
      const float min_score = tile.min_score_for(cut);
      visit(tile, min_score, is_active);
    });
  }

  // Mostly, the comparison with `min_score` already drops NaN and all that sanitising would mask.
  PF_DEVICE bool must_sanitize(const Cut& cut) const {
    return best_score() == scale_.largest() || cut.score <= scale_.masked();
  }

  // These two act on the block, or after a split pass on the cluster.
  PF_DEVICE void sync(bool is_split) const {
    if (is_split) return cluster_.sync();
    __syncthreads();
  }

  template <class T, class Op>
  PF_DEVICE T reduce(bool is_split, T value, Op op) {
    value = block_.reduce(value, op);
    return is_split ? cluster_.reduce(value, op) : value;
  }

  const TileList list_;

 private:
  template <class Visit>
  PF_DEVICE void visit_kept(const Cut& cut, int num_listed, bool is_split, Visit visit) const {
    pass(loader_, cut, num_listed, is_split,
         [&](const Tile& tile, float min_score, bool is_active) {
           uint32_t kept = 0;
           PF_UNROLL
           for (int i = 0; i < kPerLane; ++i) kept |= tile.scores[i] >= min_score ? 1u << i : 0;
           visit(tile, is_active ? kept : 0, is_active);
         });
  }
};

}  // namespace pf
