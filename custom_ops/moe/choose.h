// Chooses among any number of experts, whose keys stay in the workspace.
#pragma once

#include "moe/expert_scores.h"

namespace pf {

template <class Lanes>
class ChooseInMemory {
 public:
  using Team = Lanes;
  using Scores = ExpertScores<Team>;
  static constexpr bool kInRegisters = false, kMayFail = false;

  PF_HD static int workspace_words(const RouteParams& params) {
    return params.num_experts + params.num_groups;
  }

  PF_HD static bool choose(const Scores& scores, uint32_t* keys, int* chosen) {
    if (!rank(scores, keys)) return false;
    take_best(scores.params, keys, chosen);
    return true;
  }

 protected:
  // Gives each expert its key. False if too few groups can be chosen.
  PF_HD static bool rank(const Scores& scores, uint32_t* keys) {
    make_keys(scores, keys);
    return !scores.has_groups() || keep_best_groups(scores, keys);
  }

 private:
  PF_HD static void make_keys(const Scores& scores, uint32_t* keys) {
    constexpr int kBatch = 8;  // loads in flight
    const RouteParams& params = scores.params;
    for (int first = Team::lane(); first < params.num_experts; first += kBatch * Team::kSize) {
      const int count = ceil_div<uint32_t>(params.num_experts - first, Team::kSize);
      float x[kBatch], bias[kBatch] = {};
      params.logits.gather<kBatch>(scores.start() + first, Team::kSize, count, x);
      if (params.bias)
        params.bias.gather<kBatch>(scores.bias_start() + first, Team::kSize, count, bias);
      scores.template to_merits<kBatch>(x, bias);
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) keys[first + i * Team::kSize] = to_ordered(x[i]);
      }
    }
    Team::sync();
  }

  PF_HD static bool keep_best_groups(const Scores& scores, uint32_t* keys) {
    const int num_groups = scores.params.num_groups, size = scores.params.experts_per_group;
    uint32_t* group_keys = keys + scores.params.num_experts;
    int shift = 0;  // 2^shift lanes share a group
    while (num_groups << (shift + 1) <= Team::kSize) ++shift;
    const int lanes = 1 << shift, part = Team::lane() & (lanes - 1),
              per_step = Team::kSize >> shift;

    uint32_t num_finite = 0;
    for (int first = 0; first < num_groups; first += per_step) {
      const int group = first + (Team::lane() >> shift);
      TopTwo top;
      for (int i = part; i < (group < num_groups ? size : 0); i += lanes)
        top.add(from_ordered(keys[group * size + i]));
      const float merit = scores.group_merit(Team::reduce_among(top, lanes, TopTwo::Merge{}));
      if (part == 0 && group < num_groups) {
        group_keys[group] = to_ordered(merit);
        num_finite += merit > -kInfinity;
      }
    }
    Team::sync();

    for (int group = Team::lane() >> shift; group < num_groups; group += per_step) {
      int rank = 0;
      for (int other = 0; other < num_groups; ++other)
        rank += group_keys[other] + (other < group) > group_keys[group];
      for (int i = part; i < size && rank >= scores.params.top_groups; i += lanes)
        keys[group * size + i] = kRejected;
    }
    Team::sync();
    return scores.has_enough_groups(num_finite);
  }

  // Each lane knows the best of its own column of experts. Taking one costs a reduction to find
  // it and another to refresh its column.
  PF_HD static void take_best(const RouteParams& params, uint32_t* keys, int* chosen) {
    const auto best_of = [&](int first, int step) {
      uint32_t key = kRejected, expert = 0;
      PF_UNROLL_BY(8)
      for (int e = first; e < params.num_experts; e += step) {
        if (keys[e] > key) {
          key = keys[e];
          expert = e;
        }
      }
      return expert_key(key, expert);
    };

    ExpertKey own = best_of(Team::lane(), Team::kSize);
    Team::sync();
    for (int k = 0; k < params.top_k; ++k) {
      const uint32_t expert = expert_of(Team::reduce(own, Max{})), column = expert % Team::kSize;
      if (Team::lane() == 0) {
        chosen[k] = expert;
        keys[expert] = kRejected;
      }
      Team::sync();
      const ExpertKey rest = Team::reduce(
          best_of(column + Team::lane() * Team::kSize, Team::kSize * Team::kSize), Max{});
      if (Team::lane() == static_cast<int>(column)) own = rest;
      Team::sync();
    }
  }
};

}  // namespace pf
