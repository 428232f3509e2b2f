// Penalties, bias and bans. They touch few tokens, so a row keeps a new score for each such token
// and the loader puts it in; the logits are never modified.
#pragma once

#include "common/views.h"
#include "sampling/core/order.h"
#include "sampling/core/slots.h"

namespace pf {

// What a row's lists say of one token: how often it was generated, and three flags.
using Edit = uint32_t;

constexpr Edit kBiased = 0, kGeneratedOnce = 1, kInPrompt = 1 << 22, kBanned = 1 << 23,
               kHeldEos = 1 << 24;
constexpr int64_t kMaxListWidth = kInPrompt - 1;

// A NaN, which every sampler reads as masked, and which the in-place op can tell from other NaNs.
constexpr uint32_t kBannedScoreBits = 0x7fc0ba4d;

PF_HD float penalize(float score, Edit edit, float repetition, float frequency, float presence) {
  const uint32_t count = edit % kInPrompt;
  if (count || (edit & kInPrompt)) score = score < 0 ? score * repetition : score / repetition;
  return count ? score - count * frequency - presence : score;
}

// Token ids, a row for each request or one list for all. Ids outside the vocabulary are padding.
struct IdLists {
  static constexpr uint32_t kNoId = ~0u;

  Integers ids;
  int64_t row_stride = 0;
  int width = 0;

  PF_HD int64_t at(int64_t row, int position) const { return ids[row * row_stride + position]; }
  PF_HD int clamped(int64_t length) const { return clamp<int64_t>(length, 0, width); }

  // Calls `visit(id, position)` for every `step`-th position of [first, last), and perhaps with
  // kNoId too. Long lists keep many loads in flight.
  template <class Visit>
  PF_HD void for_each(int64_t row, int first, int last, int step, Visit visit) const {
    PF_UNROLL_BY(1)
    for (; first + 11 * step < last; first += 12 * step)
      visit_batch<12>(row, first, INT32_MAX, step, visit);
    PF_UNROLL_BY(1)
    for (; first < last; first += 4 * step) visit_batch<4>(row, first, last, step, visit);
  }

  template <int kLoads, class Visit>
  PF_HD void visit_batch(int64_t row, int first, int last, int step, Visit visit) const {
    uint32_t loaded[kLoads];
    const auto load = [&](auto* from) {
      from += row * row_stride + first;
      PF_UNROLL
      for (int i = 0; i < kLoads; ++i, from += step) {
        const uint64_t id = last == INT32_MAX || first + i * step < last ? *from : -1;
        loaded[i] = id >> 32 ? kNoId : id;
      }
    };
    if (ids.dtype == DType::kInt64) {
      load(static_cast<const int64_t*>(ids.data));
    } else {
      load(static_cast<const int32_t*>(ids.data));
    }
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i) visit(loaded[i], first + i * step);
  }

  // How many of those positions hold a token.
  PF_HD uint32_t count(int64_t row, uint32_t vocab, int first, int last, int step) const {
    uint32_t count = 0;
    for_each_spread(first, last, 2 * step, [&](int position) {
      visit_batch<2>(row, position, last, step, [&](uint32_t id, int) { count += id < vocab; });
    });
    return count;
  }
};

// One row's options with every odd value resolved, and the part of each list that has an effect.
struct RowEdits {
  uint32_t request;
  float repetition, frequency, presence;
  int history_first, generated_first, history_end, prompt_end, drafts_end, eos_end, banned_end;
};

// What the step count says of a history's length.
enum class HistoryEnd : int {
  kUnknown,
  kNearStep,  // it ends one token after that count, unless the next 1,024 entries hold more than
              // padding
  kAtStep,
};

struct Edits {
  // `history` is the prompt and then the output, unless the prompt has a list of its own.
  IdLists history, prompt, eos, bias, banned;
  IdLists drafts;  // those before a row's position follow the output
  bool separate_prompt = false, penalizes_prompt = true;
  IntegerOption history_lens{{}, kMaxListWidth}, prompt_lens, banned_lens{{}, kMaxListWidth};
  IntegerOption min_new_tokens;
  Integers steps;  // the caller's own count of generated tokens; negative turns penalties off
  HistoryEnd history_end = HistoryEnd::kUnknown;
  RealOption repetition{{}, 1.0f}, frequency, presence;
  Reals bias_values;
  float held_eos_score = -kInfinity;
  uint32_t banned_score_bits = kBannedScoreBits;

  bool has_minimum() const { return min_new_tokens.rows || min_new_tokens.scalar > 0; }

