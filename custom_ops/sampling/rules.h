// What the sampling options mean, written once over a `Row`. On a GPU a whole block runs this code
// in step; on the CPU one thread does. A Row holds a *proposal*, at first all its tokens, and
// offers:
//
//   open(scale, raw)       load the tile summaries; sets weights(), total() and best_score()
//   best()                 the first token
//   last_from(cut)         the last token that the cut keeps
//   kth_best(k, bottom)    the k-th token, or kNoKey if it is under `bottom`
//   boundary(limit)        the token whose mass reaches the limit, or kNoKey; and the mass ahead
//   count_from(cut)        how many tokens the cut keeps
//   for_best(n, emit)      emit(rank, key) for the first n tokens
//   narrow(cut, question)  drop from the proposal what is behind the cut; returns the mass left
//   draw(bits)             a token of the proposal, by weight
#pragma once

#include "sampling/sampling.h"

namespace pf {

// After this many refusals the nucleus is small, and finding its end is the quicker way.
constexpr int kMaxRounds = 8;

// Lets `narrow` stop as soon as it knows which side the mass is on. If it is under `low`, the
// result is any bound under `low` and the proposal is spent. If it is at least `high`, the result
// is any bound from `high` up, and the proposal may keep some tokens behind the cut.
struct Question {
  Mass low = 0, high = kNoLimit;
  Key dropped = kNoKey;  // a token of the proposal that the cut drops
};

struct Boundary {
  Key token;
  Mass ahead;
};

// What top-k, min-p and the threshold leave, and how much of that top-p allows.
struct Kept {
  Key cut;
  Mass mass, limit;
  float unit;  // the probability that counts as 1
  bool greedy;
};

// The final distribution: the tokens that `cut` keeps. If one of them straddles the limit it is
// the cut itself, and weighs only `share`.
struct Support {
  Key cut;
  Mass total, share = 0;

  PF_HD float probability(const Weights& weights, Key key) const {
    if (key < cut) return 0.0f;
    return (share && key == cut ? to_weight(share) : weights(score_of(key))) / to_weight(total);
  }

