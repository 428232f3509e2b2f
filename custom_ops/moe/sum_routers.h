// Adds up the scores that several routers give each expert, or spreads the gradient of those sums.
#pragma once

#include "moe/expert_scores.h"

namespace pf {

struct SumRoutersParams {
  RouteParams routers;  // has each router of each token as a token, which it does not renormalize
  int num_routers = 1;

  // [T, E]. With `routers.d_logits`, this holds the gradient of the sums.
  float* sums = nullptr;

  PF_HD int64_t num_tokens() const { return routers.num_tokens / num_routers; }

  // A softmax needs all of a router's experts in one team.
  PF_HD bool spans_experts() const { return routers.scoring == Scoring::kSoftmax; }

  // The team takes a token's experts in [first, last).
  template <class Team>
  PF_HD void run(int64_t token, int first, int last) const {
    float* row = sums + token * routers.num_experts;
    const auto for_own = [&](auto visit) {
      for_each_spread(first + Team::lane(), last, Team::kSize, visit);
    };
    if (!spans_experts() && !routers.d_logits) {
      return for_own([&](int e) {
        float sum = 0;
        PF_UNROLL_BY(4)
        for (int router = 0; router < num_routers; ++router)
          sum += score_of(ExpertScores<Team>(routers, token * num_routers + router), e);
        row[e] = sum;
      });
    }

    for_each_spread(0, num_routers, 1, [&](int router) {
      ExpertScores<Team> scores(routers, token * num_routers + router);
      scores.normalize([&](auto visit) { for_own([&](int e) { visit(scores.input(e)); }); });
      if (!routers.d_logits)
        return for_own([&](int e) { row[e] = (router ? row[e] : 0.0f) + score_of(scores, e); });

      float mean = 0;
      if (spans_experts()) {
        for_own([&](int e) { mean += score_of(scores, e) * row[e]; });
        mean = Team::reduce(mean, Sum{});
      }
      for_own([&](int e) {
        const float slope = score_of(scores, e) * scores.log_slope(sanitized(scores.input(e)));
        routers.d_logits.set(scores.start() + e, slope * (row[e] - mean));
      });
    });
  }

 private:
  // Under the floor, a sum's reciprocal could overflow in the gradient.
  template <class Scores>
  PF_HD static float score_of(const Scores& scores, int expert) {
    const float score = scores.score(sanitized(scores.input(expert)));
    return score < 0x1p-100f ? 0.0f : score;
  }
};

void run_gpu(const SumRoutersParams& params, Stream stream);
void run_cpu(const SumRoutersParams& params);

}  // namespace pf
