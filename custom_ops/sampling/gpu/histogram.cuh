// Bins keep the order of keys: every key of a bin is ahead of every key of the next. So the bin in
// which the prefix sum of a histogram reaches a target holds the token at which the row's own
// prefix sum reaches it. A histogram holds counts or masses, both integers, so the order of its
// atomic adds does not matter.
#pragma once

#include "common/cluster.cuh"
#include "sampling/core/order.h"

namespace pf {

constexpr int kBinBits = 9, kBins = 1 << kBinBits;

// Splits the keys in [low, high] into bins, the best first.
class Bins {
 public:
  // A float's bits spread evenly over its exponents, which suits probabilities and narrow windows.
  // Logits that span zero would crowd a few such bins, so `by_value` gives them equal widths.
  PF_DEVICE Bins(Key low, Key high, bool by_value) : low_(low), high_(high) {
    shift_ = max(64 - __clzll(high - low) - kBinBits, 0);
    const float top = score_of(high), bottom = score_of(low), span = top - bottom;
    if (!(by_value && 0x1p-60f < span && span < kBins / 2 && 2 * span > max(top, -bottom))) return;

    // A power of two, from 1 up, makes every product and edge exact.
    bins_per_unit_ =
        bit_cast<float>(bit_cast<uint32_t>((kBins - 2) * reciprocal(span)) & 0x7f800000);
    first_ = floorf(top * bins_per_unit_);
  }

  PF_DEVICE int of(Key key, float score) const {
    return bins_per_unit_ ? static_cast<int>(first_ - floorf(score * bins_per_unit_))
                          : (high_ - key) >> shift_;
  }

  PF_DEVICE Key lowest(int bin) const {
    if (bins_per_unit_) return max(low_, last_key((first_ - bin) / bins_per_unit_));
    return high_ - min(high_ - low_, (Key(bin + 1) << shift_) - 1);
  }

  PF_DEVICE Key highest(int bin) const { return bin ? lowest(bin - 1) - 1 : high_; }

 private:
  Key low_, high_;
  int shift_;
  float bins_per_unit_ = 0, first_ = 0;
};

// In shared memory. T is uint32_t for counts, or Mass.
struct Histogram {
  uint32_t low_words[kBins], high_words[kBins];  // shared atomics are fast only at 32 bits

  struct Found {
    int bin;               // -1 if all the bins stay under the target; `through` is then their sum
    Mass before, through;  // the prefix sum without that bin, and with it
  };

  // Barriers must pass before and after.
  PF_DEVICE void clear() {
    for_each_spread(thread_idx(), kBins, num_threads(), [&](int bin) {
      low_words[bin] = 0;
      high_words[bin] = 0;
    });
  }

  template <class T>
  PF_DEVICE void add(int bin, T amount) {
    const uint32_t low = amount, sum = atomicAdd(&low_words[bin], low) + low;
    if constexpr (sizeof(T) > sizeof low)
      atomicAdd(&high_words[bin], static_cast<uint32_t>(amount >> 32) + (sum < low));
  }

  // The bin in which the sum reaches `target`, over this block's histogram or, after a split
  // pass, over the whole cluster's.
  template <class T>
  PF_DEVICE Found locate(Block& block, const Cluster& cluster, bool is_split, Mass target) const {
    const auto amount_in = [&](int bin) {
      const auto read = [&](const Histogram* from) {
        return static_cast<T>(Mass{sizeof(T) > 4 ? from->high_words[bin] : 0} << 32 |
                              from->low_words[bin]);
      };
      if (!is_split) return read(this);
      T sum = 0;
      for_each_loaded<8>(
          0, cluster.size(), 1, [&](int rank) { return read(cluster.in(rank, this)); },
          [&](int, T amount) { sum += amount; });
      return sum;
    };
    const BinRange own = own_bins();
    T sum = 0;
    for_each_spread(own.first, own.last, 1, [&](int bin) { sum += amount_in(bin); });
    const Prefix<T> prefix = block.scan(sum);
    if (prefix.total < target) return {.bin = -1, .before = 0, .through = prefix.total};

    const bool owns = prefix.before < target && target <= prefix.before + sum;
    Found found{.bin = own.first, .before = prefix.before, .through = prefix.before + sum};
    for (; owns && found.bin + 1 < own.last; ++found.bin) {
      const Mass through = found.before + amount_in(found.bin);
      if (through >= target) {
        found.through = through;
        break;
      }
      found.before = through;
    }
    return block.broadcast(found, owns);
  }

  // The bins in which this block's counts reach two targets, or else the last bin.
  PF_DEVICE Pair<int, int> locate_both(Block& block, uint32_t first, uint32_t second) const {
    const BinRange own = own_bins();
    uint32_t sum = counts_before(block, own), passed = 0;
    for_each_spread(own.first, min(own.last, kBins - 1), 1, [&](int bin) {
      sum += low_words[bin];
      passed += (sum < first) << 16 | (sum < second);
    });
    passed = block.reduce(passed, Sum{});
    return {static_cast<int>(passed >> 16), static_cast<int>(passed & 0xffff)};
  }

  // Sets each high word to the sum of the counts before it. A barrier must pass after.
  PF_DEVICE void accumulate_counts(Block& block) {
    const BinRange own = own_bins();
    uint32_t sum = counts_before(block, own);
    for_each_spread(own.first, own.last, 1, [&](int bin) {
      high_words[bin] = sum;
      sum += low_words[bin];
    });
  }

 private:
  struct BinRange {
    int first, last;
  };

  PF_DEVICE static BinRange own_bins() {
    const int each = ceil_div<uint32_t>(kBins, num_threads());
    return {thread_idx() * each, min((thread_idx() + 1) * each, +kBins)};
  }

  PF_DEVICE uint32_t counts_before(Block& block, BinRange own) const {
    uint32_t sum = 0;
    for_each_spread(own.first, own.last, 1, [&](int bin) { sum += low_words[bin]; });
    return block.scan(sum).before;
  }
};

}  // namespace pf
