// Finds the token at which a count or a mass, summed from the best token down, reaches a target.
// That token is never above the window of keys [low, high], and the sum over the keys above the
// window is known. Each pass collects the window's tokens, and builds their histogram:
//
//   - If they fall short of the target, the window moves down.
//   - If they are too many to sort, the window shrinks to the bin that reaches the target.
//   - Otherwise they are sorted, and the token is among them.
//
// This is bucket selection, as in Alabi, Blanchard, Gordon and Steinbach, "Fast k-selection
// algorithms for graphics processing units" (2012). The first window comes from lower_bounds.cuh,
// so a small k mostly needs one pass over about k tiles, and no histogram.
#pragma once

#include "sampling/gpu/lower_bounds.cuh"
#include "sampling/gpu/shortlist.cuh"

namespace pf {

// Up to this k, a lower bound seldom keeps more tokens than a rank sort takes.
constexpr int kMaxFewK = 64;

template <RowKind kKind>
class SelectingRow : public LowerBounds<kKind> {
  using Base = LowerBounds<kKind>;
  using Base::block_, Base::buffer_, Base::cluster_, Base::scores_, Base::top_key_, Base::weights_;
  using Base::bottom, Base::bound_from_tile_groups, Base::guess_bound, Base::next_bound;
  static constexpr int kCapacity = SortBuffer::kCapacity;
  static_assert(kCapacity <= Shortlist::kMaxSize);

 public:
  using Base::Base;

  // Few rows want many threads each, and many rows want to be resident at once. But a batch waits
  // for its longest pass, and then a few waves of wide blocks end sooner.
  static LaunchShape launch_shape(const Scores& scores, int64_t blocks,
                                  bool has_long_passes = false) {
    const int64_t per_sm = ceil_div(blocks, runtime::sm_count());
    const int threads = per_sm <= (has_long_passes ? 4 : 1) ? kMaxRowThreads : 256;
    return {blocks, min(threads, round_up(scores.num_tiles() * kTileLanes, kWarpSize)),
            Base::shared_bytes(scores)};
  }

