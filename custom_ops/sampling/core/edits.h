// Penalties, bias and bans. They touch few tokens, so a row keeps one word for each such token and
// the loader applies it; the logits are never modified.
#pragma once

#include "common/views.h"
#include "sampling/core/order.h"

namespace pf {

// Bits 0 to 6 are the token's place in its tile; then come three flags and a count.
using Edit = uint32_t;

constexpr Edit kInPrompt = 1 << 7, kBanned = 1 << 8, kHeldEos = 1 << 9, kGeneratedOnce = 1 << 10;
constexpr int64_t kMaxListWidth = (1 << 22) - 1;  // so that the count fits

// A NaN, which every sampler reads as masked, and which the in-place op can tell from other NaNs.
constexpr uint32_t kBannedScoreBits = 0x7fc0ba4d;

// Token ids, a row for each request or one list for all. Ids outside the vocabulary are padding.
struct IdLists {
  Integers ids;
  int64_t row_stride = 0;
  int width = 0;
};

struct Edits {
  // `history` is the prompt and then the output, unless the prompt has a list of its own.
  IdLists history, prompt, eos, bias, banned;
  bool separate_prompt = false;
  IntegerOption prompt_lens, banned_lens{{}, kMaxListWidth}, min_new_tokens;
  Integers steps;  // FastDeploy's own count of generated tokens; negative turns penalties off
  RealOption repetition{{}, 1.0f}, frequency, presence;
  Reals bias_values;
  float held_eos_score = -kInfinity;

  PF_HD bool any() const { return num_slots() > 0; }

  PF_HD int num_slots() const {
    return history.width + prompt.width + eos.width + bias.width + banned.width;
  }

  PF_HD bool holds_eos(int64_t row, int64_t num_generated) const {
    const int64_t step = steps ? steps[row] : num_generated;
    return 0 <= step && step < min_new_tokens[row];
  }

  // Calls `visit(token, kind, slot)` for slots first, first + step and so on of every list.
  // The kind is one of the flags, kGeneratedOnce, or 0 for a bias.
  template <class Visit>
  PF_HD void for_each_mention(int64_t row, int vocab, int first, int step, Visit visit) const {
    const auto walk = [&](const IdLists& list, int64_t length, auto kind_at) {
      const int end = clamp<int64_t>(length, 0, list.width);
      constexpr int kBatch = 4;  // loads in flight
      for (int base = first; base < end; base += kBatch * step) {
        int64_t tokens[kBatch];
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int slot = base + i * step;
          tokens[i] = slot < end ? list.ids[row * list.row_stride + slot] : -1;
        }
        PF_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int slot = base + i * step;
          if (0 <= tokens[i] && tokens[i] < vocab)
            visit(static_cast<int>(tokens[i]), kind_at(slot), slot);
        }
      }
    };

    const bool penalized = !steps || steps[row] >= 0;
    const int64_t prompt_len = prompt_lens[row];
    walk(history, penalized ? history.width : 0, [&](int slot) {
      return slot < prompt_len && !separate_prompt ? kInPrompt : kGeneratedOnce;
    });
    walk(prompt, penalized ? prompt_len : 0, [](int) { return kInPrompt; });
    walk(eos, eos.width, [](int) { return kHeldEos; });
    walk(bias, bias.width, [](int) { return Edit{0}; });
    walk(banned, banned_lens[row], [](int) { return kBanned; });
  }

  struct Penalties {
    float repetition, frequency, presence;
  };

  PF_HD Penalties penalties(int64_t row) const {
    const float divisor = repetition[row];
    return {.repetition = divisor > 0 ? divisor : 1.0f,
            .frequency = frequency[row],
            .presence = presence[row]};
  }

  // `bias_slot` is one past the last slot of the bias list that names the token, or 0.
  PF_HD float apply(int64_t row, const Penalties& by, float score, Edit edit,
                    uint32_t bias_slot) const {
    if (!(score > -kInfinity)) return score;  // no edit revives a masked token
    if (edit & kBanned) return bit_cast<float>(kBannedScoreBits);
    if (bias_slot) score += bias_values[row * bias.row_stride + bias_slot - 1];
    if (edit & kHeldEos) score = held_eos_score;

    const uint32_t count = edit / kGeneratedOnce;
    if (count || (edit & kInPrompt))
      score = score < 0 ? score * by.repetition : score / by.repetition;
    return count ? score - count * by.frequency - by.presence : score;
  }
};

}  // namespace pf
