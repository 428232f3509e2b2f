// Selection without sorting the row: find the token at which a count or a mass reaches a target.
//
// A pass collects the tokens in a window of keys. If they fit the candidates, they are sorted. If
// not, a histogram shrinks the window. The first window comes from the tile summaries, so for small
// k one pass over about k tiles is enough.
#pragma once

#include "sampling/gpu/candidates.cuh"
#include "sampling/gpu/shortlist.cuh"
#include "sampling/gpu/tile_row.cuh"

namespace pf {

// Up to this k, the summaries alone point to about k tiles that hold the best tokens.
constexpr int kMaxSmallK = 200;

// And up to this k, those tiles seldom hold more than `Candidates::kFew` tokens as good.
constexpr int kMaxFewK = 64;

template <RowKind kKind>
class SelectingRow : public TileRow<kKind> {
  using Base = TileRow<kKind>;
  using Base::best_tile_, Base::block_, Base::cluster_, Base::scores_, Base::weights_;
  static constexpr int kCapacity = Candidates::kCapacity;
  static_assert(kCapacity <= Shortlist::kMaxSize);

  static constexpr size_t kBaseOffset = sizeof(RowPreamble) + sizeof(Candidates::Storage);

 public:
  using Base::num_tiles, Base::upper_key;

  // Few rows want many threads each; many rows want to be resident at once.
  static LaunchShape launch_shape(const Scores& scores, int64_t blocks) {
    const int64_t per_sm = ceil_div(blocks, runtime::sm_count());
    const int threads = per_sm <= 1 ? kMaxRowThreads : 256;
    return {blocks, min(threads, round_up(scores.num_tiles() * kTileLanes, kWarpSize)),
            kBaseOffset + Base::shared_bytes(scores)};
  }

  PF_DEVICE SelectingRow(const Scores& scores, RowPlace place)
      : Base(scores, place, shared_memory() + kBaseOffset),
        candidates_(reinterpret_cast<Candidates::Storage*>(shared_memory() + sizeof(RowPreamble))) {
  }

  PF_DEVICE Key kth_best(int k, Key bottom) {
    __syncthreads();
    if (sort_few_best(k, bottom, false)) return candidates_.keys()[k - 1];
    return select(ByCount{}, k, max(guess_floor(k), bottom), bottom, 0).token;
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    __syncthreads();
    return select(ByMass{weights_}, limit, max(floor_from_hands(64), bottom()), bottom(), 0);
  }

  // Returns `finish(row)`, for a shortlist if the best k tokens fit one. Whether they do depends on
  // the row alone. Only the first warp is sure to get the result.
  template <class Finish>
  PF_DEVICE auto within_best(int k, Finish finish) {
    if (0 < k && k <= kCapacity) {
      if (const int size = sort_best(k, best_tile_, bottom(), weights_.linear);
          0 < size && size <= kCapacity) {
        decltype(finish(*this)) result{};
        Shortlist sorted = shortlist(size);
        if (warp_idx() == 0) result = finish(sorted);
        return result;
      }
    }
    return finish(*this);
  }

  // The same by the shortest way, straight after `open`. Returns false if that is not enough.
  template <class Finish, class Result>
  PF_DEVICE bool within_few(int k, Finish finish, Result& result) {
    const int size = sort_few_best(k, bottom(), weights_.linear);
    if (!size) return false;
    Shortlist sorted = shortlist(size);
    if (warp_idx() == 0) result = finish(sorted);
    return true;
  }

