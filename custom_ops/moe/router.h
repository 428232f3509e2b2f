// Routes one token: a Chooser picks its experts, and this weighs them.
#pragma once

#include "moe/expert_scores.h"

namespace pf {

// A Chooser offers its Team, workspace_words(params) and choose(scores, workspace, chosen). In
// memory, that lists all the choices, and returns false if noaux_tc finds too few finite groups.
// One that is kInRegisters serves only a forward pass with a lane for each choice. It normalizes
// the scores from what it has loaded, and gives each lane its own choice. If it kMayFail, it
// returns false for a token that must be routed again in memory.
template <class Chooser>
class TokenRouter {
  using Team = typename Chooser::Team;

 public:
  PF_HD static int workspace_words(const RouteParams& params) {
    return chosen_words(params) + round_up<uint32_t>(Chooser::workspace_words(params), 4);
  }

  PF_HD TokenRouter(const RouteParams& params, int64_t token, uint32_t* workspace)
      : params_(params),
        token_(token),
        first_choice_(token * static_cast<uint32_t>(params.top_k)),
        scores_(params, token),
        chosen_(reinterpret_cast<int*>(workspace)),
        spare_(workspace + chosen_words(params)) {}

  // Returns false if the chooser failed.
  PF_HD bool run() {
    is_live_ = params_.token_mask ? params_.token_mask[token_] : 1;
    if constexpr (Chooser::kInRegisters) {
      // Weights are written even so, since the warp's other teams need this one for shuffles.
      const bool is_chosen = Chooser::choose(scores_, spare_, &own_choice_);
      if (is_chosen || !params_.dense_weights) write_weights();
      return is_chosen || !is_live_;
    } else {
      run_in_memory();
      return true;
    }
  }

 private:
  PF_HD static int chosen_words(const RouteParams& params) {
    return Chooser::kInRegisters ? 0 : round_up<uint32_t>(params.top_k, 4);
  }

  PF_HD int chosen(int k) const { return Chooser::kInRegisters ? own_choice_ : chosen_[k]; }

  PF_HD void run_in_memory() {
    scores_.normalize([&](auto visit) {
      for_each_spread(Team::lane(), params_.num_experts, Team::kSize,
                      [&](int e) { visit(scores_.input(e)); });
    });
    if (params_.given_ids) {
      PF_UNROLL_BY(1)
      for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
        const int64_t id = params_.given_ids[first_choice_ + k];
        chosen_[k] = 0 <= id && id < params_.num_experts ? id : -1;
      }
    } else if (!Chooser::choose(scores_, spare_, chosen_)) {
      return write_fallback();
    }
    Team::sync();
    if (params_.d_logits) {
      write_gradient();
    } else {
      write_weights();
    }
  }

  // Calls `visit(k, value)` for this lane's choices, each with a float to keep. In registers, a
  // lane with none takes the steps too, which saves branches.
  template <class Visit>
  PF_HD void for_own_choices(Visit visit) {
    if constexpr (Chooser::kInRegisters) {
      visit(Team::lane(), own_value_);
    } else {
      for_each_spread(Team::lane(), params_.top_k, Team::kSize,
                      [&](int k) { visit(k, reinterpret_cast<float*>(spare_)[k]); });
    }
  }

  PF_HD float chosen_input(int k) const {
    if (params_.scoring == Scoring::kGiven) return scores_.input(chosen(k));
    if (!Chooser::kInRegisters && chosen(k) < 0) return -kInfinity;
    return sanitized(scores_.input(chosen(k)));
  }

  PF_HD void write_weights() {
    const bool relative = params_.renormalize && !params_.dense_weights;
    float top = -kLargestFloat, sum = 0;
    for_own_choices([&](int k, float& value) {
      value = chosen_input(k);
      if (k < params_.top_k) top = max(value, top);
    });
    if (relative) top = from_ordered(Team::reduce(to_ordered(top), Max{}));

    for_own_choices([&](int k, float& x) {
      x = relative ? scores_.relative_score(x, top) : scores_.score(x);
      sum += k < params_.top_k ? x : 0.0f;
    });
    sum = params_.renormalize ? Team::sum_first(sum, params_.top_k) : 1.0f;
    if (params_.renormalize && !relative) sum += 1e-20f;

    float* dense =
        params_.dense_weights ? params_.dense_weights + token_ * params_.num_experts : nullptr;
    if (dense) {
      Team::sync();  // the scores may be this very row
      for_each_spread(Team::lane(), params_.num_experts, Team::kSize, [&](int e) { dense[e] = 0; });
      Team::sync();
    }
    for_own_choices([&](int k, float value) {
      if (k >= params_.top_k) return;
      const int64_t at = first_choice_ + static_cast<uint32_t>(k);
      const float share = relative ? value / FloatDivisor(sum) : value / sum;
      float weight = sum == 0 || !is_live_ ? 0.0f : share * params_.routed_scale;
      if (params_.expert_scale && is_live_ && chosen(k) >= 0)
        weight *= params_.expert_scale[chosen(k)];
      const bool is_given = !Chooser::kInRegisters && params_.given_ids;
      params_.weights[at] = weight;
      params_.ids.set(at, !is_live_ ? -1 : is_given ? params_.given_ids[at] : chosen(k));
      if (dense) dense[chosen(k)] = weight;
    });
  }

  // noaux_tc's answer for a hopeless row: the first experts, evenly, and the scores as they were.
  PF_HD void write_fallback() {
    PF_UNROLL_BY(1)
    for (int k = Team::lane(); k < params_.top_k; k += Team::kSize) {
      params_.weights[first_choice_ + k] = 1.0f / params_.top_k;
      params_.ids.set(first_choice_ + k, k);
    }
    PF_UNROLL_BY(1)
    for (int e = Team::lane(); e < params_.num_experts; e += Team::kSize) {
      params_.dense_weights[token_ * params_.num_experts + e] =
          params_.clears_hopeless_rows ? 0 : scores_.score(scores_.input(e));
    }
  }

  // A weight w has gradient w * (d_w - the weighted mean of d_w) in the logarithm of its score.
  PF_HD void write_gradient() {
    const float* weights = params_.weights + first_choice_;
    const float* d_weights = params_.d_weights + first_choice_;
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
      params_.d_logits.set(token_ * params_.num_experts + e, is_live_ ? gradient : 0.0f);
    }
  }

  const RouteParams& params_;
  const int64_t token_, first_choice_;
  uint8_t is_live_ = 1;  // looked at last, so that nothing waits for its load
  ExpertScores<Team> scores_;
  int* const chosen_;
  uint32_t* const spare_;
  int own_choice_ = 0;
  float own_value_ = 0;
};

}  // namespace pf
