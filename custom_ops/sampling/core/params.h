// The parameters of the sampling kernels: draw a token, write a filtered row, or edit in place.
#pragma once

#include "common/philox.h"
#include "sampling/core/edits.h"

namespace pf {

// Which tokens of a tile have an edit, in the layout of a bitmask.
struct alignas(16) TileMarks {
  uint32_t words[kTile / 32];
};

// Room for what a block keeps of a tile: its summary, and a place in a list.
struct alignas(8) TileState {
  char bytes[sizeof(TileSummary) + 8];
};

// Device scratch, a part for each row. scratch.h lays it out; the CPU kernels use none of it.
struct SamplingScratch {
  TileSummary* summaries = nullptr;      // [B, tiles]
  TileSummary* raw_summaries = nullptr;  // the same before edits and temperature, if wanted
  float* moments = nullptr;              // beside one of those, for an entropy
  bool are_moments_raw = false;
  TileState* tile_states = nullptr;  // [kernels, B, tiles], if a row's tiles exceed shared memory
  bool* is_edited = nullptr;         // [B]; where it is false, the next four are unwritten
  TileMarks* marks = nullptr;        // [B, tiles]
  uint32_t* edit_starts = nullptr;   // [B, tiles], into a row's `edited_scores`
  float* edited_scores = nullptr;    // [B, max_edits], in token order, with gaps
  uint32_t* bias_ends = nullptr;     // beside those, if there is a bias
  int max_edits = 0;
  uint64_t* replay = nullptr;  // [B], under graph capture: a number that differs at each replay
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

// Rows that lie as [ranks, rows, width], as they arrive under tensor parallelism.
struct Shards {
  static constexpr int kMultiple = 4;  // of the width, so that no load straddles two shards

  SmallDivisor width{1};
  int64_t gap = 0;  // between a row's shards

  PF_HD explicit operator bool() const { return gap; }
  PF_HD int64_t offset_of(uint32_t token) const {
    return token + width.divide(token).quotient * gap;
  }
};

struct RequestBatch;

// Rows of logits or probabilities, and all that changes a token's score.
struct Scores {
  void* data = nullptr;
  DType dtype = DType::kFloat;
  int64_t num_rows = 0, num_requests = 0, row_stride = 0;
  int width = 0, vocab = 0;  // columns past `vocab` are padding
  bool are_probs = false;
  Shards shards;
  Slots slots;
  Bitmask bitmask;
  Edits edits;
  const RequestBatch* requests = nullptr;  // on the host; a Sampler's step has no `edits`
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
  bool absolute_top_p = false;  // top-p on logits ignores what min-p removed, unless top-k is on
  bool joint = false;           // top-p on probabilities ignores what top-k removed
  bool greedy_top_1 = true;     // false lets tied maxima share k = 1

  bool are_all_greedy() const {
    return (!temperature.rows && temperature.scalar == 0) || (!top_k.rows && top_k.scalar == 1);
  }

  // A greedy row is weighed at temperature 1, for its logprobs.
  PF_HD static Scale scale_at(bool are_probs, float temperature) {
    return Scale::of(are_probs, temperature > 0 ? temperature : 1.0f);
  }

  PF_HD Request request(const Scores& scores, int64_t index) const {
    const auto [row_temperature, p, row_min_p, row_threshold, given_k] =
        values_at(index, temperature, top_p, min_p, threshold, top_k);
    const int k = 0 < given_k && given_k < scores.vocab ? given_k : 0;
    return {.scale = scale_at(scores.are_probs, row_temperature),
            .greedy = (!(row_temperature > 0) && nucleus != Nucleus::kInclusive) ||
                      (given_k == 1 && greedy_top_1),
            .top_k = k,
            .top_p = p < 1 ? max(p, 0.0f) : 1.0f,
            .min_p = row_min_p,
            .threshold = row_threshold,
            .nucleus = nucleus,
            .renormalized = scores.are_probs ? k && !joint : k || !absolute_top_p};
  }
};

// A row's random numbers.
struct Random {
  uint64_t key, offset;
  uint32_t stream;
  bool unseeded;

  PF_HD Bits128 operator()(uint32_t round) const {
    return philox<1>(key, {offset, uint64_t{stream} << 32 | round});
  }

