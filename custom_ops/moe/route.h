// The parameters of expert routing, and of its gradient.
#pragma once

#include "common/views.h"

namespace pf {

enum class Scoring : int {
  kSoftmax,
  kSigmoid,
  kSqrtSoftplus,
  kIdentity,
  kGiven,   // as noaux_tc takes them
  kSummed,  // those of several routers, and so never negative
};

enum class GroupScore : int { kTopTwoSum, kMax };

struct RouteParams {
  Reals logits;  // the scores themselves under kGiven
  int64_t num_tokens = 0;
  int num_experts = 0, top_k = 0, num_groups = 1, top_groups = 1;
  Scoring scoring = Scoring::kSoftmax;
  GroupScore group_score = GroupScore::kTopTwoSum;
  Reals bias;  // [E]; under kGiven, the biased scores [T, E]
  bool renormalize = true;
  float routed_scale = 1.0f;
  const float* expert_scale = nullptr;  // [E]
  NarrowIntegers given_ids;
  const uint8_t* token_mask = nullptr;  // 0 for a padding token

  float* weights = nullptr;
  MutableIntegers ids;

  // If set, this gets the weights at their experts' columns, and they are plain shares of their
  // sum plus 1e-20.
  float* dense_weights = nullptr;
  bool clears_hopeless_rows = false;  // those with too few groups of a finite score

  // If set, `weights` and `given_ids` are the forward results, and only this is written.
  MutableReals d_logits;
  const float* d_weights = nullptr;

  int experts_per_group = num_experts / num_groups;
  int log2_groups = 31 - __builtin_clz(2 * num_groups - 1);  // rounded up
};

void run_gpu(const RouteParams& params, Stream stream);
void run_cpu(const RouteParams& params);

}  // namespace pf
