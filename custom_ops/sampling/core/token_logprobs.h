// Scores given tokens. A row is summed as the sampler sums it, so a trainer gets a rollout's
// logprobs back. Only three numbers a row are saved, from which the gradient makes each probability
// again.
#pragma once

#include "sampling/core/rules.h"

namespace pf {

// What the forward pass and the gradient both read.
struct GivenTokens {
  Scores logits;
  RealOption temperature;  // by `logits.slots`
  Integers ids;            // [rows, per_row]; a negative one is padding
  int per_row = 0;
  IdLists kept;  // if it has a width, all other tokens count as masked

  PF_HD int64_t count() const { return logits.num_rows * per_row; }
  PF_HD bool is_token(int64_t id) const { return 0 <= id && id < logits.vocab; }
  PF_HD Scale scale_of(uint32_t row) const {
    return Filters::scale_at(
        false, temperature.rows ? temperature.rows[logits.slots[row].request] : temperature.scalar);
  }
  PF_HD float score(int64_t row, int64_t id) const {
    return Scale::of(false, 1.0f).sanitize(logits.input(row, id));
  }
};

struct SavedSums {
  float best, log2_total, entropy;
};

// The kept tokens of each row, once each and by id, and their logits. That makes a short row with
// the same order of ties, which takes the place of the whole one.
struct KeptTable {
  static constexpr int32_t kNoToken = INT32_MAX;

  int width = 0;
  int32_t* ids = nullptr;  // padded with kNoToken, beside a logit of -inf
  float* logits = nullptr;

  PF_HD void set(int64_t row, int column, int32_t id, float logit) const {
    ids[row * width + column] = id;
    logits[row * width + column] = logit;
  }

  PF_HD bool holds(int64_t row, int32_t id) const {
    const int32_t* first = ids + row * width;
    for (int size = width; size > 1; size -= size / 2)
      first += first[size / 2] <= id ? size / 2 : 0;
    return *first == id;
  }
};

struct TokenLogprobsParams {
  GivenTokens given;
  KeptTable table;  // has a width if there are kept tokens
  Scores summed;    // the logits or that table, with scratch

  float* logprobs = nullptr;  // holds the tokens' scores until their row is summed
  int64_t* ranks = nullptr;
  float* entropy = nullptr;
  SavedSums* saved = nullptr;

  // Writes a token's score. Its rank starts at 0, unless it is masked and so comes last.
  PF_HD void write(int64_t index) const {
    const int64_t row = index / given.per_row, id = given.ids[index];
    const bool is_token = given.is_token(id);
    const float score =
        is_token && (!table.width || table.holds(row, id)) ? given.score(row, id) : -kInfinity;
    logprobs[index] = score;
    ranks[index] = is_token && score == -kInfinity ? given.logits.vocab : 0;
  }

  // One of `step` workers' share of a row's results.
  PF_HD void finish(int64_t row, const RowSums& sums, int worker, int step) const {
    const Support whole{kKeepAll, sums.total, 0};
    for_each_spread(worker, given.per_row, step, [&](int column) {
      const int64_t index = row * given.per_row + column;
      const float score = logprobs[index];
      logprobs[index] = given.ids[index] < 0  ? 0.0f
                        : score == -kInfinity ? score
                                              : whole.logprob(sums.weights, first_key(score));
    });
    if (worker) return;
    entropy[row] = sums.entropy();
    saved[row] = {sums.weights.top, log2f(to_weight(sums.total)), sums.entropy()};
  }
};

// Turns columns of a kept table into their tokens, and its padding into -1.
struct NameColumnsParams {
  KeptTable table;
  int64_t num_rows = 0;
  int per_row = 0;
  int64_t* ids = nullptr;

  PF_HD void write(int64_t index) const {
    const int32_t id = table.ids[index / per_row * table.width + ids[index]];
    ids[index] = id == KeptTable::kNoToken ? -1 : id;
  }
};

// With G the sum of the gradients of a row's logprobs, and g that of its entropy H, a token of
// probability p has the gradient (its own logprobs' - p * (G + g * (H + ln p))) / temperature.
struct alignas(8) RowGradient {
  float best, rate, log2_total;
  float base, slope, inverse_temperature;

  PF_HD float operator()(float logit, float of_own = 0) const {
    constexpr float kNothing = -200;  // in place of -inf and NaN, and still with a weight of 0
    const float log2_p =
        max((min(max(logit, -kInfinity), +kLargestFloat) - best) * rate - log2_total, +kNothing);
    return (of_own - exp2_fast(log2_p) * (base + slope * log2_p)) * inverse_temperature;
  }
};

// Every token gets the gradient that it would have if it were not given: from its row's
// `RowGradient`, or 0 beside kept tokens. Then the given and the kept ones are written again.
struct TokenLogprobsGradientParams {
  GivenTokens given;
  const float* logprobs = nullptr;
  const SavedSums* saved = nullptr;
  const float *d_logprobs = nullptr, *d_entropy = nullptr;  // null if the loss does not use it
  RowGradient* rows = nullptr;                              // scratch
  MutableReals d_logits;

  PF_HD const IdLists& kept() const { return given.kept; }
  PF_HD int rewritten_per_row() const { return kept().width ? kept().width : given.per_row; }

  // The sum of the gradients of the row's logprobs whose id is `wanted`. Padding and tokens of
  // probability 0 have none.
  template <class Wanted>
  PF_HD float sum_given(int64_t row, Wanted wanted) const {
    float sum = 0;
    for_each_spread(0, d_logprobs ? given.per_row : 0, 1, [&](int column) {
      const int64_t index = row * given.per_row + column, id = given.ids[index];
      if (wanted(id) && logprobs[index] > -kInfinity) sum += d_logprobs[index];
    });
    return sum;
  }

  PF_HD void prepare(int64_t row) const {
    const SavedSums sums = saved[row];
    const float rate = given.scale_of(row).rate, of_entropy = d_entropy ? d_entropy[row] : 0;
    const float of_all = sum_given(row, [](int64_t id) { return id >= 0; });
    rows[row] = {sums.best,         rate,       sums.log2_total, of_all + of_entropy * sums.entropy,
                 of_entropy * kLn2, rate * kLn2};
  }

  // A token that is listed twice gets the same value twice.
  PF_HD void rewrite(int64_t index) const {
    const int64_t row = index / rewritten_per_row();
    const int64_t id = kept().width ? kept().at(row, index % kept().width) : given.ids[index];
    if (!given.is_token(id)) return;
    const float of_own = sum_given(row, [=](int64_t other) { return other == id; });
    d_logits.set(row * given.logits.width + id, rows[row](given.logits.input(row, id), of_own));
  }
};

void run_gpu(const TokenLogprobsParams& params, Stream stream);
void run_cpu(const TokenLogprobsParams& params);
void run_gpu(const NameColumnsParams& params, Stream stream);
void run_cpu(const NameColumnsParams& params);
void run_gpu(const TokenLogprobsGradientParams& params, Stream stream);
void run_cpu(const TokenLogprobsGradientParams& params);

}  // namespace pf