  // A drafter may have called `sample` with the same seed and offset.
  PF_HD Random apart_from_sample() const { return {key, offset, stream ^ 1u << 31, unseeded}; }
};

struct Seeds {
  IntegerOption seed{{}, -1}, offset;
  bool minus_one_is_unseeded = true;
  uint64_t fresh = 0;  // from Paddle's generator

  // A request with a seed of its own knows nothing of its place in the batch.
  PF_HD Random for_slot(Slot slot) const {
    const auto [key, step] = values_at(slot.request, seed, offset);
    if (key == -1 && minus_one_is_unseeded)
      return {.key = fresh, .offset = 0, .stream = slot.index + 1, .unseeded = true};
    return {.key = static_cast<uint64_t>(key),
            .offset = static_cast<uint64_t>(step) + slot.position,
            .stream = seed.rows ? 0 : slot.request + 1,
            .unseeded = false};
  }
};

// What is reported of the drawn token and of the best ones.
enum class Report : int { kNothing, kRawLogprobs, kProcessedLogprobs, kFilteredLogprobs, kInputs };

// The tokens that a draw could have given. Each output goes by slot.
struct KeptSets {
  int width = 0;
  int64_t *ids = nullptr, *counts = nullptr;
  float* log_masses = nullptr;

  PF_HD explicit operator bool() const { return counts; }
};

struct DrawParams {
  Scores scores;
  Filters filters;
  Seeds seeds;
  Integers given_tokens;  // by slot: report on these, where nothing is drawn

  // Null outputs are left out.
  int64_t* token_ids = nullptr;
  bool* valid = nullptr;
  MutableReals probs;  // the token's probability after top-k

  Report report = Report::kNothing;  // goes by slot, where the token goes by row
  int num_top = 0;
  MutableReals values, top_values;
  int64_t *ranks = nullptr, *top_ids = nullptr, *reported_ids = nullptr;
  int64_t token_stride = 1, top_stride = 0;  // between rows of those ids and values, and of the top
  float least_logprob = -kInfinity;

  // If given, request r reports only its first positions, into rows [starts[r], starts[r + 1]).
  const int32_t* report_starts = nullptr;

  bool reports_later = false;  // by `ReportParams`, which needs the summaries

  KeptSets kept;
  Report entropy_mode = Report::kNothing;  // names a distribution, as `report` does
  float* entropy = nullptr;                // by slot

  PF_HD bool draws() const { return token_ids; }
  PF_HD bool reports() const { return report != Report::kNothing; }

  // Whether the filters' cut must be found, which a draw by rejection does without.
  PF_HD bool finds_kept() const { return kept || entropy_mode == Report::kFilteredLogprobs; }
  PF_HD bool sums_moments() const {
    return entropy_mode == Report::kRawLogprobs || entropy_mode == Report::kProcessedLogprobs;
  }
  bool only_draws() const {
    return !reports() && !reports_later && !finds_kept() && !sums_moments();
  }

  // Of logits, raw or at their request's temperature.
  PF_HD Scale scale_of(Slot slot, bool raw) const {
    return Filters::scale_at(false, raw ? 1.0f : filters.temperature[slot.request]);
  }

  // The row of the report that a slot fills, or kNoSlot.
  PF_HD uint32_t report_index(Slot slot) const {
    if (!report_starts || !slot) return slot.index;
    const uint32_t index = report_starts[slot.request] + slot.position;
    return index < static_cast<uint32_t>(report_starts[slot.request + 1]) ? index : kNoSlot;
  }
};

// Only the logprobs of `draw`, which draws nothing. An earlier launch has left the summaries.
struct ReportParams {
  DrawParams draw;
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
  float floor = -kInfinity, banned_score = -kInfinity;
  Integers rows;  // only these, if given
  int64_t num_listed = 0;

  PF_HD float finish(float score, float row_temperature) const {
    if (bit_cast<uint32_t>(score) == kBannedScoreBits) return banned_score;
    if (row_temperature > 0 && row_temperature != 1 && score > -kInfinity) score /= row_temperature;
    return score < floor ? floor : score;
  }
};

void run_gpu(const DrawParams& params, Stream stream);
void run_cpu(const DrawParams& params);
void run_gpu(const ReportParams& params, Stream stream);
void run_cpu(const ReportParams& params);
void run_gpu(const FilterParams& params, Stream stream);
void run_cpu(const FilterParams& params);
void run_gpu(const RewriteParams& params, Stream stream);
void run_cpu(const RewriteParams& params);

}  // namespace pf
