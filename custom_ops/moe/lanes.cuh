// The teams that route a token on a GPU, and how a lane loads its experts.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "moe/expert_scores.h"

namespace pf {

// An aligned group of lanes. Its whole warp must make each call.
template <int kLanes>
struct Lanes {
  static constexpr int kSize = kLanes;

  PF_DEVICE static int lane() { return thread_idx() % uint32_t{kLanes}; }
  PF_DEVICE static void sync() { sync_warp(); }

  template <class T, class Op>
  PF_DEVICE static T reduce(T value, Op op) {
    if constexpr (kLanes == kWarpSize) return warp_reduce(value, op);
    return group_reduce(value, kLanes, op);
  }

  template <class T, class Op>
  PF_DEVICE static T reduce_among(T value, int lanes, Op op) {
    return group_reduce(value, lanes, op);
  }

  // The other lanes hold 0, and to add a few of those is quicker than to ask whether to.
  PF_DEVICE static float sum_first(float value, int lanes) {
    constexpr int kAlways = min(8, kLanes);
    value = group_reduce(value, kAlways, Sum{});
    if (lanes <= kAlways) return value;
    PF_UNROLL
    for (int distance = kAlways; distance < kLanes; distance *= 2)
      value += shuffle_xor(value, distance);
    return value;
  }
};

using Warp = Lanes<kWarpSize>;

// A lane's experts, in packs that start `step` apart and stop at `end`.
template <int kCount>
struct OwnExperts {
  static constexpr int kPackExperts = min(kCount, 4), kPacks = kCount / kPackExperts;
  const uint32_t first, step, end;

  PF_DEVICE OwnExperts(int first, int step, int end) : first(first), step(step), end(end) {}

  // Each pack must be one aligned load, and each choice needs a lane.
  static bool suit(const RouteParams& params, int lanes) {
    const auto loads = [](Reals x) {
      return x.dtype != DType::kDouble && is_aligned(x.data, kPackExperts * size_of(x.dtype));
    };
    return !params.given_ids && params.top_k <= lanes && params.num_tokens <= kMaxSmallIndex &&
           params.experts_per_group % kPackExperts == 0 && loads(params.logits) &&
           (!params.bias || loads(params.bias));
  }

  PF_DEVICE bool has(int i) const { return first + i / kPackExperts * step < end; }
  PF_DEVICE uint32_t operator[](uint32_t i) const {
    return first + i / kPackExperts * step + i % kPackExperts;
  }

  // Gives the inputs and biases, with -inf past the end, and normalizes the scores from them.
  template <class Team>
  PF_DEVICE void load(ExpertScores<Team>& scores, float* x, float* bias) const {
    const RouteParams& params = scores.params;
    if (params.bias) load(params.bias, scores.bias_start(), bias);
    load(params.logits, scores.start(), x);
    scores.normalize([&](auto visit) {
      PF_UNROLL
      for (int i = 0; i < kCount; ++i) visit(x[i]);
    });
  }

 private:
  PF_DEVICE void load(Reals from, int64_t start, float* values) const {
    dispatch_float(from.dtype, [&](auto type) {
      using Stored = Pack<decltype(type), kPackExperts>;
      const auto* row = static_cast<const decltype(type)*>(from.data) + start + first;
      Stored packs[kPacks];
      PF_UNROLL
      for (int i = 0; i < kPacks; ++i)
        packs[i] = has(i * kPackExperts) ? Stored::load(row + i * step) : Stored::all(-kInfinity);
      PF_UNROLL
      for (int i = 0; i < kPacks; ++i) packs[i].widen(values + i * kPackExperts);
    });
  }
};

}  // namespace pf
