// Selection without sorting: find the token at which a running count or mass reaches a target.
//
// A pass visits the tokens in a window of keys. If they fit a shortlist, comparing all pairs ends
// the search. If not, a histogram shrinks the window a thousandfold. The first window comes from
// the tile summaries, so that for small k one pass over about k tiles is enough.
#pragma once

#include "common/launch.cuh"
#include "sampling/proposal.cuh"

namespace pf {

class SelectingRow : public Proposal {
 public:
  static constexpr int kShortlist = 256, kBinBits = 10, kBins = 1 << kBinBits;

  struct alignas(16) Workspace {
    Key keys[kShortlist];
    uint32_t bins[2][kBins];  // low and high words: shared atomics are fast only at 32 bits
    uint32_t num_keys;
  };

  PF_HD static size_t shared_bytes(const Scores& scores, int threads) {
    return sizeof(Workspace) + Proposal::shared_bytes(scores, threads);
  }

  PF_DEVICE SelectingRow(const Scores& scores, int64_t row)
      : Proposal(scores, row, shared_memory() + sizeof(Workspace)) {}

  PF_DEVICE Key kth_best(int k, Key bottom) {
    return select(ByCount{}, k, max(guess_floor(k, bottom), bottom), bottom).token;
  }

  PF_DEVICE Boundary boundary(Mass limit) {
    const Key bottom = first_key(weights_.linear ? 0.0f : -kInfinity) + 1;
    return select(ByMass{weights_}, limit, max(guess_floor(kShortlist / 2, bottom), bottom),
                  bottom);
  }

