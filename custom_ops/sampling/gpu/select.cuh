// Selection without sorting the row: find the token at which a count or a mass reaches a target.
//
// A pass collects the tokens in a window of keys. If they fit a shortlist, comparing all pairs
// sorts them. If not, a histogram shrinks the window. The first window comes from the tile
// summaries, so for small k one pass over about k tiles is enough.
#pragma once

#include "common/launch.cuh"
#include "sampling/gpu/shortlist.cuh"
#include "sampling/gpu/tile_row.cuh"

namespace pf {

template <Source kSource>
class SelectingRow : public TileRow<kSource> {
  using Base = TileRow<kSource>;
  using Base::best_tile_, Base::block_, Base::header_, Base::scores_, Base::weights_;
  static constexpr int kCapacity = Shortlist::kCapacity, kBinBits = 9, kBins = 1 << kBinBits;

  struct alignas(16) Workspace {
    Key keys[kCapacity];
    union {
      Shortlist::Storage shortlist;
      uint32_t bins[2][kBins];  // low and high words: shared atomics are fast only at 32 bits
    };
    Key floor;
    uint32_t num_keys;
  };

 public:
  using Base::leads, Base::num_tiles, Base::upper_key;

  PF_HD static size_t shared_bytes(const Scores& scores, int threads) {
    return sizeof(Workspace) + Base::shared_bytes(scores, threads);
  }

  PF_DEVICE SelectingRow(const Scores& scores, int64_t row)
      : Base(scores, row, shared_memory() + sizeof(Workspace)) {}

  PF_DEVICE Key kth_best(int k, Key bottom) {
    return select(ByCount{}, k, max(guess_floor(k, bottom), bottom), bottom).token;
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    return select(ByMass{weights_}, limit, max(guess_floor(kCapacity / 4, bottom()), bottom()),
                  bottom());
  }

  // Returns `finish(row)`, for a shortlist if the best k tokens fit one. Whether they do depends on
  // the row alone. Unless kShared, only the first warp gets the result.
  template <bool kShared, class Finish>
  PF_DEVICE auto within_best(int k, Finish finish) {
    if (0 < k && k <= kCapacity) {
      if (const int size = sort_best(k, best_tile_, bottom(), weights_.linear);
          0 < size && size <= kCapacity) {
        decltype(finish(*this)) result{};
        Shortlist shortlist(workspace().shortlist, size, weights_, header_->bits);
        if (warp_idx() == 0) result = finish(shortlist);
        return kShared ? block_.broadcast(result, leads()) : result;
      }
    }
    return finish(*this);
  }

  // A shortlist at a time. Each takes what lies behind the last.
  template <class Emit>
  PF_DEVICE void for_best(int count, Emit emit) {
    const Key* sorted = workspace().shortlist.sorted;
    PF_UNROLL_BY(1)
    for (int done = 0; done < count; done += kCapacity) {
      const int wanted = min(count - done, +kCapacity);
      const int size = sort_best(done + wanted, done ? sorted[kCapacity - 1] - 1 : best_tile_,
                                 kKeepAll, false, done);
      for_each_spread(thread_idx(), min(size, wanted), num_threads(), [&](int rank) {
        if (token_of(sorted[rank]) < static_cast<uint32_t>(scores_.vocab))
          emit(done + rank, sorted[rank]);
      });
    }
  }

 private:
  struct ByCount {
    PF_DEVICE uint32_t operator()(Key) const { return 1; }
  };

  struct ByMass {
    Weights weights;
    PF_DEVICE Mass operator()(Key key) const { return weights.mass_of(key); }
  };

  PF_DEVICE static Workspace& workspace() { return *reinterpret_cast<Workspace*>(shared_memory()); }

  // The last key that is not masked.
  PF_DEVICE Key bottom() const { return first_key(weights_.linear ? 0.0f : -kInfinity) + 1; }

