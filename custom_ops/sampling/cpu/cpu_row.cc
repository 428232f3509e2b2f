#include "sampling/cpu/cpu_row.h"

#include <algorithm>

#include "common/cpu.h"
#include "common/cpu_convert.h"

namespace pf {
namespace {

// Of `amount(score)`, over the tokens of one tile that a cut keeps.
template <class Amount>
float sum_kept(const float* values, uint32_t first_token, Cut cut, Amount amount) {
  return cpu::sum_of(kTile, [&](int i) {
    const float own = amount(values[i]);
    return cut.keeps(values[i], first_token + i) ? own : 0.0f;
  });
}

float weigh(const float* values, uint32_t first_token, Weights weights, Cut cut) {
  const auto sum = [&](auto weight_of) { return sum_kept(values, first_token, cut, weight_of); };
  if (weights.are_probs) return sum([](float score) { return score; }) * weights.rate;
  return sum([&](float score) { return exp2_fast(weights.log2_of(score)); });
}

// The item, or -1, at the fraction `random` of a running sum.
template <class MassAt>
int pick(int count, uint64_t random, MassAt mass_at) {
  Mass total = 0;
  for (int i = 0; i < count; ++i) total += mass_at(i);
  Mass target = multiply_high(random, total);
  for (int i = 0; i < count; target -= mass_at(i++)) {
    if (target < mass_at(i)) return i;
  }
  return -1;
}

}  // namespace

CpuRow::CpuRow(const Scores& scores)
    : scores_(scores),
      loader_(scores),
      values_(scores.num_tiles() * kTile, -kInfinity),
      tiles_(scores.num_tiles()) {}

void CpuRow::open(Scale scale, bool raw) {
  cut_ = kNoKey;
  if (is_loaded_ && !raw) return;  // a report reopens the row that was drawn from
  loader_.load(row_, raw, values_.data());
  is_loaded_ = !raw;
  scale_ = scale;
  best_score_ = scale.masked();
  cpu::vectorized([&, scale] {
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      float* values = &values_[tile * kTile];
      for (int i = 0; i < kTile; ++i) values[i] = scale.sanitize(values[i]);
      tiles_[tile].best = cpu::max_of(kTile, [&](int i) { return values[i]; });
      best_score_ = max(best_score_, tiles_[tile].best);
    }
  });
  weights_ = Weights(scale, best_score_);
}

float CpuRow::weight_from(Key cut, int tile) const {
  if (tiles_[tile].upper_key(tile) < cut) return 0;
  return weigh(&values_[tile * kTile], tile * kTile, weights_, Cut(cut));
}

Mass CpuRow::narrow(Key cut) {
  Mass mass = 0;
  cpu::vectorized([&] {
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      if (cut > cut_) tiles_[tile].weight = weight_from(cut, tile);
      mass += to_mass(tiles_[tile].weight);
    }
  });
  cut_ = max(cut_, cut);
  return mass;
}

bool CpuRow::mass_is_under(Key cut, Mass limit, Key) const {
  Mass mass = 0;
  cpu::vectorized([&] {
    for (size_t tile = 0; tile < tiles_.size() && mass < limit; ++tile)
      mass += to_mass(weight_from(cut, tile));
  });
  return mass < limit;
}

Key CpuRow::draw(int index) const {
  const Bits128 bits = random_(2 * index);
  const int tile = pick(tiles_.size(), bits.low, [&](int i) { return to_mass(tiles_[i].weight); });
  if (tile < 0) return kNoKey;
  const Weights weights(scale_, tiles_[tile].best);
  const auto key_at = [&](int i) { return make_key(values_[tile * kTile + i], tile * kTile + i); };
  const int place = pick(kTile, bits.high,
                         [&](int i) { return key_at(i) >= cut_ ? weights.mass_of(key_at(i)) : 0; });
  return place < 0 ? kNoKey : key_at(place);
}

