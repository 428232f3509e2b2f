// What the sampling options mean, written once over a `Row`. On a GPU a whole block or a warp runs
// this code in step; on the CPU one thread does. A Row offers:
//
//   seed(random), bits(i)    the row's random numbers
//   open(scale, raw)         load the tile summaries; sets weights() and best_score()
//   best()                   the first token
//   key_of(token)            its key
//   last_from(cut)           the last token that the cut keeps
//   count_from(cut)          how many tokens the cut keeps
//   kth_best(k, bottom)      the k-th token, or kNoKey if it is under `bottom`
//   least_mass_of_best(k)    a lower bound on the mass of the first k, or 0 if not worth finding
//   boundary(limit)          the token whose mass reaches the limit, or kNoKey; and the mass ahead
//   moment_from(cut)         the sum of the moments of the tokens that the cut keeps
//   for_best(n, emit, skipped)           emit(rank, key) for the first n tokens, less the skipped
//   for_range(first, last, visit)        visit(i) for each, once among all threads
//   broadcast(value)         the first warp's value, in every thread
//   within_best(k, finish)   finish(a Row that holds at least the first k tokens, or all if k is 0)
//   within_few(k, finish, result)        the same into `result`, if it is quick; says whether
//   specialized(finish)      finish(this Row), perhaps by shorter code
//   narrow(cut)              drop what is behind the cut; returns the mass left
//   draw(i)                  the i-th independent draw, by weight, from what is left
//   mass_is_under(cut, limit, dropped)    whether the cut keeps less mass; `dropped` is behind it
#pragma once

#include "sampling/core/params.h"

namespace pf {

// After this many refusals, the end of the nucleus is found and one draw is made from it.
constexpr int kMaxCandidates = 12;

// So many of them may be tested against a large top-k before it is selected.
constexpr int kMaxEarlyCandidates = 8;

// Draw i takes the random numbers 2i, and its coin 2i + 1.
constexpr int kNumRandoms = 2 * (kMaxCandidates + 1);

struct Boundary {
  Key token;
  Mass ahead;
};

// A drawn token. Under the truncated rule, a random part of its own mass counts as ahead of it.
struct Candidate {
  Key token = kNoKey;
  Mass part = 0;
};

// How far rejection sampling has come: the draws that it used, and the last if it is undecided.
struct Attempts {
  int count = 0;
  Candidate undecided;
};

// What top-k, min-p and the threshold leave, and how much of that top-p allows.
struct Kept {
  Key cut = kKeepAll;
  Mass mass = 0, limit = 0;
  float unit = 1.0f;  // the probability that counts as 1
  bool greedy = false;
};

// The final distribution: the tokens that `cut` keeps. If one of them straddles the limit it is
// the cut itself, and weighs only `share`.
struct Support {
  Key cut;
  Mass total, share = 0;

  PF_HD bool holds(Candidate candidate) const {
    return candidate.token > cut || (candidate.token == cut && (!share || candidate.part < share));
  }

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
  Kept kept;  // nvcc would zero the members that a designated initialiser leaves out
  kept.greedy = request.greedy;
  if (kept.greedy) return kept;

  // The ops on probabilities keep every token that ties with the k-th.
  if (request.top_k) {
    const Key kth = row.kth_best(request.top_k, first_key(scale.masked()) + 1);
    if (kth != kNoKey) kept.cut = scale.are_probs ? last_key(score_of(kth)) : kth;
  }
  const bool needs_whole = !scale.are_probs && !request.renormalized && request.min_p > 0;
  const Mass whole = needs_whole ? row.narrow(kKeepAll) : 0;
  if (request.min_p > 0)
    kept.cut = max(kept.cut, last_key(scale.least_score(row.best_score(), request.min_p)));
  kept.mass = row.narrow(kept.cut);

  const float mass = static_cast<float>(kept.mass);
  if (scale.are_probs && request.renormalized) kept.unit = to_weight(kept.mass) / weights.rate;
  const float basis = scale.are_probs && !request.renormalized ? weights.rate * kMassUnit
                      : needs_whole                            ? static_cast<float>(whole)
                                                               : mass;
  const float limit = request.top_p * basis;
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

struct FindSupport {
  const Request& request;