  // Sorts the best k tokens, and perhaps a few more, but for the `skipped` ones over `high`.
  // Returns their number, which only ties can push past the capacity.
  PF_DEVICE int sort_best(int k, Key high, Key bottom, bool with_ties, int skipped = 0) {
    const auto widened = [&](Key cut) {
      return max(with_ties ? last_key(score_of(cut)) : cut, bottom);
    };
    const Key guess = widened(guess_floor(k, bottom));
    int size = collect(guess, high, [](Key) {});
    if (size > kCapacity || (size < k - skipped && guess > bottom)) {
      size = collect(widened(max(select(ByCount{}, k, guess, bottom).token, bottom)), high,
                     [](Key) {});
    }
    if (size <= kCapacity) sort(size);
    return size;
  }

  // A key with k tokens at or above it, if k fits the shortlist. Deal the tiles into hands: each
  // holds a token as good as its best tile, so the k-th best hand will do. For larger k, guess.
  PF_DEVICE Key guess_floor(int k, Key bottom) {
    if (k > min(num_tiles(), +kCapacity))
      return num_tiles() > kCapacity ? worst_tile(bottom) : kKeepAll;

    const int num_hands = min(min(round_up<uint32_t>(2 * k, 32), uint32_t{kCapacity}),
                              static_cast<uint32_t>(num_tiles()));
    __syncthreads();
    for_each_shared(num_hands, [&](int hand, int part, int lanes) {
      Key best = kNoKey;
      for_each_spread(hand + part * num_hands, num_tiles(), lanes * num_hands,
                      [&](int tile) { best = max(best, upper_key(tile)); });
      best = group_reduce(best, lanes, Max{});
      if (part == 0 && hand < num_hands) workspace().keys[hand] = best;
    });
    __syncthreads();
    for_each_ranked(num_hands, [&](Key key, int rank) {
      if (rank == k - 1) workspace().floor = key - (kTile - 1);
    });
    __syncthreads();
    return workspace().floor;
  }

