// A Sampler's step is a verification. Its options and edits come from the requests' states, and its
// output goes back into them.
#pragma once

#include "sampling/core/emit.h"
#include "sampling/core/request_state.h"

namespace pf {

// A request as one position of a step sees it: the drafts before that follow its output.
struct RequestAt {
  RequestState* state;  // null if the request has no slot
  RequestHeader header;
  uint32_t request, position;

  PF_HD int length() const { return header.generated + position; }
  PF_HD bool is_under_minimum() const { return length() < header.min_tokens; }
  PF_HD bool has_edits() const {
    return header.runs() && (header.always_edits || is_under_minimum());
  }

  // The last token of a bad word or a stop sequence, if the output ends with its others. Else -1.
  PF_HD int completion_of(int sequence, const IdLists& drafts) const {
    const int first = state->sequence_starts[sequence];
    const int last = state->sequence_starts[sequence + 1] - 1;
    if (last - first > length()) return -1;
    PF_UNROLL_BY(1)
    for (int back = 1; back <= last - first; ++back) {
      const int at = length() - back;
      const int64_t token = at < header.generated ? state->recent[at % kMaxSequenceIds]
                                                  : drafts.at(request, at - header.generated);
      if (token != state->sequence_ids[last - back]) return -1;
    }
    return state->sequence_ids[last];
  }

  // The bias must have been added.
  PF_HD float apply(float score, Edit edit) const {
    if (edit & (is_under_minimum() ? kBanned | kHeldEos : kBanned)) return -kInfinity;
    return penalize(score, edit, header.repetition, header.frequency, header.presence);
  }
};

// The requests of one step.
struct RequestBatch {
  RequestTable table;
  Integers slots;
  IdLists drafts;

  // Scratch, by request: the options, where `Filters` and `Seeds` read them.
  float *temperatures = nullptr, *top_ps = nullptr, *min_ps = nullptr;
  int64_t *top_ks = nullptr, *seeds = nullptr, *offsets = nullptr;

  PF_HD RequestAt at(uint32_t request, uint32_t position) const {
    RequestState* state = table[slots[request]];
    return {state, state ? state->header : RequestHeader{}, request, position};
  }

  // Nothing reads the token of a request that does not run, so it takes the quickest way to one.
  PF_HD void copy_options(const RequestAt& own) const {
    const RequestHeader& header = own.header;
    temperatures[own.request] = header.runs() ? header.temperature : 0;
    top_ps[own.request] = header.top_p;
    min_ps[own.request] = header.min_p;
    top_ks[own.request] = header.top_k;
    seeds[own.request] = header.seed;
    offsets[own.request] = header.first_offset + header.generated;
  }

  // Whether one of `step` workers' share of the earlier requests has the same slot.
  PF_HD bool repeats_slot(uint32_t request, int worker, int step) const {
    const int64_t slot = slots[request];
    bool repeats = false;
    for_each_spread(worker, request, step, [&](int other) { repeats |= slots[other] == slot; });
    return repeats;
  }

  // What it would mean to emit this token here.
  PF_HD Finish finish_after(const RequestAt& own, int64_t token) const {
    const RequestHeader& header = own.header;
    bool stops = 0 <= token && token < table.vocab && table.edits(own.state)[token] & kStopId;
    for_each_spread(0, header.num_stop_sequences, 1, [&](int index) {
      stops |= own.completion_of(header.num_bad_words + index, drafts) == token;
    });
    if (stops && !own.is_under_minimum()) return Finish::kStop;
    return own.length() + 1 >= header.max_tokens ? Finish::kLength : Finish::kNotYet;
  }

  // The rules of `EmitParams`. `TokenBudget` says what each means.
  PF_HD bool admits(uint32_t request, uint32_t position) const {
    return at(request, position).header.runs();
  }
  PF_HD bool ends_at(uint32_t request, uint32_t position) const {
    return finish_after(at(request, position), drafts.at(request, position)) != Finish::kNotYet;
  }
  PF_HD bool forces_stop(uint32_t, uint32_t) const { return false; }
  PF_HD void finish(uint32_t) const {}
};

// Emits each request's tokens, and appends them to its state. Of two with one slot, the later is
// idle.
struct AdvanceParams {
  EmitParams<RequestBatch> emit;
  int64_t* finished = nullptr;

  // `own` is from before any position's call, and empty for an idle request.
  PF_HD void append(const RequestAt& own, int64_t token, End end) const {
    const RequestBatch& batch = emit.rules;
    const uint32_t length = emit.length_of(end);
    const bool is_emitted = own.position < length;

    // The last position to emit speaks for the request.
    if (own.position + 1 == max(length, 1u)) {
      const Finish finish = end.is_for(End::kNoToken) ? Finish::kNoToken
                            : is_emitted              ? batch.finish_after(own, token)
                                                      : own.header.finished;
      finished[own.request] = static_cast<int>(finish);
      if (own.header.runs()) {
        own.state->header.finished = finish;
        own.state->header.generated = own.header.generated + length;
      }
    }
    if (!is_emitted) return;
    own.state->recent[own.length() % kMaxSequenceIds] = token;
    if (own.header.penalizes)
      batch.table.note(own.state, token, kGeneratedOnce, own.header.restricts);
  }
};

// It must directly follow the launch of its `verify`.
void run_gpu(const AdvanceParams& params, Stream stream);
void run_cpu(const AdvanceParams& params);

}  // namespace pf
