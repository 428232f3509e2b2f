// Selection without sorting the row: find the token at which a count or a mass reaches a target.
//
// A pass collects the tokens in a window of keys. If they fit the candidates, they are sorted. If
// not, a histogram shrinks the window. The first window comes from the tile summaries, so for small
// k one pass over about k tiles is enough.
#pragma once

#include "sampling/gpu/floors.cuh"
#include "sampling/gpu/shortlist.cuh"

namespace pf {

// Up to this k, a floor seldom keeps more than `Candidates::kFew` tokens.
constexpr int kMaxFewK = 64;

template <RowKind kKind>
class SelectingRow : public RowFloors<kKind> {
  using Base = RowFloors<kKind>;
  using Base::best_tile_, Base::block_, Base::candidates_, Base::cluster_, Base::scores_,
      Base::weights_;
  using Base::bottom, Base::floor_from_hands, Base::guess_floor, Base::lower_floor;
  static constexpr int kCapacity = Candidates::kCapacity;
  static_assert(kCapacity <= Shortlist::kMaxSize);

 public:
  using Base::Base;

  // Few rows want many threads each; many rows want to be resident at once.
  static LaunchShape launch_shape(const Scores& scores, int64_t blocks) {
    const int64_t per_sm = ceil_div(blocks, runtime::sm_count());
    const int threads = per_sm <= 1 ? kMaxRowThreads : 256;
    return {blocks, min(threads, round_up(scores.num_tiles() * kTileLanes, kWarpSize)),
            Base::shared_bytes(scores)};
  }

  PF_DEVICE Key kth_best(int k, Key bottom) {
    __syncthreads();
    if (sort_few_best(k, bottom, false)) return candidates_.keys()[k - 1];
    return select(ByCount{}, k, max(guess_floor(k), bottom), bottom, 0).token;
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    __syncthreads();
    const NucleusFloors floors = this->floors_of_nucleus(limit);
    return select(ByMass{weights_, floors}, limit, max(floors.first, bottom()), bottom(), 0);
  }

  // Returns `finish(*this)`. A server has edits ready for every row and uses few, so a row with
  // none gets a copy of the code that only loads.
  template <class Finish>
  PF_DEVICE auto specialized(Finish finish) {
    if (kKind != RowKind::kEdited || !this->loader().changes_nothing()) return finish(*this);
    this->loader().set_raw(true);
    const auto result = finish(*this);
    this->loader().set_raw(false);
    return result;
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
    PF_DEVICE Key floor_under(Key) const { return kNoKey; }
  };

  struct ByMass {
    Weights weights;
    NucleusFloors floors;
    PF_DEVICE Mass operator()(float score) const { return to_mass(weights(score)); }
    PF_DEVICE Key floor_under(Key low) const {
      return floors.second < low ? floors.second : floors.sure < low ? floors.sure : kNoKey;
    }
  };

  PF_DEVICE Shortlist shortlist(int size) {
    return {block_, candidates_.keys(), candidates_.spare(), size, weights_, this->preamble().bits};
  }

  // Sorts the best k tokens and some more, if they are few. Returns their number, or else 0. A
  // barrier must have passed since the candidates were last read.
  PF_DEVICE int sort_few_best(int k, Key bottom, bool with_ties) {
    if (k > kMaxFewK) return 0;
    uint32_t* num_listed = &this->header_->num_listed;
    if (thread_idx() == 0) *num_listed = 0;
    Key floor = floor_from_hands(k);
    if (floor == kKeepAll) return 0;

    // A server warms up on equal logits. If k tiles tie for the best, the first may be enough.
    if (score_of(floor) == this->best_score()) floor = best_tile_ - (kTile - 1);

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

    // For a large k, a lane of the best tiles keeps most of its tokens.
    const auto take = [&](const Tile& tile, uint32_t kept) {
      if (!candidates_.reserve(__popc(kept))) return;
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (kept >> i & 1) candidates_.add(make_key(tile.scores[i], tile.token(i)));
      }
    };

    // The guess nearly always holds k tokens, and seldom too many.
    Key low = widened(guess_floor(k));
    PF_UNROLL_BY(1)
    for (bool is_guess = true;; is_guess = false) {
      const int size = collect(low, high, take, [](bool) {});
      const bool fits = size <= kCapacity && (!is_guess || skipped + size >= k || low == bottom);
      if (fits) sort(size, low, high);
      if (fits || !is_guess) return size;
      low = widened(select(ByCount{}, k, low, bottom, skipped + kCapacity).token);
    }
  }

  // Tries [guess, best] first, and then lower windows down to `bottom`. With `enough`, it settles
  // for any floor whose measure is from `target` to that.
  template <class Measure>
  PF_DEVICE Boundary select(Measure measure, Mass target, Key guess, Key bottom, Mass enough) {
    using Amount = decltype(measure(0));
    constexpr int kMaxPasses = 7 + ceil_div(64, kBinBits);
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
          [&](const Tile& tile, uint32_t kept) {
            const bool has_room = candidates_.reserve(__popc(kept));
            Base::for_each_key(tile, kept, [&](Key key, float score) {
              histogram.add(bins.of(key, score), measure(score));
              if (has_room) candidates_.add(key);
            });
          },
          [&](bool shared) {
            found = histogram.locate<Amount>(block_, cluster_, shared, target - above);
          });

      is_fresh = found.bin < 0;
      if (found.bin < 0) {
        above += found.through;
        high = low - 1;
        low = max(lower_floor(low, bottom), measure.floor_under(low));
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

  // Has `take(tile, kept)` add the tokens in [low, high] to the candidates.
  // Then `read_tallies(shared)` may read those of other blocks. Returns their number, or more than
  // fit.
  template <class Take, class ReadTallies>
  PF_DEVICE int collect(Key low, Key high, Take take, ReadTallies read_tallies) {
    __syncthreads();
    candidates_.clear();
    const bool shared = this->for_each_tile_from(low, [&](const Tile& tile, uint32_t kept, bool) {
      if (kept && high != best_tile_) {
        const Cut ahead(high + 1);
        PF_UNROLL
        for (int i = 0; i < kPerLane; ++i)
          kept &= ahead.keeps(tile.scores[i], tile.token(i)) ? ~(1u << i) : ~0u;
      }
      if (kept) take(tile, kept);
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

  int num_sorted_ = 0;  // by `for_best`
};

// How many blocks of this shape may share each row. Waiting blocks hold whole SMs, which the edits'
// kernel needs, and so do a report's blocks.
template <class Kernel>
int cluster_for_rows(Kernel kernel, LaunchShape shape, const DrawParams& params) {
  const Scores& scores = params.scores;
  const int turns = ceil_div(scores.num_tiles() * kTileLanes, shape.threads);
  const int widest = scores.are_probs                                  ? 16
                     : scores.scratch.is_edited && scores.num_rows > 4 ? 4
                                                                       : 8;
  return widest_cluster(kernel, shape, scores.num_rows * (1 + (params.report != Report::kNothing)),
                        scores.scratch.tile_states ? 1 : min(turns, widest));
}

}  // namespace pf