  PF_DEVICE Key worst_tile(Key bottom) {
    Key inverted = ~best_tile_;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int tile) {
      if (upper_key(tile) >= bottom) inverted = max(inverted, ~upper_key(tile));
    });
    return ~block_.reduce(inverted, Max{}) - (kTile - 1);
  }

  // Tries [guess, best] first, and then what is left down to `bottom`. It borrows the running sum
  // of the tiles, so a draw must narrow again.
  template <class Measure>
  PF_DEVICE Boundary select(Measure measure, Mass target, Key guess, Key bottom) {
    constexpr bool kWide = sizeof(measure(0)) > sizeof(uint32_t);
    constexpr int kMaxPasses = 2 + ceil_div(64, kBinBits);
    auto& bins = workspace().bins;
    const auto bin_mass = [&](int bin) {
      return (kWide ? Mass{bins[1][bin]} << 32 : 0) | bins[0][bin];
    };
    const RunningSum sums(&header_->sums, kBins);
    Key low = guess, high = best_tile_;
    Mass above = 0;  // the measure of the keys over `high`
    this->summed_ = false;

    PF_UNROLL_BY(1)
    for (int pass = 0; pass < kMaxPasses && low <= high; ++pass) {
      const int shift = max(64 - __clzll(high - low) - kBinBits, 0);
      __syncthreads();
      for_each_spread(thread_idx(), kBins, num_threads(),
                      [&](int bin) { bins[0][bin] = bins[1][bin] = 0; });
      const int size = collect(low, high, [&](Key key) {
        const uint32_t bin = (high - key) >> shift;
        const Mass amount = measure(key);
        const uint32_t low_word = amount, sum = atomicAdd(&bins[0][bin], low_word) + low_word;
        if (kWide) atomicAdd(&bins[1][bin], static_cast<uint32_t>(amount >> 32) + (sum < low_word));
      });

      if (const Mass total = sums.build(block_, bin_mass); above + total < target) {
        above += total;
        high = low - 1;
        low = bottom;
      } else if (size > kCapacity) {
        const RunningSum::Found found = sums.locate(target - above - 1, bin_mass);
        above += found.before;
        high -= Key(found.index) << shift;
        low = high - min(high - low, (Key{1} << shift) - 1);
      } else {
        sort(size);
        if (!kWide) return {workspace().shortlist.sorted[target - above - 1], target - 1};
        Boundary reached{};
        if (warp_idx() == 0) {
          Shortlist shortlist(workspace().shortlist, size, weights_, nullptr);
          shortlist.narrow(kKeepAll);
          reached = shortlist.boundary(target - above);
        }
        return block_.broadcast(Boundary{reached.token, above + reached.ahead}, leads());
      }
    }
    return {kNoKey, above};
  }

  // Gathers the tokens in [low, high], in no order. Returns their number, or more than fit.
  template <class Visit>
  PF_DEVICE int collect(Key low, Key high, Visit also) {
    Workspace& shared = workspace();
    __syncthreads();
    if (leads()) shared.num_keys = 0;
    uint32_t slot = 0;
    this->for_each_tile_from(low, [&](const Tile& tile, uint32_t kept) {
      if (kept && high != best_tile_) {
        const Cut ahead(high + 1);
        PF_UNROLL
        for (int i = 0; i < kPerLane; ++i)
          kept &= ahead.keeps(tile.scores[i], tile.token(i)) ? ~(1u << i) : ~0u;
      }
      if (!kept) return;
      if (slot <= kCapacity) slot = atomicAdd(&shared.num_keys, __popc(kept));
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        const Key key = make_key(tile.scores[i], tile.token(i));
        if (kept >> i & 1) also(key);
        if (kept >> i & 1 && slot < kCapacity) shared.keys[slot] = key;
        slot += kept >> i & 1;
      }
    });
    __syncthreads();
    return shared.num_keys;
  }

  PF_DEVICE static void sort(int size) {
    for_each_ranked(size, [](Key key, int rank) { workspace().shortlist.sorted[rank] = key; });
    __syncthreads();
  }

  // Calls `visit(item, part, lanes)` in whole warps, with as many lanes on each item as there are.
  template <class Visit>
  PF_DEVICE static void for_each_shared(int size, Visit visit) {
    const int shift = 8 * size <= num_threads()   ? 3
                      : 4 * size <= num_threads() ? 2
                                                  : 2 * size <= num_threads();
    for_each_spread(warp_idx() * kWarpSize, size << shift, num_threads(), [&](int first) {
      visit((first + lane_idx()) >> shift, lane_idx() & ((1 << shift) - 1), 1 << shift);
    });
  }

  // Calls `visit(key, rank)` once for each of the first `size` gathered keys.
  template <class Visit>
  PF_DEVICE static void for_each_ranked(int size, Visit visit) {
    struct alignas(16) Four {
      Key at[4];
    };
    const Key* keys = workspace().keys;
    for_each_shared(size, [&](int slot, int part, int lanes) {
      const Key key = keys[min(slot, size - 1)];
      uint32_t rank = 0;
      PF_UNROLL_BY(2)
      for (int four = part; four < size >> 2; four += lanes) {
        const Four others = reinterpret_cast<const Four*>(keys)[four];
        PF_UNROLL
        for (const Key other : others.at) rank += other > key;
      }
      for_each_spread((size & ~3) + part, size, lanes,
                      [&](int other) { rank += keys[other] > key; });
      rank = group_reduce(rank, lanes, Sum{});
      if (part == 0 && slot < size) visit(key, rank);
    });
  }
};

// One block finishes a row. Few rows want many threads each; many rows want to be resident at once.
inline LaunchShape row_launch_shape(const Scores& scores, int64_t blocks) {
  const int64_t per_sm = ceil_div(blocks, runtime::sm_count());
  int threads = per_sm <= 1 ? kMaxRowThreads : per_sm <= 2 ? 256 : 128;

  threads = min(threads, round_up(scores.num_tiles() * kTileLanes, kWarpSize));
  using Row = SelectingRow<Source::kAny>;
  while (Row::shared_bytes(scores, threads) > kMaxSharedBytes) threads -= kWarpSize;
  return {blocks, threads, Row::shared_bytes(scores, threads)};
}

}  // namespace pf