  // The most tokens that a row can edit, as far as the host can tell.
  int max_edits(int vocab) const {
    const bool repeats = repetition.rows || repetition.scalar != 1;
    const bool counts =
        frequency.rows || frequency.scalar != 0 || presence.rows || presence.scalar != 0;
    const auto longest = [](const IdLists& list, const IntegerOption& lengths) {
      return lengths.rows ? list.width : list.clamped(lengths.scalar);
    };
    return min(vocab, (repeats || counts ? longest(history, history_lens) + drafts.width : 0) +
                          (repeats ? longest(prompt, prompt_lens) : 0) +
                          (has_minimum() ? eos.width : 0) + bias.width +
                          longest(banned, banned_lens));
  }

  // Options come before lists, so that a neutral row reads none of its history.
  // `count_history(first, last)` is the number of tokens at those positions.
  template <class Count>
  PF_HD RowEdits of_row(Slot slot, Count count_history) const {
    const auto [row_repetition, row_frequency, row_presence, prompt_len, history_len, banned_len,
                minimum, step] =
        values_at(slot.request, repetition, frequency, presence, prompt_lens, history_lens,
                  banned_lens, min_new_tokens, IntegerOption{steps});

    const bool repeats = step >= 0 && row_repetition > 0 && row_repetition != 1;
    const bool counts = step >= 0 && (row_frequency != 0 || row_presence != 0);
    const bool sees_prompt = repeats && penalizes_prompt;
    const int generated_first = separate_prompt ? 0 : history.clamped(prompt_len);
    int end = history.clamped(history_len);

    if (history_end == HistoryEnd::kAtStep)
      end = history.clamped(generated_first + history.clamped(step));

    if (history_end == HistoryEnd::kNearStep && (repeats || counts)) {
      const int suggested = history.clamped(generated_first + history.clamped(step) + 1);
      if (!count_history(suggested, min(suggested + kChunk, end))) end = suggested;
    }

    const uint64_t least = step < 0 ? 0 : max<int64_t>(minimum, 0);
    uint64_t generated = static_cast<uint64_t>(step) + slot.position;
    for (int first = generated_first; !steps && eos.width && generated < least && first < end;
         first += kChunk)
      generated += count_history(first, min(first + kChunk, end));

    return {.request = slot.request,
            .repetition = repeats ? row_repetition : 1.0f,
            .frequency = row_frequency,
            .presence = row_presence,
            .history_first = sees_prompt ? 0 : generated_first,
            .generated_first = generated_first,
            .history_end = repeats || counts ? end : 0,
            .prompt_end = sees_prompt ? prompt.clamped(prompt_len) : 0,
            .drafts_end = repeats || counts ? min<int>(slot.position, drafts.width) : 0,
            .eos_end = generated < least ? eos.width : 0,
            .banned_end = banned.clamped(banned_len)};
  }

  // Calls `visit(id, kind, position)` for one of `step` workers' share of every list, padding too.
  // The kind is one of the flags, kGeneratedOnce or kBiased.
  template <class Visit>
  PF_HD void for_each_mention(const RowEdits& own, int worker, int step, Visit visit) const {
    const int64_t row = own.request;
    history.for_each(
        row, own.history_first + worker, own.history_end, step, [&](uint32_t id, int position) {
          visit(id, position < own.generated_first ? kInPrompt : kGeneratedOnce, position);
        });
    prompt.for_each(row, worker, own.prompt_end, step,
                    [&](uint32_t id, int position) { visit(id, kInPrompt, position); });

    const auto walk_short = [&](const IdLists& list, int last, Edit kind) {
      for_each_spread(worker, last, step, [&](int position) {
        list.visit_batch<1>(row, position, last, step,
                            [&](uint32_t id, int) { visit(id, kind, position); });
      });
    };
    walk_short(drafts, own.drafts_end, kGeneratedOnce);
    walk_short(eos, own.eos_end, kHeldEos);
    walk_short(bias, bias.width, kBiased);
    walk_short(banned, own.banned_end, kBanned);
  }

  // `bias_end` is one past the last position of the bias list that names the token, or 0.
  PF_HD float apply(const RowEdits& own, float score, Edit edit, uint32_t bias_end) const {
    if (!(score > -kInfinity)) return score;  // no edit revives a masked token
    if (edit & kBanned) return bit_cast<float>(banned_score_bits);
    if (bias_end) score += bias_values[own.request * bias.row_stride + bias_end - 1];
    if (edit & kHeldEos && score > -kInfinity) score = held_eos_score;
    return penalize(score, edit, own.repetition, own.frequency, own.presence);
  }

 private:
  static constexpr int kChunk = 1024;  // of the history, read at a time to settle a question
};

}  // namespace pf
