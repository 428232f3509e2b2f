// Chooses among a few hundred experts, a run of them in each lane's registers.
#pragma once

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

  PF_DEVICE static bool choose(const Scores& scores, uint32_t* workspace, int* chosen) {
    const RouteParams& params = scores.params;
    const int first = lane_idx() * kRun;
    bool competes = first < params.num_experts;
    AnyFloat<Run> logits, biases;
    load(params.logits, scores.start() + (competes ? first : 0), logits);
    if (params.bias) load(params.bias, scores.bias_start() + (competes ? first : 0), biases);
    float merits[kRun], bias[kRun] = {};
    logits.visit(params.logits.dtype, [&](const auto& run) { run.widen(merits); });
    if (params.bias) biases.visit(params.bias.dtype, [&](const auto& run) { run.widen(bias); });
    scores.template to_merits<kRun>(merits, bias);
    if (scores.has_groups() && !keep_best_groups(scores, merits, competes)) return false;

    // Each lane sorts its run into a queue. A choice is then the best head, and one step onward.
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
                                                  static_cast<uint32_t>(first + i)};
    queue[kRun * kWarpSize] = {kRejected, 0};

    Entry head = queue[competes ? 0 : kRun * kWarpSize];
    for_each_spread(0, params.top_k, 1, [&](int k) {
      if (is_first(head.key == warp_reduce(head.key, Max{}), lane_idx())) {
        chosen[k] = head.expert;
        queue += kWarpSize;
        head = *queue;
      }
    });
    return true;
  }

 private:
  struct alignas(8) Entry {
    uint32_t key, expert;
  };

  // Whether `lane` is the lowest that ties, and so holds the lowest id.
  PF_DEVICE static bool is_first(bool ties, int lane) {
    return ballot(ties) << (kWarpSize - 1 - lane) == LaneMask{1} << (kWarpSize - 1);
  }

  template <class T>
  using Run = Pack<T, kRun>;

  PF_DEVICE static void load(Reals from, int64_t first, AnyFloat<Run>& to) {
    to.fill(from.dtype, [&](auto& run, auto type) {
      run = run.load(static_cast<const decltype(type)*>(from.data) + first);
    });
  }

  PF_DEVICE static bool keep_best_groups(const Scores& scores, const float* merits,
                                         bool& competes) {
    const int lanes =
        scores.params.num_groups > 1 ? scores.params.experts_per_group / uint32_t{kRun} : kWarpSize;
    const int leader = lane_idx() & -lanes;
    TopTwo top;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) top.add(merits[i]);
    const float own =
        scores.group_merit(group_reduce(competes ? top : TopTwo{}, lanes, TopTwo::Merge{}));

    const bool counts = competes && lane_idx() == leader && own > -kInfinity;
    uint32_t key = competes ? to_ordered(own) : kRejected;
    for_each_spread(0, scores.params.top_groups, 1, [&](int) {
      if (is_first(key == warp_reduce(key, Max{}), leader)) key = kRejected;
    });
    competes &= key == kRejected;
    return scores.has_enough_groups(counts);
  }
};

}  // namespace pf
