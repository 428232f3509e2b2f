// Once a row is narrowed to a cut, each tile's `weight` is that of its tokens that the cut keeps,
// relative to the row's best token. A draw is then inverse transform sampling on two levels: one
// random number picks a tile from the prefix sum of those weights, and a second picks a token in
// it. So a draw loads a single tile.
#pragma once

#include "sampling/gpu/row_passes.cuh"

namespace pf {

template <RowKind kKind>
class RowDraws : public RowPasses<kKind> {
  using Base = RowPasses<kKind>;

 public:
  PF_DEVICE RowDraws(const Scores& scores, BlockCoord coord, char* shared)
      : Base(scores, coord, shared), sums_(&storage_->sums, this->num_tiles()) {}

  // A row that keeps everything needs no pass, since its summaries have only to be rescaled.
  PF_DEVICE Mass narrow(Key key) {
    if (key <= cut_ && has_sums_) return mass_;
    const bool from_summaries = key == kKeepAll && cut_ == kNoKey;
    if (key > cut_ && !from_summaries) {
      reweigh_tiles(
          Cut(key), loader_,
          [&](const Tile& tile, float min_score) { return weight_from(tile, min_score); },
          [](int) { return false; });
    }
    cut_ = max(cut_, key);
    return sum_tiles([&](TileSummary& tile) {
      if (from_summaries) tile.weight = tile.weight_under(weights_);
    });
  }

  // Draws come in batches, a warp for each draw, which takes no longer than one. So the first call
  // for a batch must be for its first draw.
  PF_DEVICE Key draw(int index) {
    static_assert(kMaxCandidates % kDrawBatch == 0);
    last_draw_ = index;
    if (index % kDrawBatch == 0) {
      if (thread_idx() == 0 && index == 0) storage_->lookahead.token = kNoKey;
      for (int own = index + warp_idx(); own < min(index + kDrawBatch, kMaxCandidates + 1);
           own += num_warps()) {
        const Key token = draw_in_warp(this->bits(2 * own));
        if (lane_idx() == 0) storage_->drawn[own] = token;
      }
      __syncthreads();
    }
    return storage_->drawn[index];
  }

  // The first draw, for a caller that needs no other. Only the first warp gets it.
  PF_DEVICE Key draw_alone() const {
    return warp_idx() == 0 ? draw_in_warp(this->bits(0)) : kNoKey;
  }

 protected:
  using Base::block_, Base::cluster_, Base::is_worth_splitting, Base::list_, Base::loader_,
      Base::scale_, Base::storage_, Base::tiles_, Base::weights_;

  static constexpr int kDrawBatch = 4;

  PF_DEVICE int last_draw() const { return last_draw_; }
  PF_DEVICE bool is_narrowed() const { return cut_ != kNoKey; }

  // Of what a narrowed row keeps.
  PF_DEVICE Mass mass() const { return mass_; }
  PF_DEVICE Mass mass_of(int tile) const { return to_mass(tiles_[tile].weight); }

  PF_DEVICE float weight_from(const Tile& tile, float min_score) const {
    return tile.weigh(weights_, [=](float score) { return score >= min_score; });
  }

  // Gives the tiles that the cut reaches the weight `weigh(tile, min_score)`. The others get 0,
  // unless `keeps_weight(index)`.
  template <class Loader, class Weigh, class KeepsWeight>
  PF_DEVICE void reweigh_tiles(const Cut& cut, const Loader& loader, Weigh weigh,
                               KeepsWeight keeps_weight) {
    const int num_listed = this->list_from(cut, [&](int index) {
      if (!keeps_weight(index)) tiles_[index].weight = 0;
    });
    this->pass(loader, cut, num_listed, is_worth_splitting(num_listed),
               [&](const auto& tile, float min_score, bool is_active) {
                 const float weight = weigh(tile, min_score);
                 if (is_active && tile_lane() == 0) tiles_[tile.index].weight = weight;
               });
    if (is_worth_splitting(num_listed)) return fetch_weights(num_listed);
    __syncthreads();
  }

  // Builds the prefix sum of the tiles' weights, each after `update(tile)`.
  template <class Update>
  PF_DEVICE Mass sum_tiles(Update update) {
    has_sums_ = true;
    mass_ = sums_.build(block_, [&](int index) {
      update(tiles_[index]);
      return to_mass(tiles_[index].weight);
    });
    return mass_;
  }

  // One warp calls this. The total mass must not be 0.
  PF_DEVICE int pick_tile(uint64_t random) const {
    return sums_.locate(multiply_high(random, mass_), [&](int tile) { return mass_of(tile); })
        .index;
  }

  // One warp calls this, and token i of a lane weighs `weigh(i, score)`. If the tokens have less
  // mass than `bound`, the rest of it is the chance of kNoKey.
  template <class WarpTile, class Weigh>
  PF_DEVICE Key pick_in_tile(const WarpTile& tile, uint64_t random, Mass bound, Weigh weigh) const {
    float scores[kPackSize];
    Mass ends[kPackSize], mass = 0;
    PF_UNROLL
    for (int i = 0; i < kPackSize; ++i) {
      scores[i] = scale_.sanitize(tile.scores[i]);
      mass += to_mass(weigh(i, scores[i]));
      ends[i] = mass;
    }
    const Prefix<Mass> prefix = warp_scan(mass);
    const Mass total = max(prefix.total, bound);
    const Mass target = multiply_high(random, total) - prefix.before;  // wraps in later lanes
    int offset = kPackSize - 1;
    float score = scores[offset];
    PF_UNROLL
    for (int i = kPackSize - 2; i >= 0; --i) {
      if (target < ends[i]) {
        offset = i;
        score = scores[i];
      }
    }
    return warp_reduce(target < mass ? make_key(score, tile.first_token + offset) : kNoKey, Max{});
  }

  // The histogram overwrites the prefix sum, so the row must be narrowed again before a draw.
  PF_DEVICE Histogram& borrow_histogram() {
    has_sums_ = false;
    return storage_->histogram;
  }

 private:
  // After a split pass, copies the weights of the listed tiles that other blocks weighed.
  PF_DEVICE void fetch_weights(int num_listed) {
    cluster_.sync();
    const uint32_t per_block = ceil_div<uint32_t>(num_listed, cluster_.size());
    for_each_spread(thread_idx(), num_listed, num_threads(), [&](uint32_t i) {
      float* weight = &tiles_[list_[i]].weight;
      const int rank = i / per_block;
      if (rank != cluster_.rank()) *weight = *cluster_.in(rank, weight);
    });
    cluster_.stop_reading();
  }

  PF_DEVICE Key draw_in_warp(Bits128 random) const {
    if (mass_ == 0) return kNoKey;
    const int index = pick_tile(random.low);
    const auto tile = loader_.load_by_warp(index);
    const Weights weights(scale_, tiles_[index].best);
    const Cut cut(cut_);
    return pick_in_tile(tile, random.high, 0, [&](int i, float score) {
      return cut.keeps(score, tile.first_token + i) ? weights(score) : 0.0f;
    });
  }

  const PrefixSum sums_;
  Key cut_ = kNoKey;  // that the row is narrowed to
  Mass mass_;
  int last_draw_;
  bool has_sums_ = false;
};

}  // namespace pf
