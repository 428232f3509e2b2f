// Chooses among a few hundred experts, a run of them in each lane's registers.
#pragma once

#include <type_traits>

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "moe/expert_scores.h"

namespace pf {

struct Warp {
  static constexpr int kSize = kWarpSize;

  PF_DEVICE static int lane() { return lane_idx(); }
  PF_DEVICE static void sync() { sync_warp(); }

  template <class T, class Op>
  PF_DEVICE static T reduce(T value, Op op) {
    return warp_reduce(value, op);
  }

  template <class T, class Op>
  PF_DEVICE static T reduce_among(T value, int lanes, Op op) {
    return group_reduce(value, lanes, op);
  }
};

template <int kRun>
class ChooseInRegisters {
 public:
  using Scores = ExpertScores<Warp>;
  static constexpr bool kInRegisters = true;

  // A run must be one aligned load, and a group a power of two of whole runs.
  static bool suits(const RouteParams& params) {
    const auto loads = [](Reals x) {
      return x.dtype != DType::kDouble && is_aligned(x.data, kVectorBytes);
    };
    const int size = params.experts_per_group;
    if (params.given_ids || params.top_k > kWarpSize) return false;
    return params.num_experts <= kRun * kWarpSize && size % kRun == 0 &&
           (params.num_groups == 1 || (size & (size - 1)) == 0) && loads(params.logits) &&
           (!params.bias || loads(params.bias));
  }

  PF_HD static int workspace_words(const RouteParams&) {
    return (kRun + 1) * kWarpSize * sizeof(Entry) / sizeof(uint32_t);
  }

  PF_DEVICE static bool choose(Scores& scores, uint32_t* workspace, int* chosen) {
    const RouteParams& params = scores.params;
    const int first = lane_idx() * kRun;
    bool competes = first < params.num_experts;
    AnyFloat<Run> logits, biases;
    load(params.logits, scores.start() + (competes ? first : 0), logits);
    if (params.bias) load(params.bias, scores.bias_start() + (competes ? first : 0), biases);
    float merits[kRun], bias[kRun] = {};
    logits.visit(params.logits.dtype, [&](const auto& run) { run.widen(merits); });
    if (params.bias) biases.visit(params.bias.dtype, [&](const auto& run) { run.widen(bias); });
    scores.normalize([&](auto visit) {
      PF_UNROLL
      for (const float x : merits) visit(competes ? x : -kInfinity);
    });
    scores.template to_merits<kRun>(merits, bias);

    if (scores.has_groups()) {
      const TopTwo top = best_of_group(params, merits, competes);
      if (!keep_best_groups(scores, top, competes)) return false;

      // Each group that is left has two experts as good as its second. Without a bias, 16-bit
      // logits would often tie.
      if (params.bias && params.top_k <= 2 * params.top_groups) {
        const uint32_t floor = warp_reduce(competes ? to_ordered(top.second) : ~0u, Min{});
        if (rank_from(competes ? from_ordered(floor) : __builtin_nanf(""), merits, params.top_k,
                      workspace, chosen))
          return true;
        sync_warp();
      }
    }
    take_in_turn(merits, competes, params.top_k, workspace, chosen);
    return true;
  }

 private:
  struct alignas(8) Entry {
    uint32_t key, expert;
  };

  // Ranks the experts at or above a floor all at once, a lane for each. Returns false if they are
  // too many, or if two tie.
  PF_DEVICE static bool rank_from(float floor, const float* merits, int top_k, uint32_t* workspace,
                                  int* chosen) {
    float* listed = reinterpret_cast<float*>(workspace);
    uint32_t* experts = workspace + kWarpSize;
    listed[lane_idx()] = -kInfinity;
    sync_warp();

    uint32_t count = 0;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) count += merits[i] >= floor;
    auto [place, size] = warp_scan_small<kRun>(count);
    if (size > kWarpSize) return false;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (merits[i] >= floor) {
        listed[place] = merits[i];
        experts[place++] = lane_idx() * kRun + i;
      }
    }
    sync_warp();

