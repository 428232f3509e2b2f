// One token's scores, and the keys that rank its experts and groups.
//
// Routing is written once over a team of lanes: a warp, or a single CPU thread. A team offers
// kSize, lane(), sync(), reduce(value, op), reduce_among(value, lanes, op) and sum_first(value,
// lanes).
#pragma once

#include "moe/route.h"

namespace pf {

constexpr uint32_t kRejected = 0;  // under the key of -inf

// An ordered merit and its expert. The larger key comes first: higher merit, then lower id.
using ExpertKey = uint64_t;

PF_HD ExpertKey expert_key(uint32_t merit, uint32_t id) { return ExpertKey{merit} << 32 | ~id; }
PF_HD uint32_t expert_of(ExpertKey key) { return ~static_cast<uint32_t>(key); }

PF_HD float sigmoid(float x) { return 1.0f / FloatDivisor(1.0f + exp(-x)); }
PF_HD float sanitized(float x) { return clamp(x, -kInfinity, +kLargestFloat); }

// softplus(x) / e^min(x, 0), which keeps its precision in both tails.
PF_HD float softplus_factor(float x) {
  const float small = exp(-fabsf(x)), tail = log1pf(small);
  return x > 0 ? x + tail : small < 0x1p-24f ? 1.0f : tail / FloatDivisor(small);
}

// Over e^(shift / 2).
PF_HD float sqrt_softplus(float x, float shift = 0) {
  return exp(0.5f * (min(x, 0.0f) - shift)) * sqrtf(softplus_factor(x));
}

struct TopTwo {
  float first = -kInfinity, second = -kInfinity;

  PF_HD void add(float x) {
    second = max(second, min(first, x));
    first = max(first, x);
  }

  struct Merge {
    PF_HD TopTwo operator()(TopTwo a, TopTwo b) const {
      return {max(a.first, b.first), max(min(a.first, b.first), max(a.second, b.second))};
    }
  };
};

template <class Team>
class ExpertScores {
 public:
  const RouteParams& params;

  PF_HD ExpertScores(const RouteParams& params, int64_t token)
      : params(params), start_(token * static_cast<uint32_t>(params.num_experts)) {}

  // Comes before any score. `for_own_inputs(visit)` visits this lane's share of the row.
  template <class ForOwnInputs>
  PF_HD void normalize(ForOwnInputs for_own_inputs) {
    if (params.scoring != Scoring::kSoftmax) return;
    if (params.renormalize && !params.bias && params.num_groups == 1) return;  // the sum cancels

    float top = -kLargestFloat;
    for_own_inputs([&](float x) { top = max(sanitized(x), top); });
    top_logit_ = from_ordered(Team::reduce(to_ordered(top), Max{}));
    // In fixed point, the sum has the same bits however the lanes share the row.
    constexpr float kOne = 0x1p40f;
    uint64_t own = 0;
    for_own_inputs(
        [&](float x) { own += static_cast<int64_t>(exp(sanitized(x) - top_logit_) * kOne); });
    const float sum = static_cast<int64_t>(Team::reduce(own, Sum{}));
    inverse_sum_ = (sum > 0 ? kOne : 0) / FloatDivisor(max(sum, 1.0f));
  }

  PF_HD int64_t start() const { return start_; }
  PF_HD int64_t bias_start() const { return params.scoring == Scoring::kGiven ? start_ : 0; }
  PF_HD float input(uint32_t expert) const { return params.logits[start_ + expert]; }
  PF_HD bool has_groups() const { return params.num_groups > 1 || params.dense_weights; }

  PF_HD float score(float x) const {
    if (params.scoring == Scoring::kSigmoid) return sigmoid(x);
    if (params.scoring == Scoring::kSqrtSoftplus) return sqrt_softplus(x);
    if (params.scoring == Scoring::kSummed) return max(x, 0.0f);  // an invalid id has -inf
    return params.scoring == Scoring::kSoftmax ? exp(x - top_logit_) * inverse_sum_ : x;
  }

  // The score times a factor that depends on `top` alone, the best of the inputs that are compared.
  // Then the scores that matter do not underflow.
  PF_HD float relative_score(float x, float top) const {
    if (params.scoring == Scoring::kSoftmax) return exp(x - top);
    if (params.scoring == Scoring::kSqrtSoftplus) return sqrt_softplus(x, min(top, 0.0f));
    if (params.scoring == Scoring::kSummed) return score(x);
    return exp(min(x, 0.0f) - min(top, 0.0f)) * sigmoid(fabsf(x));
  }

  // Of the score's logarithm, but for the softmax's sum.
  PF_HD float log_slope(float x) const {
    if (params.scoring == Scoring::kSoftmax) return 1;
    if (params.scoring == Scoring::kSigmoid) return sigmoid(-x);
    if (params.scoring == Scoring::kSummed) return 1 / x;
    return x < kLargestFloat ? 0.5f * sigmoid(fabsf(x)) / softplus_factor(x) : 0;  // inf is clamped
  }

  // Replaces N inputs by what ranks them, which is never NaN. Without a bias the logits give the
  // same order as the scores, and never saturate or underflow.
  template <int N>
  PF_HD void to_merits(float* x, const float* bias) const {
    const auto map = [&](auto merit) {
      PF_UNROLL
      for (int i = 0; i < N; ++i) x[i] = max(merit(i), -kInfinity);
    };
    if (params.scoring == Scoring::kGiven)
      return map([&](int i) { return bias[i] == kInfinity ? -kInfinity : bias[i]; });
    if (!params.bias) return map([&](int i) { return x[i]; });
    if (params.scoring == Scoring::kSigmoid)
      return map([&](int i) { return sigmoid(x[i]) + bias[i]; });
    const auto finite = [&](int i) { return x[i] > kLargestFloat ? kLargestFloat : x[i]; };
    if (params.scoring == Scoring::kSqrtSoftplus)
      return map([&](int i) { return sqrt_softplus(finite(i)) + bias[i]; });
    // In this form, the exponentials are those of `normalize`.
    map([&](int i) { return x[i] == x[i] ? score(sanitized(x[i])) + bias[i] : x[i]; });
  }

  PF_HD float merit(uint32_t expert) const {
    const float bias = params.bias ? params.bias[bias_start() + expert] : 0.0f;
    float x = input(expert);
    to_merits<1>(&x, &bias);
    return x;
  }

  // To noaux_tc, a sum that is not finite is -inf.
  PF_HD float group_merit(TopTwo top) const {
    if (params.group_score == GroupScore::kMax) return top.first;
    if (!params.bias) top = {score(sanitized(top.first)), score(sanitized(top.second))};
    const float sum = params.num_groups < params.num_experts ? top.first + top.second : top.first;
    return params.dense_weights && sum == kInfinity ? -kInfinity : max(sum, -kInfinity);
  }

  PF_HD bool has_enough_groups(uint32_t finite_in_lane) const {
    return !params.dense_weights ||
           Team::reduce(finite_in_lane, Sum{}) >= static_cast<uint32_t>(params.top_groups);
  }

 private:
  const int64_t start_;
  float top_logit_ = 0, inverse_sum_ = 0;
};

}  // namespace pf
