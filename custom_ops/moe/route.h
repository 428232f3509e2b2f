// Expert routing for one token, written once over a team of lanes: a warp, or a single CPU thread.
// A team offers kSize, lane(), sync(), reduce(value, op) and reduce_among(value, lanes, op).
#pragma once

#include "common/views.h"

namespace pf {

constexpr int kMaxExperts = 4096;  // a token's keys, or a block's counts, fit shared memory

enum class Scoring : int { kSoftmax, kSigmoid, kGiven };

struct RouteParams {
  Reals logits;  // the scores themselves under kGiven
  int64_t num_tokens = 0;
  int num_experts = 0, top_k = 0, num_groups = 1, top_groups = 1;
  Scoring scoring = Scoring::kSoftmax;
  Reals bias;  // [E]; under kGiven, the biased scores [T, E]
  bool renormalize = true;
  float routed_scale = 1.0f;
  Integers given_ids;

  float* weights = nullptr;
  int64_t* ids = nullptr;

  // If set, FastDeploy's noaux_tc rules apply, and this gets the weights at their experts' columns.
  float* dense_weights = nullptr;

  // If set, `weights` and `given_ids` are the forward results, and only this is written.
  MutableReals d_logits;
  const float* d_weights = nullptr;

  PF_HD int workspace_words() const { return num_experts + num_groups + top_k; }
};

void run_gpu(const RouteParams& params, Stream stream);
void run_cpu(const RouteParams& params);

template <class Team>
class TokenRouter {
 public:
  PF_HD TokenRouter(const RouteParams& params, int64_t token, uint32_t* workspace)
      : params_(params),
        token_(token),
        keys_(workspace),
        group_keys_(keys_ + params.num_experts),
        chosen_(reinterpret_cast<int*>(group_keys_ + params.num_groups)) {}

  PF_HD void run() {
    if (params_.scoring == Scoring::kSoftmax &&
        (params_.bias || params_.num_groups > 1 || !params_.renormalize))
      normalize();
    if (params_.given_ids) {
      for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
        const int64_t id = params_.given_ids[token_ * params_.top_k + k];
        chosen_[k] = 0 <= id && id < params_.num_experts ? id : -1;
      }
    } else {
      make_keys();
      if ((params_.num_groups > 1 || params_.dense_weights) && !keep_best_groups())
        return write_fallback();
      choose();
    }
    Team::sync();
    params_.d_logits ? write_gradient() : write_weights();
  }

 private:
  static constexpr uint32_t kRejected = 0;  // under the key of -inf

  struct TopTwo {
    float first, second;
  };

  PF_HD static float sigmoid(float x) { return 1.0f / FloatDivisor(1.0f + exp(-x)); }
  PF_HD static float sanitized(float x) { return clamp(x, -kInfinity, +kLargestFloat); }
  PF_HD float input(int expert) const {
    return params_.logits[token_ * params_.num_experts + expert];
  }

  PF_HD float score(float x) const {
    if (params_.scoring == Scoring::kSigmoid) return sigmoid(x);
    return params_.scoring == Scoring::kSoftmax ? exp(x - top_logit_) * inverse_sum_ : x;
  }

