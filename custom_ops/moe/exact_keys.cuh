// Chooses among so few experts that a lane has one pack of them, and a team a few lanes. Each
// choice is the best key that is left.
#pragma once

#include "moe/lanes.cuh"

namespace pf {

template <int kLanes>
class ChooseByExactKeys {
  static constexpr int kPackExperts = 4;

 public:
  using Team = Lanes<kLanes>;
  static constexpr bool kInRegisters = true, kMayFail = false;
  static constexpr int kExpertsPerLane = kPackExperts;

  static bool suits(const RouteParams& params) {
    return OwnExperts<kPackExperts>::suit(params, kLanes) &&
           params.num_experts <= kLanes * kPackExperts && params.num_groups == 1 &&
           !params.dense_weights;
  }

  PF_HD static int workspace_words(const RouteParams&) { return 0; }

  PF_DEVICE static bool choose(ExpertScores<Team>& scores, uint32_t*, int* own_choice) {
    const OwnExperts<kPackExperts> experts(Team::lane() * kPackExperts, 0,
                                           scores.params.num_experts);
    float merits[kPackExperts], bias[kPackExperts] = {};
    experts.load(scores, merits, bias);
    scores.template to_merits<kPackExperts>(merits, bias);

    ExpertKey keys[kPackExperts];
    PF_UNROLL
    for (int i = 0; i < kPackExperts; ++i) keys[i] = expert_key(to_ordered(merits[i]), experts[i]);
    PF_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      if (k >= 2 && k >= scores.params.top_k) break;
      const ExpertKey best = Team::reduce(max(max(keys[0], keys[1]), max(keys[2], keys[3])), Max{});
      if (Team::lane() == k) *own_choice = expert_of(best);
      PF_UNROLL
      for (ExpertKey& key : keys) key = expert_of(key) == expert_of(best) ? 0 : key;
    }
    return true;
  }
};

}  // namespace pf
