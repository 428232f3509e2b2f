#include "sampling/ops/sample_options.h"

#include "binding/call.h"
#include "sampling/ops/reports.h"

namespace pf {
namespace {

IntegerOption counts(const Call& call, const Scores& scores, std::string_view name) {
  const IntegerOption option = integer_option(call, scores, name);
  call.require_since(3, option.scalar >= 0, name, " must not be negative, got ", option.scalar);
  return option;
}

// None is the whole width.
IntegerOption lengths(const Call& call, const Scores& scores, std::string_view name) {
  return call.has(name) ? counts(call, scores, name) : IntegerOption{.scalar = kMaxListWidth};
}

Edits read_edits(const Call& call, const Scores& scores) {
  const Array &bias_ids = call["logit_bias_ids"], &bias_values = call["logit_bias_values"];
  call.require(bias_ids.present == bias_values.present, "logit_bias needs ids and values");
  require_shape(call, bias_values, bias_ids.shape);

  Edits edits{.history = id_lists(call, scores, call.rows("token_ids")),
              .prompt = id_lists(call, scores, call.rows("prompt_ids")),
              .eos = read_end_ids(call, scores, "eos_ids"),
              .bias = id_lists(call, scores, bias_ids),
              .banned = id_lists(call, scores, call.rows("banned_ids")),
              .separate_prompt = call.has("prompt_ids"),
              .history_lens = lengths(call, scores, "token_lens"),
              .prompt_lens = counts(call, scores, "prompt_lens"),
              .banned_lens = lengths(call, scores, "banned_lens"),
              .min_new_tokens = counts(call, scores, "min_new_tokens"),
              .steps = per_row_integers(call, scores, "steps"),
              .bias_values = reals(call, bias_values),
              .held_eos_score = call.real("held_eos_logit", -kInfinity)};
  read_penalty_strengths(call, scores, edits, {"repetition", "frequency", "presence"});
  call.require_since(3, call.has("banned_ids") || !call.has("banned_lens"),
                     "banned_lens needs banned_ids");
  call.require(edits.held_eos_score < kInfinity, "held_eos_logit must be finite or -inf, got ",
               edits.held_eos_score);
  return edits;
}

}  // namespace

void read_penalty_strengths(const Call& call, const Scores& scores, Edits& edits,
                            const PenaltyNames& names) {
  edits.repetition = real_option(call, scores, names.repetition, 1);
  edits.frequency = real_option(call, scores, names.frequency);
  edits.presence = real_option(call, scores, names.presence);
  const float repetition = edits.repetition.scalar, frequency = edits.frequency.scalar,
              presence = edits.presence.scalar;
  call.require(repetition > 0, names.repetition, " must be positive, got ", repetition);
  call.require_since(3, isfinite(repetition), names.repetition, " must be finite, got ",
                     repetition);
  call.require(isfinite(frequency), names.frequency, " must be finite, got ", frequency);
  call.require(isfinite(presence), names.presence, " must be finite, got ", presence);
}

IdLists read_end_ids(const Call& call, const Scores& scores, std::string_view name) {
  const Array& ids = call.rows(name);
  call.require_since(
      3, ids.shape.rank() != 2 || ids.shape[0] < 2 || ids.shape[1] != 1, name, " of shape ",
      ids.shape,
      " is ambiguous: flatten it if every request has all these ids, or pad it with a "
      "column of -1 if each has its own");
  return id_lists(call, scores, ids);
}

void check_draw_options(const Arguments& args) {
  const bool is_seeded = args.is_tensor("seed") || (args.has("seed") && args.wrapped("seed") != -1);
  args.require_since(3, !is_seeded || args.has("offset"),
                     "a seed needs an offset, or every step would draw the same number; pass the "
                     "step as offset");
  const bool has_mode = args.text("logprobs_mode", "raw") != "raw";
  args.require_since(3, !has_mode || args.has("num_logprobs") || args.flag("return_entropy"),
                     "logprobs_mode needs num_logprobs or return_entropy");
}

Nucleus read_nucleus(const Call& call) {
  return call.choice<Nucleus>(
      "top_p_mode", {{"non-truncated", Nucleus::kWhole}, {"truncated", Nucleus::kTruncated}});
}

void read_vocab_size(const Call& call, Scores& scores) {
  const int64_t vocab = call.has("vocab_size") ? call.integer("vocab_size") : -1;
  if (vocab == -1) return;
  call.require(0 < vocab && vocab <= scores.width, "vocab_size must be in [1, ", scores.width,
               "], got ", vocab);
  scores.vocab = vocab;
}

RealOption read_temperature(const Call& call, const Scores& scores) {
  const RealOption temperature = real_option(call, scores, "temperature", 1);
  call.require(temperature.scalar >= 0, "temperature must be 0 or more, got ", temperature.scalar);
  return temperature;
}

void read_changes(const Call& call, Scores& scores) {
  read_vocab_size(call, scores);
  scores.edits = read_edits(call, scores);
  call.require_since(3, !scores.edits.has_minimum() || call.has("eos_ids") || call.has("stop_ids"),
                     "min_new_tokens has nothing to hold back; pass eos_ids");
  read_row_bitmask(call, scores);
}

void read_row_bitmask(const Call& call, Scores& scores) {
  scores.bitmask = read_bitmask(
      call, scores.width, scores.num_rows,
      scores.slots.per_request && !call.has("row_starts") ? int64_t{scores.slots.per_request} : -1);
}

Filters read_filters(const Call& call, const Scores& scores) {
  const Filters filters{.temperature = read_temperature(call, scores),
                        .top_p = real_option(call, scores, "top_p", 1),
                        .min_p = real_option(call, scores, "min_p"),
                        .top_k = integer_option(call, scores, "top_k"),
                        .nucleus = read_nucleus(call),
                        .absolute_top_p = call.flag("absolute_top_p")};
  const float top_p = filters.top_p.scalar, min_p = filters.min_p.scalar;
  call.require(0 <= top_p && top_p <= 1, "top_p must be in [0, 1], got ", top_p);
  call.require(0 <= min_p && min_p <= 1, "min_p must be in [0, 1], got ", min_p);
  return filters;
}

bool read_draw_options(const Call& call, DrawParams& params) {
  const Scores& scores = params.scores;
  params.filters = read_filters(call, scores);
  read_reports(call, params);
  if (call.is_tensor("seed")) per_row_tensor(call, scores.num_requests, "seed");  // and not 0-D
  if (call.has("seed")) params.seeds.seed = seed_option(call, scores, "seed", -1);
  if (call.has("offset")) params.seeds.offset = seed_option(call, scores, "offset", 0);
  return provide_fresh_seed(call, params.seeds);
}

}  // namespace pf
