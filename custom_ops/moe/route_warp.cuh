// What a warp does to route its tokens, in any kernel.
#pragma once

#include "moe/choose.h"
#include "moe/router.h"
#include "moe/short_keys.cuh"

namespace pf {

// Each common kind of router gets copies of the code, in which what it `pin`s is constant. That
// takes the branches out of a call that is bound by the length of its path.
struct AnyRouter {
  static bool is(const RouteParams&) { return true; }
  PF_HD static void pin(RouteParams&) {}
};

template <DType kLogits, Scoring kScoring, bool kHasBias, bool kHasGroups,
          bool kRenormalizes = true>
struct Router {
  static bool is(const RouteParams& params) {
    return params.logits.dtype == kLogits && params.scoring == kScoring &&
           bool{params.bias} == kHasBias && (params.num_groups > 1) == kHasGroups &&
           params.renormalize == kRenormalizes && !params.dense_weights && !params.expert_scale &&
           (!kHasBias || params.bias.dtype == DType::kFloat) &&
           (!kHasGroups || params.group_score == GroupScore::kTopTwoSum);
  }

  PF_HD static void pin(RouteParams& params) {
    params.logits.dtype = kLogits;
    params.scoring = kScoring;
    params.group_score = GroupScore::kTopTwoSum;
    params.bias.dtype = DType::kFloat;
    params.renormalize = kRenormalizes;
    params.dense_weights = nullptr;
    params.expert_scale = nullptr;
    if (!kHasBias) params.bias.data = nullptr;
    if (!kHasGroups) params.num_groups = 1;
    if (bool{params.bias} != kHasBias || (params.num_groups > 1) != kHasGroups)
      __builtin_unreachable();
  }
};

template <DType kLogits>
struct CommonRouters {
  using Softmax = Router<kLogits, Scoring::kSoftmax, false, false>;
  using WholeSoftmax = Router<kLogits, Scoring::kSoftmax, false, false, false>;
  using BiasedSoftmax = Router<kLogits, Scoring::kSoftmax, true, false>;
  using BiasedSigmoid = Router<kLogits, Scoring::kSigmoid, true, false>;
  using GroupedSigmoid = Router<kLogits, Scoring::kSigmoid, true, true>;
};

template <int kCount>
using Wide = ChooseByShortKeys<kWarpSize, kCount>;

using RouterInMemory = TokenRouter<ChooseInMemory<Warp>>;

// The warps' workspaces lie in turn, from `first_word` of shared memory on.
PF_DEVICE void route_in_memory(const RouteParams& params, int64_t token, int first_word = 0) {
  uint32_t* workspace = reinterpret_cast<uint32_t*>(shared_memory()) + first_word +
                        warp_idx() * RouterInMemory::workspace_words(params);
  RouterInMemory(params, token, workspace).run();
}

// For a token that a chooser failed on. Out of line, so that the usual path is straight.
inline PF_OUT_OF_LINE void route_again(const RouteParams params, uint32_t token,
                                       int first_word = 0) {
  sync_warp();
  route_in_memory(params, token, first_word);
}

}  // namespace pf
