// What a Sampler keeps of a request between steps, so that no step reads its history.
//
// Each token has an `Edit`, as in edits.h. To read those would double a step's traffic, so each
// also has a code of 4 bits, which is all that most tokens need.
#pragma once

#include "common/atomics.h"
#include "sampling/core/edits.h"

namespace pf {

// In all the bad words and stop sequences of a request. So no rule looks further back.
constexpr int kMaxSequenceIds = 4096;

// The flags that only a request's table has. With `kAllowed`, a token is one of the only ones.
constexpr Edit kHasBias = 1 << 25, kStopId = 1 << 26, kAllowed = 1 << 27;

enum class Finish : int { kNotYet, kStop, kLength, kNoToken };

// All zero in a free slot, which so reads as greedy and without edits.
struct RequestHeader {
  int64_t seed, first_offset;
  float temperature, top_p, min_p, repetition, frequency, presence;
  int top_k, min_tokens, max_tokens, generated;
  int num_bad_words, num_stop_sequences;
  Finish finished;
  bool is_taken, penalizes, restricts;
  bool always_edits;  // by its penalties, a bias, a ban or a restriction

  PF_HD bool runs() const { return is_taken && finished == Finish::kNotYet; }
};

// A code up to kMostCounted is the token's count.
struct TokenCode {
  static constexpr uint32_t kMostCounted = 12, kOnlyInPrompt = 13, kMasked = 14, kLookUp = 15;
  static constexpr int kBits = 4, kPerWord = 32 / kBits;

  PF_HD static uint32_t of(Edit edit, bool restricts) {
    if (edit & kBanned || (restricts && !(edit & kAllowed))) return kMasked;
    const uint32_t count = edit % kInPrompt;
    if (edit & (kHasBias | kHeldEos) || count > kMostCounted) return kLookUp;
    return !count && edit & kInPrompt ? kOnlyInPrompt : count;
  }

  // Not for kLookUp.
  PF_HD static Edit edit_of(uint32_t code) {
    static_assert(kBanned == 2 * kInPrompt);
    return code <= kMostCounted ? code : (kInPrompt >> kOnlyInPrompt) << code;
  }
};

// The start of a slot's memory. Three tables follow, each with an entry for every token of whole
// tiles: the codes, the edits and the biases.
struct alignas(128) RequestState {
  RequestHeader header;
  int32_t recent[kMaxSequenceIds];  // token i of the output is at i % kMaxSequenceIds

  // The bad words and then the stop sequences, one after another.
  int32_t sequence_starts[kMaxSequenceIds + 1];
  int32_t sequence_ids[kMaxSequenceIds];
};

// The slots of a Sampler.
struct RequestTable {
  char* data = nullptr;
  int num_slots = 0, vocab = 0;

  PF_HD uint32_t padded_vocab() const { return round_up<uint32_t>(vocab, kTile); }
  PF_HD uint32_t code_words() const { return padded_vocab() / TokenCode::kPerWord; }
  PF_HD uint32_t slot_bytes() const {
    return sizeof(RequestState) + round_up<uint32_t>(4 * code_words() + 8 * padded_vocab(), 128);
  }

  // Null for a slot that does not exist.
  PF_HD RequestState* operator[](int64_t slot) const {
    if (slot < 0 || slot >= num_slots) return nullptr;
    return reinterpret_cast<RequestState*>(data + slot * slot_bytes());
  }

  PF_HD uint32_t* codes(RequestState* state) const {
    return reinterpret_cast<uint32_t*>(state + 1);
  }
  PF_HD Edit* edits(RequestState* state) const { return codes(state) + code_words(); }
  PF_HD float* biases(RequestState* state) const {
    return reinterpret_cast<float*>(edits(state) + padded_vocab());
  }

  // The edit of a token that has this code. Adds its bias, if any, to `score`.
  PF_HD Edit decode(RequestState* state, uint32_t token, uint32_t code, float& score) const {
    Edit edit = TokenCode::edit_of(code);
    if (code == TokenCode::kLookUp) {
      edit = edits(state)[token];
      if (edit & kHasBias) score += biases(state)[token];
    }
    return edit;
  }

  // Counts the token once more, or sets its flags. Many threads may do so at once: each flips the
  // bits by which its own update changed the code, and in any order the flips add up to the last.
  PF_HD void note(RequestState* state, uint32_t token, Edit kind, bool restricts) const {
    Edit* edit = edits(state) + token;
    const bool counts = kind == kGeneratedOnce;
    const Edit before = counts ? fetch_add(edit, kind) : fetch_or(edit, kind);
    const uint32_t flips = TokenCode::of(before, restricts) ^
                           TokenCode::of(counts ? before + kind : before | kind, restricts);
    if (flips)
      fetch_xor(codes(state) + token / TokenCode::kPerWord,
                flips << token % TokenCode::kPerWord * TokenCode::kBits);
  }
};

}  // namespace pf
