// What the draw ops write for one row: its token, and the logprobs of that and of the best ones.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

// Raw logprobs of the best tokens need no draw, so two workers can split a row.
struct Duties {
  bool token = true, best = true;
};

template <class Row>
PF_HD void report(Row& row, const DrawParams& params, int64_t row_idx, const Request& request,
                  const Kept& kept, Key token, Mass total, Duties duties) {
  const Scores& scores = params.scores;
  if (params.report == Report::kRawLogprobs) {
    const Scale raw = Scale::of(false, 1.0f);
    row.open(raw, true);
    total = row.narrow(kKeepAll);
    token = make_key(raw.sanitize(scores.input(row_idx, token_of(token))), token_of(token));
  }

  Support support{kKeepAll, total};
  if (params.report == Report::kFilteredLogprobs && total > 0) {
    support = support_of(row, kept, request.nucleus);
    if (token < support.cut) support = {token, support.total};  // kept within rounding
  }
  const auto value_of = [&](Key key) {
    if (params.report == Report::kInputs) return scores.input(row_idx, token_of(key));
    return support.total ? support.logprob(row.weights(), key) : -kInfinity;
  };

  if (params.ranks && duties.token) {
    // Padding in the last tile counts as masked, so the count can exceed the vocabulary.
    const int rank =
        token == kNoKey ? 0 : min(row.count_from(last_key(score_of(token))), scores.vocab);
    if (row.leads()) {
      params.ranks[row_idx] = rank;
      params.values.set(row_idx * params.token_stride,
                        token == kNoKey ? __builtin_nanf("") : value_of(token));
    }
  }
  row.for_best(duties.best ? params.num_top : 0, [&](int rank, Key key) {
    params.top_ids[row_idx * params.top_stride + rank] = token_of(key);
    params.top_values.set(row_idx * params.top_stride + rank, value_of(key));
  });
}

template <bool kReports, class Row>
PF_HD Drawn write_token(Row& row, const DrawParams& params, int64_t row_idx,
                        const Request& request) {
  const Scores& scores = params.scores;
  const bool valid = row.best_score() > request.scale.masked();
  Drawn drawn{first_key(request.scale.masked()), {}};
  int64_t id = 0;
  if (kReports && params.given_tokens) {
    id = params.given_tokens[row_idx];
    const bool exists = 0 <= id && id < scores.vocab;
    drawn.token = exists ? make_key(request.scale.sanitize(scores.input(row_idx, id)), id) : kNoKey;
  } else if (valid) {
    drawn =
        row.template within_best<kReports>(request.greedy ? 0 : request.top_k, DrawToken{request});
    id = token_of(drawn.token);
  }
  if (!row.leads()) return drawn;

  params.token_ids[row_idx * params.token_stride] = id;
  if (params.valid) params.valid[row_idx] = valid;
  if (params.probs) {
    const float score = score_of(drawn.token);  // saves a load, unless sanitising changed it
    const float unit = request.greedy && request.renormalized && valid ? score : drawn.kept.unit;
    const bool is_input = 0 < score && score < request.scale.largest();
    params.probs.set(row_idx, (is_input ? score : scores.input(row_idx, id)) / unit);
  }
  return drawn;
}

template <bool kReports, class Row>
PF_HD void sample_row(Row& row, const DrawParams& params, int64_t row_idx, const Request& request,
                      const Random& random, Duties duties = {}) {
  const bool reports = kReports && params.report != Report::kNothing;
  Drawn drawn{first_key(0), {}};
  Mass total = 0;
  if (duties.token) {
    row.seed(random);
    row.open(request.scale, false);
    if (reports && params.report != Report::kRawLogprobs) total = row.narrow(kKeepAll);
    drawn = write_token<kReports>(row, params, row_idx, request);
  }
  if (reports) report(row, params, row_idx, request, drawn.kept, drawn.token, total, duties);
}

}  // namespace pf