  PF_HD void normalize() {
    float top = -kLargestFloat, sum = 0;
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize)
      top = max(sanitized(input(e)), top);
    top_logit_ = Team::reduce(top, Max{});
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize)
      sum += exp(sanitized(input(e)) - top_logit_);
    sum = Team::reduce(sum, Sum{});
    inverse_sum_ = sum > 0 ? 1 / sum : 0;
  }

  // Without a bias the logits give the same order as the scores, and never saturate or underflow.
  PF_HD void make_keys() {
    constexpr int kBatch = 8;  // loads in flight
    const int64_t bias_start =
        params_.scoring == Scoring::kGiven ? token_ * params_.num_experts : 0;
    for (int first = Team::lane(); first < params_.num_experts; first += kBatch * Team::kSize) {
      const int count = ceil_div<uint32_t>(params_.num_experts - first, Team::kSize);
      float x[kBatch], bias[kBatch] = {};
      params_.logits.template gather<kBatch>(token_ * params_.num_experts + first, Team::kSize,
                                             count, x);
      if (params_.bias)
        params_.bias.template gather<kBatch>(bias_start + first, Team::kSize, count, bias);

      if (params_.scoring == Scoring::kGiven) {
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i) x[i] = bias[i];
      } else if (params_.bias && params_.scoring == Scoring::kSigmoid) {
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i) x[i] = sigmoid(x[i]) + bias[i];
      } else if (params_.bias) {
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i)
          x[i] = score(x[i] > kLargestFloat ? kLargestFloat : x[i]) + bias[i];
      }
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) keys_[first + i * Team::kSize] = to_ordered(max(x[i], -kInfinity));
      }
    }
    Team::sync();
  }

  // A group scores the sum of its two best experts. Returns false if noaux_tc finds too few finite
  // groups.
  PF_HD bool keep_best_groups() {
    const int num_groups = params_.num_groups,
              size = params_.num_experts / static_cast<uint32_t>(num_groups);
    const bool noaux = params_.dense_weights;
    int shift = 0;  // 2^shift lanes share a group
    while (num_groups << (shift + 1) <= Team::kSize) ++shift;
    const int lanes = 1 << shift, part = Team::lane() & (lanes - 1),
              per_step = Team::kSize >> shift;

    uint32_t num_finite = 0;
    for (int first = 0; first < num_groups; first += per_step) {
      const int group = first + (Team::lane() >> shift);
      uint32_t best = to_ordered(-kInfinity), next = best;
      PF_UNROLL_BY(8)
      for (int i = part; i < (group < num_groups ? size : 0); i += lanes) {
        const uint32_t key = keys_[group * size + i];
        next = max(next, min(best, key)), best = max(best, key);
      }
      TopTwo top = Team::reduce_among(
          TopTwo{from_ordered(best), from_ordered(next)}, lanes, [](TopTwo a, TopTwo b) {
            return TopTwo{max(a.first, b.first),
                          max(min(a.first, b.first), max(a.second, b.second))};
          });
      if (!params_.bias) top = {score(sanitized(top.first)), score(sanitized(top.second))};
      const float sum = size > 1 ? top.first + top.second : top.first;
      const bool finite = fabsf(sum) < kInfinity, writes = part == 0 && group < num_groups;
      if (writes)
        group_keys_[group] = to_ordered(noaux && !finite ? -kInfinity : max(sum, -kInfinity));
      num_finite += writes && finite;
    }
    Team::sync();

    for (int group = Team::lane() >> shift; group < num_groups; group += per_step) {
      const uint32_t own = group_keys_[group];
      int rank = 0;
      PF_UNROLL_BY(8)
      for (int other = 0; other < num_groups; ++other)
        rank += group_keys_[other] + (other < group) > own;
      if (rank >= params_.top_groups) {
        PF_UNROLL_BY(8)
        for (int i = part; i < size; i += lanes) keys_[group * size + i] = kRejected;
      }
    }
    Team::sync();
    return !noaux || Team::reduce(num_finite, Sum{}) >= static_cast<uint32_t>(params_.top_groups);
  }

  // Each lane knows the best of its own column of experts. Taking one costs a reduction to find
  // it and another to refresh its column.
  PF_HD void choose() {
    const auto best_of = [&](int first, int step) {
      uint32_t key = kRejected, expert = 0;
      PF_UNROLL_BY(8)
      for (int e = first; e < params_.num_experts; e += step) {
        if (keys_[e] > key) key = keys_[e], expert = e;
      }
      return uint64_t{key} << 32 | ~expert;
    };

    uint64_t own = best_of(Team::lane(), Team::kSize);
    for (int k = 0; k < params_.top_k; ++k) {
      const uint32_t expert = ~static_cast<uint32_t>(Team::reduce(own, Max{})),
                     column = expert % Team::kSize;
      if (Team::lane() == 0) chosen_[k] = expert, keys_[expert] = kRejected;
      Team::sync();
      const uint64_t rest = Team::reduce(
          best_of(column + Team::lane() * Team::kSize, Team::kSize * Team::kSize), Max{});
      if (Team::lane() == static_cast<int>(column)) own = rest;
      Team::sync();
    }
  }

  PF_HD float chosen_input(int k) const {
    if (params_.scoring == Scoring::kGiven) return input(chosen_[k]);
    return chosen_[k] < 0 ? -kInfinity : sanitized(input(chosen_[k]));
  }

  // To renormalise, scores are taken relative to the best chosen one, so none underflows.
  PF_HD void write_weights() {
    const bool relative = params_.renormalize && !params_.dense_weights;
    const bool is_sigmoid = params_.scoring == Scoring::kSigmoid;
    float* const values = reinterpret_cast<float*>(keys_);
    float top = -kLargestFloat, sum = 0;
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize)
      top = max(values[k] = chosen_input(k), top);
    if (relative) top = Team::reduce(is_sigmoid ? min(top, 0.0f) : top, Max{});

    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
      const float x = values[k];
      sum += values[k] = !relative    ? score(x)
                         : is_sigmoid ? exp(min(x, 0.0f) - top) * sigmoid(fabsf(x))
                                      : exp(x - top);
    }
    sum = params_.renormalize ? Team::reduce(sum, Sum{}) + (relative ? 0.0f : 1e-20f) : 1.0f;

    float* dense =
        params_.dense_weights ? params_.dense_weights + token_ * params_.num_experts : nullptr;
    if (dense) {
      Team::sync();  // the scores may be this very row
      for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) dense[e] = 0;
      Team::sync();
    }
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
      const int64_t at = token_ * params_.top_k + k;
      const float weight = sum == 0 ? 0.0f : values[k] / sum * params_.routed_scale;
      params_.weights[at] = weight;
      params_.ids[at] = params_.given_ids ? params_.given_ids[at] : chosen_[k];
      if (dense) dense[chosen_[k]] = weight;
    }
  }

  // noaux_tc's answer for a hopeless row: the first experts, evenly, and the scores as they were.
  PF_HD void write_fallback() {
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
      params_.weights[token_ * params_.top_k + k] = 1.0f / params_.top_k;
      params_.ids[token_ * params_.top_k + k] = k;
    }
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) {
      params_.dense_weights[token_ * params_.num_experts + e] = score(input(e));
    }
  }

  // A weight w has gradient w * (d_w - the weighted mean of d_w) in the logarithm of its score.
  PF_HD void write_gradient() {
    const float* weights = params_.weights + token_ * params_.top_k;
    const float* d_weights = params_.d_weights + token_ * params_.top_k;
    float total = 0;
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize)
      total += weights[k] * d_weights[k];
    total = Team::reduce(total, Sum{});
    const float mean =
        params_.renormalize && params_.routed_scale != 0 ? total / params_.routed_scale : 0.0f;

    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) {
      float gradient = 0;
      for (int k = 0; k < params_.top_k; ++k) {
        if (chosen_[k] == e) gradient += weights[k] * (d_weights[k] - mean);
      }
      const float x = sanitized(input(e));
      if (params_.scoring == Scoring::kSigmoid) gradient *= sigmoid(-x);
      if (params_.scoring == Scoring::kSoftmax && !params_.renormalize)
        gradient -= score(x) * total;
      params_.d_logits.set(token_ * params_.num_experts + e, gradient);
    }
  }

  const RouteParams& params_;
  const int64_t token_;
  uint32_t *const keys_, *const group_keys_;
  int* const chosen_;
  float top_logit_ = 0, inverse_sum_ = 0;
};

}  // namespace pf
