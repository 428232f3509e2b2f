// A row's token, when its draft came from a known distribution q. The draft is kept with chance
// min(1, p / q), and else a token is drawn from max(p - q, 0). Together that follows p.
//
// Beyond what rules.h lists, the Row offers:
//
//   draw_residual(residual, q)   a token drawn by that weight, or -1 if all is 0; q may be null
#pragma once

#include "sampling/core/rules.h"
#include "sampling/core/verify.h"

namespace pf {

// Of the row's random numbers. DrawTopPOnly takes those before them.
constexpr int kResidualBits = 2 * kMaxCandidates, kAcceptanceBits = kResidualBits + 1;

// max(p - q, 0) in the unit of the row's weights.
class Residual {
 public:
  PF_HD Residual(const Weights& weights, const Support& support)
      : weights_(weights),
        cut_(support.cut),
        at_cut_(support.share ? to_weight(support.share) : weights(cut_.score)),
        total_(to_weight(support.total)) {}

  PF_HD Key cut() const { return make_key(cut_.score, cut_.token); }
  PF_HD float total() const { return total_; }

  PF_HD float weight(float score, uint32_t token) const {
    const float own = token == cut_.token ? at_cut_ : weights_(score);
    return cut_.keeps(score, token) ? own : 0.0f;
  }

  PF_HD float operator()(float score, uint32_t token, float proposed) const {
    return max(weight(score, token) - Proposal::sanitize(proposed) * total_, 0.0f);
  }

  // A weight of 0 is refused whatever the random number.
  PF_HD bool accepts(Key draft, float chance, uint64_t random) const {
    return multiply_high(random, to_mass(chance * total_)) <
           to_mass(weight(score_of(draft), token_of(draft)));
  }

 private:
  Weights weights_;
  Cut cut_;
  float at_cut_, total_;
};

template <class Row>
PF_HD uint32_t accept_or_redraw(Row& row, const Request& request, Proposal proposal, int vocab) {
  if (!proposal.probs || request.greedy) {
    if (const Key token = row.specialized(DrawTopPOnly{request}); token != kNoKey)
      return token_of(token);
  }
  const Key draft =
      proposal.probs && proposal.draft < vocab ? row.key_of(proposal.draft) : first_key(-kInfinity);
  const Residual residual(row.weights(), support_of_request(row, request));
  if (residual.accepts(draft, proposal.chance, row.bits(kAcceptanceBits).low))
    return token_of(draft);

  // If q is nowhere under p, the refusal came from rounding or from a q that sums to more than 1.
  PF_UNROLL_BY(1)
  for (;; proposal.probs = {}) {
    const int token = row.draw_residual(residual, proposal.probs);
    if (token >= 0 || !proposal.probs) return max(token, 0);
  }
}

template <class Row>
PF_HD void accept_row(Row& row, const DrawParams& params, int64_t row_idx, const Request& request,
                      const Random& random, const Proposal& proposal) {
  row.open(request.scale, false);
  row.seed(random.apart_from_sample());
  const bool valid = row.best_score() > -kInfinity;
  const uint32_t token = valid ? accept_or_redraw(row, request, proposal, params.scores.vocab) : 0;
  if (!row.is_leader()) return;
  params.token_ids[row_idx] = token;
  params.valid[row_idx] = valid;
}

}  // namespace pf