  PF_DEVICE Key kth_best(int k, Key bottom) {
    __syncthreads();
    num_sorted_ = 0;
    if (sort_few_best(k, bottom, false)) return buffer_.keys()[k - 1];
    return select(ByCount{}, k, max(guess_bound(k), bottom), bottom, 0).token;
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    __syncthreads();
    const NucleusBounds bounds = this->nucleus_bounds(limit);
    if (bounds.few != kNoKey) {
      if (thread_idx() == 0) this->storage_->num_listed = 0;
      __syncthreads();
      num_sorted_ = sort_few_from(max(bounds.few, bottom()), 1);
      const Boundary reached = num_sorted_ ? boundary_in_sorted(num_sorted_, limit) : Boundary{};
      if (reached.token != kNoKey) return reached;
      num_sorted_ = 0;
    }
    return select(ByMass{weights_, bounds}, limit, max(bounds.first, bottom()), bottom(), 0);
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
      if (const int size = sort_best(k, top_key_, bottom(), weights_.are_probs);
          0 < size && size <= kCapacity) {
        decltype(finish(*this)) result{};
        num_sorted_ = size;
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
    const int size = sort_few_best(k, bottom(), weights_.are_probs);
    if (!size) return false;
    Shortlist sorted = shortlist(size);
    if (warp_idx() == 0) result = finish(sorted);
    return true;
  }

  // Each round sorts as many as the buffer holds, from behind the last key of the round before.
  template <class Emit>
  PF_DEVICE void for_best(int count, Emit emit, int skipped = 0) {
    constexpr int kMinSorted = 32;  // so that `count_from` mostly finds its cut here
    PF_UNROLL_BY(1)
    for (int done = skipped; done < count; done += kCapacity) {
      int size = num_sorted_;
      if (done || size < count) {
        const Key high = !done             ? top_key_
                         : done == skipped ? kth_best(done, kKeepAll) - 1
                                           : buffer_.keys()[kCapacity - 1] - 1;
        const int k = max(min(count, done + kCapacity), +kMinSorted);
        __syncthreads();
        size = done ? 0 : sort_few_best(k, kKeepAll, false);
        if (!size) size = sort_best(k, high, kKeepAll, false, done);
        num_sorted_ = !done && count <= kCapacity ? size : 0;
      }
      this->for_range(0, min(size, count - done), [&](int rank) {
        const Key key = buffer_.keys()[rank];
        if (token_of(key) < static_cast<uint32_t>(scores_.vocab)) emit(done + rank, key);
      });
    }
  }

  // A cut is mostly among the best that were just sorted.
  PF_DEVICE int count_from(Key cut) {
    const Key* sorted = buffer_.keys();
    if (!num_sorted_ || sorted[num_sorted_ - 1] > cut) return Base::count_from(cut);
    return warp_search(num_sorted_ + 1,
                       [&](int count) { return count == 0 || sorted[count - 1] >= cut; });
  }

 private:
  struct ByCount {
    PF_DEVICE uint32_t operator()(float) const { return 1; }
    PF_DEVICE Key bound_under(Key) const { return kNoKey; }
  };

  struct ByMass {
    Weights weights;
    NucleusBounds bounds;
    PF_DEVICE Mass operator()(float score) const { return to_mass(weights(score)); }
    PF_DEVICE Key bound_under(Key low) const {
      return bounds.second < low ? bounds.second : bounds.safe < low ? bounds.safe : kNoKey;
    }
  };

  PF_DEVICE Shortlist shortlist(int size) {
    return {block_, buffer_.keys(), buffer_.back(), size, weights_, this->header().bits};
  }

  PF_DEVICE Boundary boundary_in_sorted(int size, Mass limit) {
    Shortlist sorted = shortlist(size);
    return block_.broadcast(warp_idx() == 0 ? sorted.boundary(limit) : Boundary{},
                            thread_idx() == 0);
  }

  // Sorts the best k tokens and some more, if they are few. Returns their number, or else 0. A
  // barrier must have passed since the buffer was last read.
  PF_DEVICE int sort_few_best(int k, Key bottom, bool with_ties) {
    if (k > kMaxFewK) return 0;
    if (thread_idx() == 0) this->storage_->num_listed = 0;
    Key bound = bound_from_tile_groups(k);
    if (bound == kKeepAll) return 0;

    // A server warms up on equal logits. If k tiles tie for the best, the first may be enough.
    if (score_of(bound) == this->best_score()) bound = top_key_ - (kTile - 1);
    return sort_few_from(max(with_ties ? last_key(score_of(bound)) : bound, bottom), k);
  }

  // Sorts the tokens that a cut keeps, if they are few but at least k. Returns their number, or
  // else 0. A barrier must have passed since `num_listed` was set to 0.
  PF_DEVICE int sort_few_from(Key cut, int k) {
    buffer_.clear();
    this->for_few_tiles_from(
        cut, &this->storage_->num_listed, [&](const Tile& tile, uint32_t kept, bool) {
          if (!kept || !buffer_.reserve(__popc(kept))) return;
          Base::for_each_key(tile, kept, [&](Key key, float) { buffer_.add(key); });
        });
    __syncthreads();
    const int size = buffer_.count();
    if (size < k || size > SortBuffer::kMaxRankSort) return 0;
    buffer_.rank_sort(size);
    return size;
  }

  // Sorts the best k tokens and perhaps some more, leaving out the `skipped` ones over `high`.
  // Returns their number. Only ties can push it past the capacity, and then nothing is sorted.
  PF_DEVICE int sort_best(int k, Key high, Key bottom, bool with_ties, int skipped = 0) {
    const auto extend_to_ties = [&](Key cut) {
      return max(with_ties ? last_key(score_of(cut)) : cut, bottom);
    };

    // For a large k, a lane of the best tiles keeps most of its tokens.
    const auto take = [&](const Tile& tile, uint32_t kept) {
      if (!buffer_.reserve(__popc(kept))) return;
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (kept >> i & 1) buffer_.add(make_key(tile.scores[i], tile.token(i)));
      }
    };

    // The guess nearly always holds k tokens, and seldom too many.
    Key low = extend_to_ties(guess_bound(k));
    PF_UNROLL_BY(1)
    for (bool is_guess = true;; is_guess = false) {
      const int size = collect(low, high, take, [](bool) {});
      const bool fits = size <= kCapacity && (!is_guess || skipped + size >= k || low == bottom);
      if (fits) sort(size, low, high);
      if (fits || !is_guess) return size;
      low = extend_to_ties(select(ByCount{}, k, low, bottom, skipped + kCapacity).token);
    }
  }