    const float own = listed[lane_idx()];
    const uint32_t expert = experts[lane_idx()];
    float ahead[4] = {};
    for_each_spread(0, size, 16, [&](int first) {
      PF_UNROLL
      for (int part = 0; part < 16; part += 4) {
        const auto others = Vector<float>::load(listed + first + part);
        PF_UNROLL
        for (int i = 0; i < 4; ++i) ahead[i] += others[i] > own ? 1.0f : 0.0f;
      }
    });
    const bool is_listed = static_cast<uint32_t>(lane_idx()) < size;
    const uint32_t rank = is_listed ? (ahead[0] + ahead[1]) + (ahead[2] + ahead[3]) : 0;
    if (2 * warp_reduce(rank, Sum{}) != size * (size - 1)) return false;
    if (is_listed && rank < static_cast<uint32_t>(top_k)) chosen[rank] = expert;
    return true;
  }

  // Each lane sorts its run into a queue. A choice is then the best head, and one step onward.
  PF_DEVICE static void take_in_turn(const float* merits, bool competes, int top_k,
                                     uint32_t* workspace, int* chosen) {
    using Ranks = std::conditional_t<kRun <= 8, uint32_t, uint64_t>;  // four bits each
    auto ranks = static_cast<Ranks>(0xfedcba9876543210);
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      PF_UNROLL
      for (int j = i + 1; j < kRun; ++j) {
        if (merits[j] > merits[i]) ranks += (Ranks{1} << 4 * i) - (Ranks{1} << 4 * j);
      }
    }
    Entry* queue = reinterpret_cast<Entry*>(workspace) + lane_idx();
    PF_UNROLL
    for (int i = 0; i < kRun; ++i)
      queue[(ranks >> 4 * i & 15) * kWarpSize] = {to_ordered(merits[i]),
                                                  static_cast<uint32_t>(lane_idx() * kRun + i)};
    queue[kRun * kWarpSize] = {kRejected, 0};

    Entry head = queue[competes ? 0 : kRun * kWarpSize];
    for_each_spread(0, top_k, 1, [&](int k) {
      if (is_first(head.key == warp_reduce(head.key, Max{}))) {
        chosen[k] = head.expert;
        queue += kWarpSize;
        head = *queue;
      }
    });
  }

  // Whether this lane is the lowest that ties, and so holds the lowest id.
  PF_DEVICE static bool is_first(bool ties) {
    return ballot(ties) << (kWarpSize - 1 - lane_idx()) == LaneMask{1} << (kWarpSize - 1);
  }

  template <class T>
  using Run = Pack<T, kRun>;

  PF_DEVICE static void load(Reals from, int64_t first, AnyFloat<Run>& to) {
    to.fill(from.dtype, [&](auto& run, auto type) {
      run = run.load(static_cast<const decltype(type)*>(from.data) + first);
    });
  }

  PF_DEVICE static int lanes_per_group(const RouteParams& params) {
    return params.num_groups > 1 ? params.experts_per_group / uint32_t{kRun} : kWarpSize;
  }

  PF_DEVICE static TopTwo best_of_group(const RouteParams& params, const float* merits,
                                        bool competes) {
    TopTwo halves[2];
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) halves[i % 2].add(merits[i]);
    return group_reduce(competes ? TopTwo::Merge{}(halves[0], halves[1]) : TopTwo{},
                        lanes_per_group(params), TopTwo::Merge{});
  }

  // A group's lanes share out the groups that it must be compared with.
  PF_DEVICE static bool keep_best_groups(const Scores& scores, TopTwo top, bool& competes) {
    const RouteParams& params = scores.params;
    const int lanes = lanes_per_group(params), leader = lane_idx() & -lanes;
    const LaneMask members = ~LaneMask{0} >> (kWarpSize - lanes) << leader;
    const float merit = scores.group_merit(top);
    const bool counts = competes && lane_idx() == leader && merit > -kInfinity;

    int rank = 0;
    const auto compare = [&](int first) {
      const int group = first + lane_idx() - leader;
      const float other = shuffle(merit, group * lanes % kWarpSize);
      const bool is_ahead = group * lanes < leader ? other >= merit : other > merit;
      rank += count_lanes(ballot(group < params.num_groups && is_ahead) & members);
    };
    compare(0);
    for_each_spread(lanes, params.num_groups, lanes, compare);
    competes &= rank < params.top_groups;
    return scores.has_enough_groups(counts);
  }
};

}  // namespace pf
