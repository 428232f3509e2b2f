// The order of tokens and their weights. Every filter is a cut in this order.
#pragma once

#include "common/math.h"

namespace pf {

constexpr int kTile = 128;
constexpr int kMaxVocab = 1 << 22;

// A score and a token in one integer. The larger key comes first: higher score, then lower id.
// A cut keeps the keys at or above it, so `key + 1` keeps what is ahead of `key`.
using Key = uint64_t;

constexpr Key kNoKey = 0;
constexpr Key kKeepAll = Key{0x007fffff} << 32;  // the last key of score -inf

PF_HD Key make_key(float score, uint32_t token) { return Key{to_ordered(score)} << 32 | ~token; }
PF_HD Key first_key(float score) { return make_key(score, 0); }
PF_HD Key last_key(float score) { return make_key(score, ~0u); }
PF_HD float score_of(Key key) { return from_ordered(key >> 32); }
PF_HD uint32_t token_of(Key key) { return ~static_cast<uint32_t>(key); }

// A cut unpacked, to test scores without building their keys.
struct Cut {
  float score, above;  // the next float up
  uint32_t token;

  PF_HD explicit Cut(Key key)
      : score(score_of(key)), above(from_ordered((key >> 32) + 1)), token(token_of(key)) {}

  PF_HD bool keeps(float other_score, uint32_t other_token) const {
    return other_score >= (other_token <= token ? score : above);
  }
};

// Weight in fixed point. Integer sums do not depend on their order, so neither does a draw.
// The best token weighs at most 2^40, which leaves room for kMaxVocab of them.
using Mass = uint64_t;

constexpr float kMassUnit = 0x1p40f;

PF_HD Mass to_mass(float weight) { return static_cast<Mass>(weight * kMassUnit); }
PF_HD float to_weight(Mass mass) { return static_cast<float>(mass) * (1 / kMassUnit); }

// Scores are logits at some temperature, or probabilities.
struct Scale {
  bool are_probs;
  float rate;  // log2(e) / temperature

  PF_HD static Scale of(bool are_probs, float temperature) {
    return {are_probs, clamp(kLog2E / temperature, +kSmallestNormal, +kLargestFloat)};
  }

  PF_HD float masked() const { return are_probs ? 0.0f : -kInfinity; }

  // Probabilities stop low enough for their sum to stay finite.
  PF_HD float largest() const { return are_probs ? 0x1p100f : kLargestFloat; }

  // The lowest score that weighs at least `share` of the best. Large logits lie far apart, so the
  // sum is rounded up.
  PF_HD float least_score(float best, float share) const {
    if (are_probs) return share * best;
    const float gap = log2f(min(share, 1.0f)) / rate, nearest = best + gap;
    return nearest - best < gap ? from_ordered(to_ordered(nearest) + 1) : nearest;
  }

  // NaN counts as masked.
  PF_HD float sanitize(float x) const { return clamp(x, masked(), largest()); }
};

// The weight of a score, relative to a best score.
struct Weights {
  bool are_probs;
  float rate, top;

  Weights() = default;

  // Probabilities are scaled by a power of two, so that exact sums stay exact.
  PF_HD Weights(Scale scale, float best_score)
      : are_probs(scale.are_probs),
        rate(are_probs
                 ? bit_cast<float>((253 - (bit_cast<uint32_t>(best_score + 0.0f) >> 23)) << 23)
                 : scale.rate),
        top(max(best_score, -kLargestFloat)) {}

  PF_HD float log2_of(float logit) const { return (logit - top) * rate; }
  PF_HD float operator()(float score) const {
    return are_probs ? score * rate : exp2_fast(log2_of(score));
  }
  PF_HD Mass mass_of(Key key) const { return to_mass((*this)(score_of(key))); }

  // A logit's *moment* is -w log2(w), for its weight w. That is under 1, and saturating it gives a
  // masked token 0 in place of NaN.
  PF_HD float moment(float logit) const {
    return saturate(-log2_of(logit) * exp2_fast(log2_of(logit)));
  }
};

// A distribution over logits, by the sums of their weights and of their moments.
struct RowSums {
  Weights weights;
  Mass total, moment;

  // In nats, and 0 if it is empty.
  PF_HD float entropy() const {
    return total ? logf(to_weight(total)) + kLn2 * to_weight(moment) / to_weight(total) : 0.0f;
  }
};

// What the scan leaves of a tile.
struct alignas(8) TileSummary {
  float best;
  float weight;  // logits: relative to `best`; probabilities: their plain sum

  PF_HD static Weights scan_weights(Scale scale, float best) {
    return {scale, scale.are_probs ? 0.5f : best};
  }

  PF_HD float weight_under(const Weights& row) const {
    return weight * (row.are_probs ? row.rate : row(best));
  }

  // Of the tile's logits, given the sum of their moments relative to `best`.
  PF_HD float moment_under(const Weights& row, float moment) const {
    return moment * row(best) + weight * row.moment(best);
  }

  // No token of the tile has a higher key.
  PF_HD Key upper_key(int tile) const { return make_key(best, tile * kTile); }
};

}  // namespace pf
