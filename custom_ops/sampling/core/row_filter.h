// How the filter ops turn a row's scores into their output.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

class RowFilter {
 public:
  template <class Row>
  PF_HD RowFilter(Row& row, const FilterParams& params, const Request& request)
      : logarithm_(params.logarithm) {
    row.open(request.scale, false);
    weights_ = row.weights();
    if (row.best_score() <= request.scale.masked()) return;

    const Kept kept = apply_filters(row, request);
    const Support support = support_of(row, kept, request.nucleus);
    cut_ = support.cut;
    if (weights_.are_probs) {
      adjust_ = 1 / max(kept.unit, 1e-8f);
      at_cut_ = score_of(cut_) * adjust_;
    } else {
      adjust_ = logarithm_ ? -logf(to_weight(support.total)) : 1 / to_weight(support.total);
      at_cut_ = logarithm_ ? support.logprob(weights_, cut_) : support.probability(weights_, cut_);
    }
  }

  PF_HD Key cut() const { return cut_; }
  PF_HD float dropped() const { return logarithm_ ? -kInfinity : 0.0f; }

  PF_HD float operator()(float score, uint32_t token) const {
    const Cut cut(cut_);
    const float kept = weights_.are_probs ? score * adjust_
                       : logarithm_       ? weights_.log2_of(score) * kLn2 + adjust_
                                          : weights_(score) * adjust_;
    return !cut.keeps(score, token) ? dropped() : token == cut.token ? at_cut_ : kept;
  }

 private:
  bool logarithm_;
  Weights weights_;
  Key cut_ = Key{0xff800000} << 32;  // of score +inf: nothing is kept
  float adjust_ = 0, at_cut_ = 0;
};

}  // namespace pf
