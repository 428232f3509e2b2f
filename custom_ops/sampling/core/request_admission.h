// Puts a new request into a slot, in two passes: one leaves nothing of the last request, and the
// other enters each id of the new one's lists.
#pragma once

#include "sampling/core/request_state.h"

namespace pf {

struct ClearSlotParams {
  RequestTable table;
  RequestState* state = nullptr;
  RequestHeader header;

  int64_t count() const { return table.padded_vocab(); }

  // Biases, recent tokens and sequences are read only where the new request has written them.
  PF_HD void write(int64_t token) const {
    if (token == 0) state->header = header;
    if (token < table.code_words())
      table.codes(state)[token] = TokenCode::of(0, header.restricts) * 0x11111111u;
    table.edits(state)[token] = 0;
  }
};

struct EnterListsParams {
  enum List { kPrompt, kOutput, kStops, kBans, kAllows, kBiases, kStarts, kSequences, kNumLists };

  RequestTable table;
  RequestState* state = nullptr;
  RequestHeader header;
  const int32_t* entries = nullptr;  // the lists, one after another, and then the biases' bits
  int ends[kNumLists] = {};

  int64_t count() const { return ends[kNumLists - 1]; }

  PF_HD void write(int64_t index) const {
    int list = 0, at = index;
    PF_UNROLL
    for (const int end : ends) {
      list += end <= index;
      at = end <= index ? index - end : at;
    }
    const int32_t entry = entries[index];
    const auto note = [&](Edit kind) { table.note(state, entry, kind, header.restricts); };

    if (list == kPrompt) note(kInPrompt);
    if (list == kOutput) {
      if (header.penalizes) note(kGeneratedOnce);
      if (at + kMaxSequenceIds >= header.generated) state->recent[at % kMaxSequenceIds] = entry;
    }
    if (list == kStops) note(header.generated < header.min_tokens ? kStopId | kHeldEos : kStopId);
    if (list == kBans) note(kBanned);
    if (list == kAllows) note(kAllowed);
    if (list == kBiases) {
      note(kHasBias);
      table.biases(state)[entry] = bit_cast<float>(entries[ends[kNumLists - 1] + at]);
    }
    if (list == kStarts) state->sequence_starts[at] = entry;
    if (list == kSequences) state->sequence_ids[at] = entry;
  }
};

void run_gpu(const ClearSlotParams& params, Stream stream);
void run_gpu(const EnterListsParams& params, Stream stream);
inline void run_cpu(const ClearSlotParams& params) { write_each_on_cpu(params); }
inline void run_cpu(const EnterListsParams& params) { write_each_on_cpu(params); }

}  // namespace pf