  // As many at a time as can be sorted. Each round takes what lies behind the last.
  template <class Emit>
  PF_DEVICE void for_best(int count, Emit emit) {
    constexpr int kUsualRanks = 32;  // that `count_from` may then find here
    PF_UNROLL_BY(1)
    for (int done = 0; done < count; done += kCapacity) {
      const int wanted = min(count - done, +kCapacity);
      const Key high = done ? candidates_.keys()[kCapacity - 1] - 1 : best_tile_;
      const int k = max(done + wanted, +kUsualRanks);
      __syncthreads();
      int size = sort_few_best(k, kKeepAll, false);
      if (!size) size = sort_best(k, high, kKeepAll, false, done);
      num_sorted_ = count <= kCapacity ? size : 0;
      for_each_spread(thread_idx(), cluster_.rank() ? 0 : min(size, wanted), num_threads(),
                      [&](int rank) {
                        const Key key = candidates_.keys()[rank];
                        if (token_of(key) < static_cast<uint32_t>(scores_.vocab))
                          emit(done + rank, key);
                      });
    }
  }

  // A drawn token is mostly among the best that were just sorted.
  PF_DEVICE int count_from(Key cut) {
    const Key* sorted = candidates_.keys();
    if (!num_sorted_ || sorted[num_sorted_ - 1] >= cut) return Base::count_from(cut);
    return warp_search(num_sorted_,
                       [&](int count) { return count == 0 || sorted[count - 1] >= cut; });
  }

 private:
  struct ByCount {
    PF_DEVICE uint32_t operator()(float) const { return 1; }
  };

  struct ByMass {
    Weights weights;
    PF_DEVICE Mass operator()(float score) const { return to_mass(weights(score)); }
  };

  // The last key that is not masked.
  PF_DEVICE Key bottom() const { return first_key(weights_.linear ? 0.0f : -kInfinity) + 1; }

  PF_DEVICE Shortlist shortlist(int size) {
    return {block_, candidates_.keys(), candidates_.spare(), size, weights_, this->preamble().bits};
  }

  // Sorts the best k tokens and some more, if they are few. Returns their number, or else 0. A
  // barrier must have passed since the candidates were last read.
  PF_DEVICE int sort_few_best(int k, Key bottom, bool with_ties) {
    if (k > kMaxFewK) return 0;
    uint32_t* num_listed = &this->header_->num_listed;
    if (thread_idx() == 0) *num_listed = 0;
    const Key floor = floor_from_hands(k);
    if (floor == kKeepAll) return 0;

    candidates_.clear();
    this->for_few_tiles_from(max(with_ties ? last_key(score_of(floor)) : floor, bottom), num_listed,
                             [&](const Tile& tile, uint32_t kept, bool) {
                               if (!kept || !candidates_.reserve(__popc(kept))) return;
                               Base::for_each_key(tile, kept,
                                                  [&](Key key, float) { candidates_.add(key); });
                             });
    __syncthreads();
    const int size = candidates_.count();
    if (size < k || size > Candidates::kFew) return 0;
    candidates_.sort_few(size);
    return size;
  }

  // Sorts the best k tokens, and perhaps some more, but for the `skipped` ones over `high`.
  // Returns their number, which only ties can push past the capacity.
  PF_DEVICE int sort_best(int k, Key high, Key bottom, bool with_ties, int skipped = 0) {
    const auto widened = [&](Key cut) {
      return max(with_ties ? last_key(score_of(cut)) : cut, bottom);
    };

    // The guess nearly always holds k tokens, and seldom too many.
    Key low = widened(guess_floor(k));
    PF_UNROLL_BY(1)
    for (bool is_guess = true;; is_guess = false) {
      const int size = collect(low, high, [](Key, float) {}, [](bool) {});
      const bool fits = size <= kCapacity && (!is_guess || skipped + size >= k || low == bottom);
      if (fits) sort(size, low, high);
      if (fits || !is_guess) return size;
      low = widened(select(ByCount{}, k, low, bottom, skipped + kCapacity).token);
    }
  }

  PF_DEVICE Key guess_floor(int k) {
    __syncthreads();
    return k <= kMaxSmallK ? floor_from_hands(k) : floor_from_runs(k);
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
    const auto floor_at = [&](bool shared, int count) {
      this->sync(shared);
      const int bin = histogram.locate<uint32_t>(block_, cluster_, shared, count).bin;
      if (shared) cluster_.stop_reading();
      return bin < 0 ? last_key(far) : bins.lowest(bin);
    };

    histogram.clear();
    __syncthreads();
    for_each_spread(thread_idx(), num_tiles(), num_threads(),
                    [&](int tile) { tally(this->best_of(tile)); });
    const Key tile_floor = floor_at(false, k / 3);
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
    return floor_at(shared, k);
  }

