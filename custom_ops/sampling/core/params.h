// The parameters of the sampling kernels: draw a token, write a filtered row, or edit in place.
#pragma once

#include "common/philox.h"
#include "sampling/core/edits.h"

namespace pf {

// Device scratch, a part for each row. readers.cc sizes it; the CPU kernels use none of it.
struct SamplingScratch {
  TileSummary* summaries = nullptr;      // [B, tiles]
  TileSummary* raw_summaries = nullptr;  // the same before edits and temperature, if wanted
  uint16_t* tile_lists = nullptr;        // [B, tiles], if a row's tiles exceed shared memory
  uint32_t* edit_starts = nullptr;       // [B, tiles + 1], into a row's `edits`
  Edit* edits = nullptr;                 // [B, edit_capacity], in token order
  float* edited_scores = nullptr;        // beside `edits`
  uint32_t* bias_slots = nullptr;        // beside `edits`, if there is a bias
  int edit_capacity = 0;
  uint64_t* replay = nullptr;  // under graph capture: a number that differs at each replay
};

constexpr int kMaxSharedTiles = 2048;

// xgrammar's: a set bit allows its token. Tokens past a row's words are forbidden.
struct Bitmask {
  const uint32_t* words = nullptr;
  int words_per_row = 0;

  PF_HD explicit operator bool() const { return words; }
  PF_HD uint32_t word(int64_t row, int index) const {
    return index < words_per_row ? (words + row * words_per_row)[index] : 0;
  }
};

// Rows of logits or probabilities, and all that changes a token's score.
struct Scores {
  void* data = nullptr;
  DType dtype = DType::kFloat;
  int64_t num_rows = 0, row_stride = 0;
  int width = 0, vocab = 0;  // columns past `vocab` are padding
  bool are_probs = false;
  Bitmask bitmask;
  Edits edits;
  SamplingScratch scratch;

  PF_HD int num_tiles() const { return ceil_div<uint32_t>(vocab, kTile); }
  PF_HD float input(int64_t row, int64_t token) const {
    return Reals{data, dtype}[row * row_stride + token];
  }
};

// Which tokens top-p keeps, where c is the mass ahead of a token.
enum class Nucleus : int {
  kWhole,      // c < p
  kTruncated,  // the same, but the last token weighs only p - c
  kWithTies,   // c < p, where c leaves out equal scores
  kInclusive,  // c <= p
};

// One row's options, with every odd value resolved.
struct Request {
  Scale scale;
  bool greedy;
  int top_k;  // 0 is off
  float top_p, min_p, threshold;
  Nucleus nucleus;
  bool renormalized;  // top_p and threshold are shares of what top-k and min-p left
};

struct Filters {
  RealOption temperature{{}, 1.0f}, top_p{{}, 1.0f}, min_p, threshold;
  IntegerOption top_k;
  Nucleus nucleus = Nucleus::kWhole;
  bool joint = false;        // top-p on probabilities ignores what top-k removed
  bool greedy_top_1 = true;  // false lets tied maxima share k = 1

  // A greedy row is weighed at temperature 1, for its logprobs.
  PF_HD static Scale scale_at(const Scores& scores, float temperature) {
    return Scale::of(scores.are_probs, temperature > 0 ? temperature : 1.0f);
  }

  PF_HD Request request(const Scores& scores, int64_t row) const {
    const float heat = temperature[row], p = top_p[row];
    const int64_t k = top_k[row];
    const int kept = 0 < k && k < scores.vocab ? k : 0;
    const bool greedy = (!(heat > 0) && nucleus != Nucleus::kInclusive) || (k == 1 && greedy_top_1);
    return {.scale = scale_at(scores, heat),
            .greedy = greedy,
            .top_k = kept,
            .top_p = p < 1 ? max(p, 0.0f) : 1.0f,
            .min_p = min_p[row],
            .threshold = threshold[row],
            .nucleus = nucleus,
            .renormalized = !scores.are_probs || (kept && !joint)};
  }
};

// A row's random numbers.
struct Random {
  uint64_t key, offset;
  uint32_t stream;
  bool unseeded;

  PF_HD Bits128 operator()(uint32_t round) const {
    return philox(key, {offset, uint64_t{stream} << 32 | round});
  }
};

struct Seeds {
  IntegerOption seed{{}, -1}, offset;
  bool minus_one_is_unseeded = true;
  uint64_t fresh = 0;  // from Paddle's generator

  // A row with a seed of its own knows nothing of its place in the batch.
  PF_HD Random for_row(int64_t row) const {
    const int64_t key = seed[row];
    const auto stream = static_cast<uint32_t>(row + 1);
    if (key == -1 && minus_one_is_unseeded)
      return {.key = fresh, .offset = 0, .stream = stream, .unseeded = true};
    return {.key = static_cast<uint64_t>(key),
            .offset = static_cast<uint64_t>(offset[row]),
            .stream = seed.rows ? 0 : stream,
            .unseeded = false};
  }
};

// What is reported of the drawn token and of the best ones.
enum class Report : int { kNothing, kRawLogprobs, kProcessedLogprobs, kFilteredLogprobs, kInputs };

struct DrawParams {
  Scores scores;
  Filters filters;
  Seeds seeds;
  Integers given_tokens;  // report on these and draw nothing

  // Null outputs are left out.
  int64_t* token_ids = nullptr;
  bool* valid = nullptr;
  MutableReals probs;  // the token's probability after top-k

  Report report = Report::kNothing;
  int num_top = 0;
  MutableReals values, top_values;
  int64_t *ranks = nullptr, *top_ids = nullptr;
  int64_t token_stride = 1, top_stride = 0;  // between rows of token_ids and values, and of the top
};

// Writes each whole row as the filters leave it.
struct FilterParams {
  Scores scores;
  Filters filters;
  float* out = nullptr;
  bool logarithm = false;
};

// Writes the edited scores back over the input.
struct RewriteParams {
  Scores scores;
  RealOption temperature{{}, 1.0f};
  float floor = -kInfinity;
  Integers rows;  // only these, if given
  int64_t num_listed = 0;

  PF_HD float finish(float score, float heat) const {
    if (bit_cast<uint32_t>(score) == kBannedScoreBits) return -1e10f;
    if (heat > 0 && heat != 1 && score > -kInfinity) score /= heat;
    return score < floor ? floor : score;
  }
};

void run_gpu(const DrawParams& params, Stream stream);
void run_cpu(const DrawParams& params);
void run_gpu(const FilterParams& params, Stream stream);
void run_cpu(const FilterParams& params);
void run_gpu(const RewriteParams& params, Stream stream);
void run_cpu(const RewriteParams& params);

}  // namespace pf