int CpuRow::draw_residual(const Residual& residual, Reals probs) {
  float amounts[kTile];
  const auto weigh_tile = [&](int tile) {
    const int first = tile * kTile;
    if (tiles_[tile].upper_key(tile) < residual.cut()) return 0.0f;
    std::fill_n(amounts, kTile, 0.0f);
    if (probs)
      cpu::widen(probs.data, probs.dtype, first, min(kTile, scores_.vocab - first), amounts);
    for (int i = 0; i < kTile; ++i)
      amounts[i] = residual(values_[first + i], first + i, amounts[i]);
    return cpu::sum_of(kTile, [&](int i) { return amounts[i]; });
  };
  cpu::vectorized([&] {
    for (size_t tile = 0; tile < tiles_.size(); ++tile) tiles_[tile].weight = weigh_tile(tile);
  });

  const Bits128 bits = random_(kResidualBits);
  const int tile = pick(tiles_.size(), bits.low, [&](int i) { return to_mass(tiles_[i].weight); });
  if (tile < 0) return -1;
  weigh_tile(tile);
  const int place = pick(kTile, bits.high, [&](int i) { return to_mass(amounts[i]); });
  return place < 0 ? -1 : tile * kTile + place;
}

// Leaves in `keys_` the tokens that the cut keeps.
void CpuRow::collect(Key cut) {
  keys_.clear();
  for (size_t tile = 0; tile < tiles_.size(); ++tile) {
    if (tiles_[tile].upper_key(tile) < cut) continue;
    for (int token = tile * kTile; token < min<int>((tile + 1) * kTile, scores_.vocab); ++token) {
      if (const Key key = make_key(values_[token], token); key >= cut) keys_.push_back(key);
    }
  }
}

// Leaves in `keys_` at least the k best tokens from `bottom` up. They lie in the k best tiles.
void CpuRow::collect_best(int k, Key bottom) {
  if (static_cast<size_t>(k) <= tiles_.size()) {
    keys_.clear();
    for (size_t tile = 0; tile < tiles_.size(); ++tile)
      keys_.push_back(tiles_[tile].upper_key(tile));
    std::nth_element(keys_.begin(), keys_.begin() + k - 1, keys_.end(), std::greater());
    bottom = max(bottom, keys_[k - 1] - (kTile - 1));
  }
  collect(bottom);
}

Key CpuRow::best() { return kth_best(1, kKeepAll); }

Key CpuRow::last_from(Key cut) {
  collect(cut);
  return *std::min_element(keys_.begin(), keys_.end());
}

// The sum of `amount(score)` over each tile's tokens that the cut keeps goes to `add`.
template <class Amount, class Add>
void CpuRow::sum_tiles_from(Key key, Amount amount, Add add) const {
  cpu::vectorized([&, amount, cut = Cut(key)] {
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      if (tiles_[tile].upper_key(tile) >= key)
        add(sum_kept(&values_[tile * kTile], tile * kTile, cut, amount));
    }
  });
}

int CpuRow::count_from(Key cut) const {
  int count = 0;
  sum_tiles_from(cut, [](float) { return 1.0f; }, [&](int sum) { count += sum; });
  return count;
}

Mass CpuRow::moment_from(Key cut) const {
  Mass moment = 0;
  sum_tiles_from(
      cut, [weights = weights_](float score) { return weights.moment(score); },
      [&](float sum) { moment += to_mass(sum); });
  return moment;
}

Key CpuRow::kth_best(int k, Key bottom) {
  collect_best(k, bottom);
  if (keys_.size() < static_cast<size_t>(k)) return kNoKey;
  std::nth_element(keys_.begin(), keys_.begin() + k - 1, keys_.end(), std::greater());
  return keys_[k - 1];
}

void CpuRow::sort_best(int count) {
  if (count == 0) return;
  collect_best(count, kKeepAll);
  std::partial_sort(keys_.begin(), keys_.begin() + count, keys_.end(), std::greater());
}

// Quickselect by mass, first among the best few tokens, which usually hold the nucleus.
Boundary CpuRow::boundary(Mass limit) {
  for (const int k : {256, kMaxVocab}) {
    collect_best(k, first_key(scale_.masked()) + 1);
    Mass ahead = 0;
    for (auto first = keys_.begin(), last = keys_.end(); first != last;) {
      const auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, std::greater());
      Mass before = ahead;
      for (auto key = first; key != middle; ++key) before += weights_.mass_of(*key);
      if (before >= limit) {
        last = middle;
        continue;
      }
      ahead = before + weights_.mass_of(*middle);
      if (ahead >= limit) return {*middle, before};
      first = middle + 1;
    }
  }
  return {kNoKey, 0};
}

}  // namespace pf