  // Tries [guess, best] first, and then lower windows down to `bottom`. Unless `max_measure` is 0,
  // it settles for any cut that keeps from `target` to that much.
  template <class Measure>
  PF_DEVICE Boundary select(Measure measure, Mass target, Key guess, Key bottom, Mass max_measure) {
    using Amount = decltype(measure(0));
    constexpr int kMaxPasses = 7 + ceil_div(64, kBinBits);
    Histogram& histogram = this->borrow_histogram();
    Key low = guess, high = top_key_;
    Mass above = 0;  // the measure of the keys over `high`
    bool is_new_window = true;

    PF_UNROLL_BY(1)
    for (int pass = 0; pass < kMaxPasses && low <= high; ++pass) {
      const Bins bins(low, high, is_new_window && !weights_.are_probs);
      Histogram::Found found;
      __syncthreads();
      histogram.clear();
      const int size = collect(
          low, high,
          [&](const Tile& tile, uint32_t kept) {
            const bool has_room = buffer_.reserve(__popc(kept));
            Base::for_each_key(tile, kept, [&](Key key, float score) {
              histogram.add(bins.of(key, score), measure(score));
              if (has_room) buffer_.add(key);
            });
          },
          [&](bool is_split) {
            found = histogram.locate<Amount>(block_, cluster_, is_split, target - above);
          });

      is_new_window = found.bin < 0;
      if (found.bin < 0) {
        above += found.through;
        high = low - 1;
        low = max(next_bound(low, bottom), measure.bound_under(low));
      } else if (above + found.through <= max_measure) {
        return {bins.lowest(found.bin), 0};
      } else if (size > kCapacity) {
        above += found.before;
        high = bins.highest(found.bin);
        low = bins.lowest(found.bin);
      } else {
        sort(size, low, high);
        if (sizeof(Amount) < sizeof(Mass))  // a count
          return {buffer_.keys()[target - above - 1], target - 1};
        num_sorted_ = high == top_key_ ? size : 0;
        const Boundary reached = boundary_in_sorted(size, target - above);
        return {reached.token, above + reached.ahead};
      }
    }
    return {kNoKey, above};
  }

  // Has `take(tile, kept)` add the tokens in [low, high] to the buffer, and returns their number,
  // or any number over the capacity. `read_others(is_split)` runs while the shared memory of the
  // cluster's other blocks may be read.
  template <class Take, class ReadOthers>
  PF_DEVICE int collect(Key low, Key high, Take take, ReadOthers read_others) {
    __syncthreads();
    buffer_.clear();
    const bool is_split = this->for_each_tile_from(low, [&](const Tile& tile, uint32_t kept, bool) {
      if (kept && high != top_key_) {
        const Cut ahead(high + 1);
        PF_UNROLL
        for (int i = 0; i < kPerLane; ++i)
          kept &= ahead.keeps(tile.scores[i], tile.token(i)) ? ~(1u << i) : ~0u;
      }
      if (kept) take(tile, kept);
    });

    this->sync(is_split);
    const int size = is_split ? buffer_.merge(cluster_) : buffer_.count();
    read_others(is_split);
    if (is_split) cluster_.stop_reading();
    return size;
  }

  PF_DEVICE void sort(int size, Key low, Key high) {
    if (size <= SortBuffer::kMaxRankSort) return buffer_.rank_sort(size);
    buffer_.bucket_sort(size, block_, this->borrow_histogram(),
                        Bins(low, high, !weights_.are_probs));
  }

  int num_sorted_ = 0;  // in the buffer, from the best token on
};

// How many blocks of this shape may share each row. Waiting blocks hold whole SMs, which the edits'
// kernel needs, and so do a report's blocks.
template <class Kernel>
int cluster_for_rows(Kernel kernel, LaunchShape shape, const DrawParams& params) {
  const Scores& scores = params.scores;
  const int steps = ceil_div(scores.num_tiles() * kTileLanes, shape.threads);
  const int widest = scores.are_probs                                        ? 16
                     : scores.num_rows > (scores.scratch.is_edited ? 4 : 16) ? 4
                                                                             : 8;
  return widest_cluster(kernel, shape,
                        scores.num_rows * (1 + params.reports() + params.finds_kept()),
                        scores.scratch.tile_states ? 1 : min(steps, widest));
}

}  // namespace pf
