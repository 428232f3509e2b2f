// Guesses, mostly from the summaries alone, of how far down a row a selection must look.
#pragma once

#include "sampling/gpu/candidates.cuh"
#include "sampling/gpu/tile_row.cuh"

namespace pf {

// Up to this k, the summaries alone point to about k tiles that hold the best tokens.
constexpr int kMaxSmallK = 200;

// Where to look for the end of a nucleus, in turn. Only rounding can put it under the last.
struct NucleusFloors {
  Key first, second, sure;
};

template <RowKind kKind>
class RowFloors : public TileRow<kKind> {
  using Base = TileRow<kKind>;
  static constexpr size_t kBaseOffset = sizeof(RowPreamble) + sizeof(Candidates::Storage);

 public:
  using Base::num_tiles, Base::upper_key;

  PF_HD static size_t shared_bytes(const Scores& scores) {
    return kBaseOffset + Base::shared_bytes(scores);
  }

  PF_DEVICE RowFloors(const Scores& scores, RowPlace place)
      : Base(scores, place, shared_memory() + kBaseOffset),
        candidates_(reinterpret_cast<Candidates::Storage*>(shared_memory() + sizeof(RowPreamble))) {
  }

 protected:
  using Base::best_tile_, Base::block_, Base::cluster_, Base::weights_;

  // The last key that is not masked.
  PF_DEVICE Key bottom() const { return first_key(weights_.linear ? 0.0f : -kInfinity) + 1; }

  PF_DEVICE Key guess_floor(int k) {
    __syncthreads();
    return k <= kMaxSmallK ? floor_from_hands(k) : floor_from_runs(k);
  }

  // The tokens outside the nucleus weigh `spare` together. So at most n of them lie over spare / n,
  // and in a language model's row the nucleus mostly ends above that for an n of 1,000.
  PF_DEVICE NucleusFloors floors_of_nucleus(Mass limit) {
    const float spare = to_weight(this->mass() - limit) / weights_(this->best_score());
    const float share = spare / 1000;
    const Key sure = this->floor_at(spare / this->vocab());
    const bool is_flat = share > 0.125f, is_small = 2 * limit < this->mass();
    if (is_flat || is_small)
      return {floor_from_hands(64), is_flat ? sure : this->floor_at(share), sure};
    return {this->floor_at(share), this->floor_at(share / 8), sure};
  }

  // A row's best tokens crowd into few tiles, so the summaries alone give too low a floor for a
  // large k. Each run of the best tiles stands for its best token, and the k-th best run will do.
  PF_DEVICE Key floor_from_runs(int k) {
    const float best = this->best_score(), far = weights_.linear ? best * 0x1p-31f : best - 31;
    const Bins bins(last_key(far), first_key(best), !weights_.linear);
    Histogram& histogram = this->borrow_histogram();
    const auto tally = [&](float score) {
      if (score >= far) histogram.add(bins.of(last_key(score), score), 1u);
    };

    histogram.clear();
    __syncthreads();
    for_each_spread(thread_idx(), num_tiles(), num_threads(),
                    [&](int tile) { tally(this->best_of(tile)); });
    __syncthreads();

    // The best k tokens lie in up to 3k/4 tiles, but not in those far behind the first k/3.
    constexpr int kFarBins = 32;  // about 2 in logits
    const Pair<int, int> reached = histogram.locate_both(block_, k / 3, 3 * k / 4);
    const Key tile_floor = bins.lowest(min(reached.first + kFarBins, reached.second));
    histogram.clear();
    const bool shared =
        this->for_each_tile_from(tile_floor, [&](const Tile& tile, uint32_t, bool counts) {
          PF_UNROLL
          for (int run = 0; run < kRuns; ++run) {
            const float* scores = tile.scores + run * kRun;
            if (counts)
              tally(min(max(max(scores[0], scores[1]), max(scores[2], max(scores[3], -kInfinity))),
                        best));
          }
        });
    this->sync(shared);
    const int bin = histogram.locate<uint32_t>(block_, cluster_, shared, k).bin;
    if (shared) cluster_.stop_reading();
    return bin < 0 ? last_key(far) : bins.lowest(bin);
  }

  // A key with k tokens at or above it. Deal the tiles into hands:
  // each holds a token as good as its best tile, so the k-th best hand will do. A barrier must have
  // passed since the candidates were last read.
  PF_DEVICE Key floor_from_hands(int k) {
    if (k > num_tiles()) return kKeepAll;
    const int num_hands = min<int>(round_up<uint32_t>(k + k / 2, 32), +Candidates::kFew);
    Candidates::for_each_shared(num_hands, [&](int hand, int part, int lanes) {
      Key best = kNoKey;
      for_each_spread(hand + part * num_hands, num_tiles(), lanes * num_hands,
                      [&](int tile) { best = max(best, upper_key(tile)); });
      best = group_reduce(best, lanes, Max{});
      if (part == 0 && hand < num_hands) candidates_.keys()[hand] = best;
    });
    __syncthreads();
    Key floor = kNoKey;
    candidates_.for_each_ranked(num_hands, [&](Key key, int rank) {
      if (rank == k - 1) floor = key - (kTile - 1);
    });
    return block_.broadcast(floor, floor != kNoKey);
  }

  // A key with a token at or above it for each tile that is not masked.
  PF_DEVICE Key worst_tile() {
    Key inverted = ~best_tile_;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int tile) {
      if (upper_key(tile) >= bottom()) inverted = max(inverted, ~upper_key(tile));
    });
    return ~block_.reduce(inverted, Max{}) - (kTile - 1);
  }

  // The floor of the next window, when all from `low` up was too little.
  PF_DEVICE Key lower_floor(Key low, Key bottom) {
    if (const Key worst = worst_tile(); worst < low) return max(worst, bottom);
    const Key far = weights_.linear ? bottom : last_key(this->best_score() - 60);
    return far < low ? max(far, bottom) : bottom;
  }

  Candidates candidates_;
};

}  // namespace pf