  // A key with k tokens at or above it. Deal the tiles into hands:
  // each holds a token as good as its best tile, so the k-th best hand will do.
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

  // Tries [guess, best] first, and then lower windows down to `bottom`. With `enough`, it settles
  // for any floor whose measure is from `target` to that.
  template <class Measure>
  PF_DEVICE Boundary select(Measure measure, Mass target, Key guess, Key bottom, Mass enough) {
    using Amount = decltype(measure(0));
    constexpr int kMaxPasses = 5 + ceil_div(64, kBinBits);
    Histogram& histogram = this->borrow_histogram();
    Key low = guess, high = best_tile_;
    Mass above = 0;  // the measure of the keys over `high`
    bool is_fresh = true;

    PF_UNROLL_BY(1)
    for (int pass = 0; pass < kMaxPasses && low <= high; ++pass) {
      const Bins bins(low, high, is_fresh && !weights_.linear);
      Histogram::Found found;
      __syncthreads();
      histogram.clear();
      const int size = collect(
          low, high,
          [&](Key key, float score) { histogram.add(bins.of(key, score), measure(score)); },
          [&](bool shared) {
            found = histogram.locate<Amount>(block_, cluster_, shared, target - above);
          });

      is_fresh = found.bin < 0;
      if (found.bin < 0) {
        above += found.through;
        high = low - 1;
        low = lower_floor(low, bottom);
      } else if (above + found.through <= enough) {
        return {bins.lowest(found.bin), 0};
      } else if (size > kCapacity) {
        above += found.before;
        high = bins.highest(found.bin);
        low = bins.lowest(found.bin);
      } else {
        sort(size, low, high);
        if (sizeof(Amount) < sizeof(Mass))
          return {candidates_.keys()[target - above - 1], target - 1};
        Shortlist sorted = shortlist(size);
        const Boundary reached = block_.broadcast(
            warp_idx() == 0 ? sorted.boundary(target - above) : Boundary{}, thread_idx() == 0);
        return {reached.token, above + reached.ahead};
      }
    }
    return {kNoKey, above};
  }

  // Gathers the tokens in [low, high], in no order, and calls `tally(key, score)` for each.
  // Then `read_tallies(shared)` may read those of other blocks. Returns their number, or more than
  // fit.
  template <class Tally, class ReadTallies>
  PF_DEVICE int collect(Key low, Key high, Tally tally, ReadTallies read_tallies) {
    __syncthreads();
    candidates_.clear();
    const bool shared = this->for_each_tile_from(low, [&](const Tile& tile, uint32_t kept, bool) {
      if (kept && high != best_tile_) {
        const Cut ahead(high + 1);
        PF_UNROLL
        for (int i = 0; i < kPerLane; ++i)
          kept &= ahead.keeps(tile.scores[i], tile.token(i)) ? ~(1u << i) : ~0u;
      }
      if (!kept) return;
      const bool has_room = candidates_.reserve(__popc(kept));
      Base::for_each_key(tile, kept, [&](Key key, float score) {
        tally(key, score);
        if (has_room) candidates_.add(key);
      });
    });

    this->sync(shared);
    const int size = shared ? candidates_.merge(cluster_) : candidates_.count();
    read_tallies(shared);
    if (shared) cluster_.stop_reading();
    return size;
  }

  PF_DEVICE void sort(int size, Key low, Key high) {
    if (size <= Candidates::kFew) return candidates_.sort_few(size);
    candidates_.sort_many(size, block_, this->borrow_histogram(),
                          Bins(low, high, !weights_.linear));
  }

  Candidates candidates_;
  int num_sorted_ = 0;  // by `for_best`
};

}  // namespace pf
