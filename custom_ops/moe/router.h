// Routes one token: a Chooser picks its experts, and this weighs them.
#pragma once

#include "moe/expert_scores.h"

namespace pf {

// A Chooser offers workspace_words(params) and choose(scores, workspace, chosen), which returns
// false if noaux_tc finds too few finite groups. One that is kInRegisters serves only a forward
// pass with a lane for each choice, and normalizes the scores from what it has loaded.
template <class Team, class Chooser>
class TokenRouter {
 public:
  PF_HD static int workspace_words(const RouteParams& params) {
    return round_up<uint32_t>(params.top_k, 4) +
           round_up<uint32_t>(Chooser::workspace_words(params), 4);
  }

  PF_HD TokenRouter(const RouteParams& params, int64_t token, uint32_t* workspace)
      : params_(params),
        token_(token),
        is_padding_(params.token_mask && !params.token_mask[token]),
        scores_(params, token),
        chosen_(reinterpret_cast<int*>(workspace)),
        spare_(workspace + round_up<uint32_t>(params.top_k, 4)) {}

  PF_HD void run() {
    if (!Chooser::kInRegisters) {
      scores_.normalize([&](auto visit) {
        for_each_spread(Team::lane(), params_.num_experts, Team::kSize,
                        [&](int e) { visit(scores_.input(e)); });
      });
    }
    if (!Chooser::kInRegisters && params_.given_ids) {
      PF_UNROLL_BY(1)
      for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
        const int64_t id = params_.given_ids[token_ * params_.top_k + k];
        chosen_[k] = 0 <= id && id < params_.num_experts ? id : -1;
      }
    } else if (!Chooser::choose(scores_, spare_, chosen_)) {
      return write_fallback();
    }
    Team::sync();
    if (!Chooser::kInRegisters && params_.d_logits) {
      write_gradient();
    } else {
      write_weights();
    }
  }

 private:
  // Calls `visit(k, value)` for this lane's choices, each with a float to keep.
  template <class Visit>
  PF_HD void for_own_choices(Visit visit) {
    if constexpr (Chooser::kInRegisters) {
      if (Team::lane() < params_.top_k) visit(Team::lane(), own_value_);
    } else {
      for_each_spread(Team::lane(), params_.top_k, Team::kSize,
                      [&](int k) { visit(k, reinterpret_cast<float*>(spare_)[k]); });
    }
  }

  PF_HD float chosen_input(int k) const {
    if (params_.scoring == Scoring::kGiven) return scores_.input(chosen_[k]);
    if (!Chooser::kInRegisters && chosen_[k] < 0) return -kInfinity;
    return sanitized(scores_.input(chosen_[k]));
  }

  PF_HD void write_weights() {
    const bool relative = params_.renormalize && !params_.dense_weights;
    float top = -kLargestFloat, sum = 0;
    for_own_choices([&](int k, float& value) {
      value = chosen_input(k);
      top = max(value, top);
    });
    if (relative) top = from_ordered(Team::reduce(to_ordered(top), Max{}));

    for_own_choices([&](int, float& x) {
      x = relative ? scores_.relative_score(x, top) : scores_.score(x);
      sum += x;
    });
    sum = params_.renormalize ? Team::reduce_among(sum, params_.top_k, Sum{}) : 1.0f;
    if (params_.renormalize && !relative) sum += 1e-20f;

    float* dense =
        params_.dense_weights ? params_.dense_weights + token_ * params_.num_experts : nullptr;
    if (dense) {
      Team::sync();  // the scores may be this very row
      for_each_spread(Team::lane(), params_.num_experts, Team::kSize, [&](int e) { dense[e] = 0; });
      Team::sync();
    }
    for_own_choices([&](int k, float value) {
      const int64_t at = token_ * params_.top_k + k;
      const float share = relative ? value / FloatDivisor(sum) : value / sum;
      const float weight = sum == 0 || is_padding_ ? 0.0f : share * params_.routed_scale;
      const bool is_given = !Chooser::kInRegisters && params_.given_ids;
      params_.weights[at] = weight;
      params_.ids.set(at, is_padding_ ? -1 : is_given ? params_.given_ids[at] : chosen_[k]);
      if (dense) dense[chosen_[k]] = weight;
    });
  }

  // noaux_tc's answer for a hopeless row: the first experts, evenly, and the scores as they were.
  PF_HD void write_fallback() {
    PF_UNROLL_BY(1)
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
      params_.weights[token_ * params_.top_k + k] = 1.0f / params_.top_k;
      params_.ids.set(token_ * params_.top_k + k, k);
    }
    PF_UNROLL_BY(1)
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) {
      params_.dense_weights[token_ * params_.num_experts + e] =
          params_.clears_hopeless_rows ? 0 : scores_.score(scores_.input(e));
    }
  }

  // A weight w has gradient w * (d_w - the weighted mean of d_w) in the logarithm of its score.
  PF_HD void write_gradient() {
    const float* weights = params_.weights + token_ * params_.top_k;
    const float* d_weights = params_.d_weights + token_ * params_.top_k;
    float total = 0;
    PF_UNROLL_BY(1)
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize)
      total += weights[k] * d_weights[k];
    total = Team::reduce(total, Sum{});
    const float mean =
        params_.renormalize && params_.routed_scale != 0 ? total / params_.routed_scale : 0.0f;

    PF_UNROLL_BY(1)
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) {
      float gradient = 0;
      PF_UNROLL_BY(1)
      for (int k = 0; k < params_.top_k; ++k) {
        if (chosen_[k] == e) gradient += weights[k] * (d_weights[k] - mean);
      }
      const float x = sanitized(scores_.input(e));
      if (gradient != 0) gradient *= scores_.log_slope(x);
      if (params_.scoring == Scoring::kSoftmax && !params_.renormalize)
        gradient -= scores_.score(x) * total;
      params_.d_logits.set(token_ * params_.num_experts + e, is_padding_ ? 0.0f : gradient);
    }
  }

  const RouteParams& params_;
  const int64_t token_;
  const bool is_padding_;  // looked at last, so that nothing waits for its load
  ExpertScores<Team> scores_;
  int* const chosen_;
  uint32_t* const spare_;
  float own_value_ = 0;
};

}  // namespace pf