  template <class Row>
  PF_HD Support operator()(Row& row) const {
    return support_of(row, apply_filters(row, request), request.nucleus);
  }
};

// By the arithmetic of the draw, which takes a shortlist where it can. The row must not be empty.
template <class Row>
PF_HD Support support_of_request(Row& row, const Request& request) {
  return row.broadcast(row.within_best(request.greedy ? 0 : request.top_k, FindSupport{request}));
}

template <class Row>
PF_HD Candidate draw_candidate(Row& row, int index, Nucleus nucleus) {
  const Key token = row.draw(index);
  if (nucleus != Nucleus::kTruncated || token == kNoKey) return {token, 0};
  return {token, multiply_high(row.bits(2 * index + 1).low, row.weights().mass_of(token))};
}

// Whether the mass ahead of the candidate is under the limit.
template <class Row>
PF_HD bool is_within(Row& row, Candidate candidate, Mass limit, Nucleus nucleus) {
  const auto [token, part] = candidate;
  const Key ahead = (nucleus == Nucleus::kWithTies ? first_key(score_of(token)) : token) + 1;
  return part < limit && row.mass_is_under(ahead, limit - part, token);
}

// Under this share of the mass, most candidates would be refused.
PF_HD bool suits_rejection(Mass limit, Mass mass) { return limit >= mass / 8 * 3; }

// Rejection sampling: draw from all that is kept, and accept a token that is within the limit.
template <class Row>
PF_HD Key draw_by_rejection(Row& row, const Kept& kept, Nucleus nucleus, Attempts earlier = {}) {
  if (!suits_rejection(kept.limit, kept.mass)) return kNoKey;
  Key refused = kept.cut;
  PF_UNROLL_BY(1)
  for (int i = earlier.count - (earlier.undecided.token != kNoKey); i < kMaxCandidates; ++i) {
    const Candidate next = i < earlier.count ? earlier.undecided : draw_candidate(row, i, nucleus);
    if (next.token == kNoKey) return kNoKey;
    if (next.token < refused) continue;
    if (kept.limit >= kept.mass || is_within(row, next, kept.limit, nucleus)) return next.token;
    refused = next.token;
  }
  return kNoKey;
}

template <class Row>
PF_HD Key draw_from_nucleus(Row& row, const Kept& kept, Nucleus nucleus, Attempts earlier) {
  if constexpr (!Row::kSorted) {
    const Key token = draw_by_rejection(row, kept, nucleus, earlier);
    if (token != kNoKey) return token;
  }
  const Support support = find_support(row, kept, nucleus);
  if (support.holds(earlier.undecided)) return earlier.undecided.token;
  if (multiply_high(row.bits(2 * kMaxCandidates + 1).low, support.total) < support.share)
    return support.cut;
  row.narrow(support.cut + (support.share > 0));
  return row.draw(kMaxCandidates);
}

struct Drawn {
  Key token;
  float unit;  // as in Kept
};

template <class Row>
PF_HD Drawn draw_token(Row& row, const Request& request, Attempts earlier) {
  Kept kept = apply_filters(row, request);

  // Paddle's threshold removes tokens, except under the truncated rule, where it moves the pick.
  const Key floor = request.threshold > 0 ? last_key(request.threshold * kept.unit) : kKeepAll;
  const bool moves_pick = request.nucleus == Nucleus::kTruncated;
  kept.greedy |= first_key(row.best_score()) < floor;
  if (!kept.greedy && !moves_pick && floor > kept.cut) {
    kept.cut = floor;
    kept.mass = row.narrow(floor);
  }

  const Key token = kept.greedy ? kNoKey : draw_from_nucleus(row, kept, request.nucleus, earlier);
  return {token == kNoKey ? row.best() : token < floor ? row.last_from(floor) : token, kept.unit};
}

// A lambda would do, but device compilers decline to inline one this large.
struct DrawToken {
  const Request& request;
  Attempts earlier = {};

  template <class Row>
  PF_HD Drawn operator()(Row& row) const {
    return draw_token(row, request, earlier);
  }
};

// Gives draw_token's result or none, for the usual row that has no filter but top-p. The compiler
// makes a short, straight copy of the rules from it.
struct DrawTopPOnly {
  const Request& given;

  template <class Row>
  PF_HD Key operator()(Row& row) const {
    Request request = given;
    if (request.top_k && !request.greedy) return kNoKey;
    if (request.min_p > 0 || request.threshold > 0) return kNoKey;
    request.top_k = 0;
    request.min_p = 0;
    request.renormalized = false;
    const Kept kept = apply_filters(row, request);
    return kept.greedy ? row.best() : draw_by_rejection(row, kept, request.nucleus);
  }
};

// The same for a small top-k with top-p. Returns whether it drew.
template <class Row>
PF_HD bool draw_small_top_k(Row& row, Request request, Drawn& drawn) {
  if (!request.top_k || request.greedy || request.min_p > 0 || request.threshold > 0) return false;
  request.min_p = 0;
  request.threshold = 0;
  return row.within_few(request.top_k, DrawToken{request}, drawn);
}

// A large top-k leaves nearly all of a language model's row, so top-p's limit is nearly known
// before it is selected: it lies between p of a lower bound on the best k, and p of the whole row.
// Candidates from the whole row are accepted within the first, and refused beyond the second. One
// in between is left in `attempts` for draw_token to decide. Only logits take this route.
template <class Row>
PF_HD Key draw_large_top_k(Row& row, const Request& request, Attempts& attempts) {
  if (request.greedy || request.min_p > 0 || request.scale.are_probs) return kNoKey;
  const Mass least = row.least_mass_of_best(request.top_k);
  if (least == 0) return kNoKey;
  const Mass whole = row.narrow(kKeepAll);
  constexpr float kRounding = 0x1p-14f;  // more than any sum's
  const Mass sure = static_cast<Mass>(request.top_p * (1 - kRounding) * least),
             beyond = static_cast<Mass>(request.top_p * (1 + kRounding) * whole);
  if (!suits_rejection(sure, whole)) return kNoKey;

  attempts.count = kMaxEarlyCandidates;
  Candidate next;
  PF_UNROLL_BY(1)
  for (int test = 0; test < 2 * kMaxEarlyCandidates; ++test) {
    const bool is_first = test % 2 == 0;
    if (is_first) next = draw_candidate(row, test / 2, request.nucleus);
    if (next.token == kNoKey) break;
    if (!is_within(row, next, is_first ? sure : beyond, request.nucleus)) continue;
    if (is_first) return next.token;
    attempts.undecided = next;
    break;
  }
  return kNoKey;
}

}  // namespace pf