  // A shortlist at a time. Each takes what lies between the last cut and the next.
  template <class Emit>
  PF_DEVICE void for_best(int count, Emit emit) {
    Key high = best_tile_;
    for (int done = 0; done < count; done += kShortlist) {
      const int wanted = min(count - done, +kShortlist);
      Key low = guess_floor(done + wanted, kKeepAll);
      int size = 0;
      for (int attempt = 0; attempt < 2 && (size < wanted || size > kShortlist); ++attempt) {
        if (attempt) low = max(select(ByCount{}, done + wanted, low, kKeepAll).token, +kKeepAll);
        size = collect(low, high, [](Key) {});
      }
      Key last = kNoKey;
      for_each_ranked(min(size, +kShortlist), ByCount{}, [&](Key key, Mass rank) {
        if (rank < static_cast<Mass>(wanted) &&
            token_of(key) < static_cast<uint32_t>(scores_.vocab))
          emit(done + rank, key);
        if (rank + 1 == static_cast<Mass>(wanted)) last = key;
      });
      if (done + wanted < count) high = block_.reduce(last, Max{}) - 1;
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

  // A key with k tokens at or above it, if k fits the shortlist. Deal the tiles into hands: each
  // holds a token as good as its best tile, so the k-th best hand will do. For larger k, guess.
  PF_DEVICE Key guess_floor(int k, Key bottom) {
    if (k > num_tiles())
      return k > kShortlist && num_tiles() > kShortlist ? worst_tile(bottom) : kKeepAll;
    if (k > kShortlist) return worst_tile(bottom);

    const int num_hands = min(clamp(round_up(2 * k, 32), 64, +kShortlist), num_tiles());
    const int lanes = lanes_per_key(num_hands);
    __syncthreads();
    for (int first = 0; first < num_hands * lanes; first += num_threads()) {
      const int hand = (first + thread_idx()) / lanes, part = thread_idx() % lanes;
      Key best = kNoKey;
      for (int tile = hand + part * num_hands; tile < num_tiles(); tile += lanes * num_hands)
        best = max(best, upper_key(tile));
      best = group_reduce(best, lanes, Max{});
      if (part == 0 && hand < num_hands) workspace().keys[hand] = best;
    }
    __syncthreads();
    return reach_in_shortlist(num_hands, ByCount{}, k).token - (kTile - 1);
  }

  PF_DEVICE Key worst_tile(Key bottom) {
    Key inverted = ~best_tile_;
    for (int tile = thread_idx(); tile < num_tiles(); tile += num_threads()) {
      if (upper_key(tile) >= bottom) inverted = max(inverted, ~upper_key(tile));
    }
    return ~block_.reduce(inverted, Max{}) - (kTile - 1);
  }

  // Tries [guess, best] first, and then what is left down to `bottom`.
  template <class Measure>
  PF_DEVICE Boundary select(Measure measure, Mass target, Key guess, Key bottom) {
    constexpr bool kWide = sizeof(measure(0)) > sizeof(uint32_t);
    constexpr int kMaxPasses = 1 + ceil_div(64, kBinBits);
    auto& bins = workspace().bins;
    Key low = guess, high = best_tile_;
    Mass above = 0;  // the measure of the keys over `high`

    for (int pass = 0; pass < kMaxPasses && low <= high; ++pass) {
      const int shift = max(64 - __clzll(high - low) - kBinBits, 0);
      for (int bin = thread_idx(); bin < (kWide ? 2 : 1) * kBins; bin += num_threads())
        bins[bin / kBins][bin % kBins] = 0;
      const int size = collect(low, high, [&](Key key) {
        const uint32_t bin = (high - key) >> shift;
        const Mass amount = measure(key);
        const uint32_t low_word = amount, sum = atomicAdd(&bins[0][bin], low_word) + low_word;
        if (kWide) atomicAdd(&bins[1][bin], static_cast<uint32_t>(amount >> 32) + (sum < low_word));
      });
      if (size <= kShortlist) {
        const Boundary reached = reach_in_shortlist(size, measure, target - above);
        if (reached.token != kNoKey) return {reached.token, above + reached.ahead};
      }

      const Found found = find(
          kBins, [&](int bin) { return (kWide ? Mass{bins[1][bin]} << 32 : 0) | bins[0][bin]; },
          [&](Mass) { return target - above - 1; });
      above += found.before;
      if (found.index < 0) {
        high = low - 1;
        low = bottom;
      } else {
        high -= Key(found.index) << shift;
        low = high - min(high - low, (Key{1} << shift) - 1);
      }
    }
    return {kNoKey, above};
  }

  // Puts the tokens in [low, high] on the shortlist. Returns their number, or more than fit.
  template <class Visit>
  PF_DEVICE int collect(Key low, Key high, Visit also) {
    Workspace& shared = workspace();
    __syncthreads();
    if (leads()) shared.num_keys = 0;
    bool full = false;
    for_each_token(low, high, [&](Key key) {
      also(key);
      if (full) return;
      const uint32_t slot = atomicAdd(&shared.num_keys, 1u);
      full = slot >= kShortlist;
      if (!full) shared.keys[slot] = key;
    });
    __syncthreads();
    return shared.num_keys;
  }

  // How many lanes, a power of two, can share the work on each of `size` keys.
  PF_DEVICE static int lanes_per_key(int size) {
    int lanes = 1;
    while (lanes < 8 && 2 * lanes * size <= num_threads()) lanes *= 2;
    return lanes;
  }

  // Calls `visit(key, the measure of the keys ahead of it)` once for each key on the shortlist.
  template <class Measure, class Visit>
  PF_DEVICE static void for_each_ranked(int size, Measure measure, Visit visit) {
    const Key* keys = workspace().keys;
    const int lanes = lanes_per_key(size), part = thread_idx() & (lanes - 1);
    for (int first = warp_idx() * kWarpSize; first < size * lanes; first += num_threads()) {
      const int slot = (first + lane_idx()) >> __popc(lanes - 1);
      const Key key = keys[min(slot, size - 1)];
      decltype(measure(key)) ahead = 0;
      PF_UNROLL_BY(4)
      for (int other = part; other < size; other += lanes)
        ahead += keys[other] > key ? measure(keys[other]) : 0;
      ahead = group_reduce(ahead, lanes, Sum{});
      if (part == 0 && slot < size) visit(key, ahead);
    }
  }

  template <class Measure>
  PF_DEVICE Boundary reach_in_shortlist(int size, Measure measure, Mass target) {
    Boundary own{kNoKey, 0};
    for_each_ranked(size, measure, [&](Key key, Mass ahead) {
      if (ahead < target && target <= ahead + measure(key)) own = {key, ahead};
    });
    const auto both = block_.reduce_both(own.token, own.ahead, Max{});
    return {both.first, both.second};
  }
};

// One block finishes a row. Few rows want many threads each; many rows want to be resident at once.
inline LaunchShape row_launch_shape(const Scores& scores, int64_t blocks) {
  const int64_t per_sm = ceil_div(blocks, runtime::sm_count());
  int threads = per_sm <= 2 ? 512 : per_sm <= 4 ? 256 : 128;
  threads = tune("THREADS", threads);
  threads = min(threads, round_up(scores.num_tiles() * kTileLanes, kWarpSize));
  if (SelectingRow::shared_bytes(scores, threads) > kMaxSharedBytes) threads = 256;
  return {blocks, threads, SelectingRow::shared_bytes(scores, threads)};
}

}  // namespace pf
