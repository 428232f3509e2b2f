// Chooses among a few hundred experts, a share of them in each lane's registers.
//
// A merit and an id need more than 32 bits, and a team finds the largest of 32 in a third of the
// time. So merits are rounded to 23 bits of the range in which the choices must lie, and the id
// fills the rest of a key. Rounding keeps their order, but may make a tie of two that differ. The
// choices are therefore checked against the exact merits. About one token in 100,000 fails.
#pragma once

#include "moe/lanes.cuh"

namespace pf {

template <int kLanes, int kCount>
class ChooseByShortKeys {
  using Own = OwnExperts<kCount>;
  static constexpr int kMaxExperts = kLanes * kCount, kPackExperts = Own::kPackExperts;

 public:
  using Team = Lanes<kLanes>;
  using Scores = ExpertScores<Team>;
  static constexpr bool kInRegisters = true, kMayFail = true;
  static constexpr int kExpertsPerLane = kCount;

  // At least top_k lanes must compete, so that their best merits bound the range.
  static bool suits(const RouteParams& params) {
    if (!Own::suit(params, kLanes) || params.num_groups > kLanes) return false;
    if (kLanes < kWarpSize && params.dense_weights) return false;  // which may be written in place
    const int lanes = 1 << log2_group_lanes(params), size = params.experts_per_group;
    return size <= lanes * kCount &&
           params.top_k <= params.top_groups * min(lanes, size / kPackExperts);
  }

  PF_HD static int workspace_words(const RouteParams&) { return 0; }

  PF_DEVICE static bool choose(Scores& scores, uint32_t*, int* own_choice) {
    const RouteParams& params = scores.params;
    const Own experts = own_experts(params);
    float merits[kCount], bias[kCount] = {};
    experts.load(scores, merits, bias);
    scores.template to_merits<kCount>(merits, bias);

    TopTwo own;
    bool competes = true, has_group = true;
    if (scores.has_groups()) {
      own = top_two(merits);
      has_group = keep_best_groups(scores, own, competes);
    } else {
      PF_UNROLL
      for (const float merit : merits) own.first = max(merit, own.first);
    }

    uint32_t keys[kCount];
    make_keys(merits, competes ? own.first : -kInfinity, experts, keys);
    const Taken taken = take(keys, params.top_k);
    *own_choice = min<uint32_t>(~taken.own & kIdMask, params.num_experts - 1);
    return is_exact(scores.merit(*own_choice), merits, competes, has_group && taken.last > kIdMask,
                    params.top_k);
  }

 private:
  static constexpr int kIdBits = max(9, 32 - __builtin_clz(kMaxExperts - 1));
  static constexpr uint32_t kIdMask = (1 << kIdBits) - 1;

  // Each group has the same number of lanes, a power of two.
  PF_HD static int log2_group_lanes(const RouteParams& params) {
    constexpr int kLog2Lanes = __builtin_ctz(kLanes);
    return params.num_groups > 1 ? kLog2Lanes - params.log2_groups : kLog2Lanes;
  }

  PF_DEVICE static Own own_experts(const RouteParams& params) {
    const int shift = log2_group_lanes(params), group = Team::lane() >> shift,
              size = params.experts_per_group;
    return Own(
        group * size + (Team::lane() - (group << shift)) * kPackExperts, kPackExperts << shift,
        params.num_groups > 1 ? min((group + 1) * size, params.num_experts) : params.num_experts);
  }

  // `best` is -inf in a lane that does not compete. A key with nothing but its id is out of range.
  PF_DEVICE static void make_keys(const float* merits, float best, Own experts, uint32_t* keys) {
    const bool competes = best > -kInfinity;
    const float top = from_ordered(Team::reduce(to_ordered(best), Max{})),
                low = from_ordered(Team::reduce(to_ordered(competes ? best : kInfinity), Min{}));
    const float scale = 0.875f * reciprocal(max(top - low, 0x1p-100f)), at_top = competes ? 1 : 0;

    // Added to 1, a share of this fills the bits of the fraction that a key has room for.
    constexpr float kSpan = 512.0f / (1 << kIdBits) - 0x1p-23f;
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float share = saturate((merits[i] - top) * scale + 1);
      keys[i] =
          (bit_cast<uint32_t>(share * (at_top * kSpan) + 1) << kIdBits) + (kIdMask - experts[i]);
    }
  }

  struct Taken {
    uint32_t own = 0, last = 0;  // lane k owns choice k
  };

  // Keys are distinct. Less the last choice, those under it wrap around and stay in order above
  // all that are taken. So a turn changes no key, and costs one instruction for each on sm_90.
  PF_DEVICE static Taken take(const uint32_t* keys, int top_k) {
    Taken taken;
    int k = 0;
    PF_UNROLL_BY(1)
    do {
      uint32_t best[2] = {};
      PF_UNROLL
      for (int i = 0; i < kCount; ++i) best[i % 2] = max(keys[i] - taken.last, best[i % 2]);
      taken.last += Team::reduce(max(best[0], best[1]), Max{});
      if (Team::lane() == k) taken.own = taken.last;
    } while (++k < top_k);
    return taken;
  }

  // No choice may be ahead of the one before it, and no other expert ahead of the last.
  PF_DEVICE static bool is_exact(float chosen, const float* merits, bool competes, bool is_sound,
                                 int top_k) {
    const int leader = lane_idx() - Team::lane();
    const float last = shuffle(chosen, leader + top_k - 1),
                earlier = shuffle(chosen, max(lane_idx() - 1, leader));
    float ahead = detail::kRounder;  // so that the count stands in its low bits
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) ahead += merits[i] > last ? 1.0f : 0.0f;
    uint32_t faults =
        competes ? bit_cast<uint32_t>(ahead) - bit_cast<uint32_t>(+detail::kRounder) : 0;
    if (Team::lane() < top_k) faults += chosen > earlier ? kMaxExperts : chosen > last ? -1 : 0;
    return Team::reduce(faults + (is_sound ? 0 : kMaxExperts), Sum{}) == 0;
  }

  PF_DEVICE static TopTwo top_two(const float* merits) {
    TopTwo halves[2];
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) halves[i % 2].add(merits[i]);
    return TopTwo::Merge{}(halves[0], halves[1]);
  }

  // A group's lanes share out the groups that it must be compared with. Returns false in the
  // lanes of one that is kept without a finite merit.
  PF_DEVICE static bool keep_best_groups(const Scores& scores, TopTwo own, bool& competes) {
    const RouteParams& params = scores.params;
    const int shift = log2_group_lanes(params), lanes = 1 << shift, leader = Team::lane() & -lanes;
    const int team = lane_idx() - Team::lane();
    const LaneMask members = ~LaneMask{0} >> (kWarpSize - lanes) << (team + leader);
    const float merit = scores.group_merit(group_reduce(own, lanes, TopTwo::Merge{}));

    // Lanes past the last group have no experts, and so are ahead of no other group.
    int rank = 0;
    const auto compare = [&](int first) {
      const int from = (first + Team::lane() - leader) << shift;
      const float other = shuffle(merit, team + from % uint32_t{kLanes});
      const bool is_ahead = from < leader ? other >= merit : other > merit;
      rank += count_lanes(ballot(from < kLanes && is_ahead) & members);
    };
    compare(0);
    compare(lanes);
    for_each_spread(2 * lanes, params.num_groups, lanes, compare);
    competes = rank < params.top_groups;
    return !competes || (merit > -kInfinity && leader >> shift < params.num_groups);
  }
};

}  // namespace pf