  PF_HD float logprob(const Weights& weights, Key key) const {
    if (key < cut) return -kInfinity;
    const float own =
        share && key == cut ? logf(to_weight(share)) : weights.log2_of(score_of(key)) * kLn2;
    return own - logf(to_weight(total));
  }
};

template <class Row>
PF_HD Kept apply_filters(Row& row, const Request& request) {
  const Scale scale = request.scale;
  const Weights& weights = row.weights();
  Kept kept{kKeepAll, row.total(), 0, 1.0f, request.greedy};
  if (kept.greedy) return kept;

  // Upstream's ops on probabilities keep every token that ties with the k-th.
  if (request.top_k) {
    const Key kth = row.kth_best(request.top_k, first_key(scale.masked()) + 1);
    if (kth != kNoKey) kept.cut = scale.linear ? last_key(score_of(kth)) : kth;
  }
  if (request.min_p > 0) {
    const float floor = scale.linear
                            ? request.min_p * row.best_score()
                            : row.best_score() + log2f(min(request.min_p, 1.0f)) / scale.rate;
    kept.cut = max(kept.cut, last_key(floor));
  }
  if (kept.cut != kKeepAll) kept.mass = row.narrow(kept.cut, {});

  const float mass = static_cast<float>(kept.mass);
  if (scale.linear && request.renormalized) kept.unit = to_weight(kept.mass) / weights.rate;
  const float limit =
      request.renormalized ? request.top_p * mass : request.top_p * weights.rate * kMassUnit;
  kept.limit = request.top_p < 1 && limit < mass ? static_cast<Mass>(ceilf(limit)) : kept.mass;
  if (request.nucleus == Nucleus::kInclusive) ++kept.limit;

  const bool best_is_enough = kept.limit <= to_mass(weights(row.best_score()));
  const bool filtered_by_p = request.top_p < 1;
  kept.greedy =
      filtered_by_p && (request.nucleus == Nucleus::kWithTies ? kept.limit == 0 : best_is_enough);
  return kept;
}

// Finds the end of the nucleus.
template <class Row>
PF_HD Support find_support(Row& row, const Kept& kept, Nucleus nucleus) {
  if (kept.limit >= kept.mass) return {kept.cut, kept.mass};
  const auto [token, ahead] = row.boundary(kept.limit);
  if (token < kept.cut) return {kept.cut, kept.mass};  // the limit is within rounding of the whole
  if (nucleus == Nucleus::kTruncated) return {token, kept.limit, kept.limit - ahead};
  return {nucleus == Nucleus::kWithTies ? last_key(score_of(token)) : token,
          ahead + row.weights().mass_of(token)};
}

template <class Row>
PF_HD Support support_of(Row& row, const Kept& kept, Nucleus nucleus) {
  if (!kept.greedy) return find_support(row, kept, nucleus);
  const Key best = row.best();
  return {best, row.weights().mass_of(best)};
}

// Rejection sampling. Draw a token, and accept it if the mass ahead of it is under the limit. If
// not, what is ahead of it still holds the whole nucleus, and is the next proposal.
template <class Row>
PF_HD Key draw_from_nucleus(Row& row, const Kept& kept, Nucleus nucleus, const Random& random) {
  bool settled = kept.limit >= kept.mass;  // the proposal is the final distribution
  Key cut = kKeepAll;
  for (uint32_t round = 0;; ++round) {
    Key token = kNoKey;
    Question question;
    Support support{kNoKey, 0};
    if (settled || round < kMaxRounds) {
      token = row.draw(random(2 * round));
      if (settled || token == kNoKey) return token;
      const Mass own =
          nucleus == Nucleus::kTruncated ? max<Mass>(row.weights().mass_of(token), 1) : 1;
      question = {kept.limit - min(kept.limit, own - 1), kept.limit, token};
      cut = (nucleus == Nucleus::kWithTies ? first_key(score_of(token)) : token) + 1;
    } else {
      support = find_support(row, kept, nucleus);
      cut = support.cut + (support.share > 0);
    }

    const Mass ahead = row.narrow(cut, question);
    if (token != kNoKey) {
      if (ahead < question.low) return token;
      if (ahead >= kept.limit) continue;

      // The token straddles the limit. It is accepted for its share under the limit; either way,
      // the end of the nucleus is now known.
      support = {token, kept.limit, kept.limit - ahead};
    }
    const Bits128 coins = random(2 * round + 1);
    if (token != kNoKey && multiply_high(coins.low, row.weights().mass_of(token)) < support.share)
      return token;
    if (multiply_high(coins.high, support.total) < support.share) return support.cut;
    settled = true;
  }
}

template <class Row>
PF_HD Key draw_token(Row& row, const Request& request, Kept& kept, const Random& random) {
  // Paddle's threshold removes tokens, except under the truncated rule, where it moves the pick.
  const Key floor = request.threshold > 0 ? last_key(request.threshold * kept.unit) : kKeepAll;
  const bool moves_pick = request.nucleus == Nucleus::kTruncated;
  kept.greedy |= first_key(row.best_score()) < floor;
  if (!kept.greedy && !moves_pick && floor > kept.cut) {
    kept.cut = floor;
    kept.mass = row.narrow(floor, {});
  }

  Key token = kept.greedy ? kNoKey : draw_from_nucleus(row, kept, request.nucleus, random);
  if (token == kNoKey) return row.best();
  return token < floor ? row.last_from(floor) : token;
}

// The logprobs of a token and of the best ones, and the token's rank.
template <class Row>
PF_HD void report(Row& row, const DrawParams& params, int64_t row_idx, const Request& request,
                  const Kept& kept, Key token) {
  const Scores& scores = params.scores;
  if (params.report == Report::kRawLogprobs) {
    const Scale raw = Scale::of(false, 1.0f);
    row.open(raw, true);
    token = make_key(raw.sanitize(scores.input(row_idx, token_of(token))), token_of(token));
  }

  Support support{kKeepAll, row.total()};
  if (params.report == Report::kFilteredLogprobs && row.total() > 0) {
    support = support_of(row, kept, request.nucleus);
    if (token < support.cut) support = {token, support.total};  // kept within rounding
  }
  const auto value_of = [&](Key key) {
    if (params.report == Report::kInputs) return scores.input(row_idx, token_of(key));
    return support.total ? support.logprob(row.weights(), key) : -kInfinity;
  };

  if (params.ranks) {
    // Padding in the last tile counts as masked, so the count can exceed the vocabulary.
    const int rank =
        token == kNoKey ? 0 : min(row.count_from(last_key(score_of(token))), scores.vocab);
    if (row.leads()) {
      params.ranks[row_idx] = rank;
      params.values.set(row_idx * params.token_stride,
                        token == kNoKey ? __builtin_nanf("") : value_of(token));
    }
  }
  row.for_best(params.num_top, [&](int rank, Key key) {
    params.top_ids[row_idx * params.top_stride + rank] = token_of(key);
    params.top_values.set(row_idx * params.top_stride + rank, value_of(key));
  });
}

// Everything that the draw ops do for one row, once its tiles are summarised.
template <bool kReports, class Row>
PF_HD void sample_row(Row& row, const DrawParams& params, int64_t row_idx, const Request& request) {
  const Scores& scores = params.scores;
  const Random random = params.seeds.for_row(row_idx, scores.scratch.replay);
  row.open(request.scale, false);

  const bool valid = row.best_score() > request.scale.masked();
  Kept kept{kKeepAll, 0, 0, 1.0f, false};
  Key token = first_key(request.scale.masked());
  int64_t token_id = 0;
  if (kReports && params.given_tokens) {
    token_id = params.given_tokens[row_idx];
    const bool exists = 0 <= token_id && token_id < scores.vocab;
    token = exists ? make_key(request.scale.sanitize(scores.input(row_idx, token_id)), token_id)
                   : kNoKey;
  } else if (valid) {
    kept = apply_filters(row, request);
    token = draw_token(row, request, kept, random);
    token_id = token_of(token);
  }

  if (row.leads()) {
    params.token_ids[row_idx * params.token_stride] = token_id;
    if (params.valid) params.valid[row_idx] = valid;
    if (params.probs) {
      const float unit =
          request.greedy && request.renormalized && valid ? score_of(token) : kept.unit;
      const float score = score_of(token);  // saves a load, unless sanitising changed it
      params.probs.set(
          row_idx,
          (0 < score && score < 0x1p100f ? score : scores.input(row_idx, token_id)) / unit);
    }
  }
  if constexpr (kReports) report(row, params, row_idx, request, kept, token);
}

// How the filter ops turn a row's scores into their output.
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
    if (weights_.linear) {
      adjust_ = 1 / max(kept.unit, 1e-8f);  // upstream's floor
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
    const float kept = weights_.linear ? score * adjust_
                       : logarithm_    ? weights_.log2_of(score) * kLn2 + adjust_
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
