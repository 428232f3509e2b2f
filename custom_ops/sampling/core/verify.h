// Speculative verification. Every row yields a token that follows its own distribution, whatever
// was drafted. A request's output is those tokens, up to the first that differs from its draft.
#pragma once

#include "sampling/core/params.h"

namespace pf {

constexpr int kMaxDrafts = 255;

// The drafter's distribution at one position. NaN counts as 0.
struct Proposal {
  Reals probs;  // null if there is none
  int64_t draft = -1;
  float chance = 0;  // of the draft

  PF_HD static float sanitize(float prob) { return clamp(prob, 0.0f, 1.0f); }
};

// What is known of a position before any token is drawn.
struct Position {
  int64_t row;      // -1 if the output cannot reach it
  int64_t goes_on;  // the token after which the output does, or -1
};

// What FastDeploy's server keeps for each request, in buffers that outnumber the batch.
struct ServerBuffers {
  static constexpr uint64_t kSeedModulus = INT64_MAX - 1;

  int num_slots = 0;  // 0 where there are none
  const bool *stopped = nullptr, *blocked = nullptr;
  Integers prompt_left, reasoning, steps, max_steps;
  bool refuses_all = false;
  int64_t* seeds = nullptr;
  int64_t seed_step = 0;

  PF_HD explicit operator bool() const { return num_slots; }

  PF_HD bool is_last(uint32_t request, uint32_t position) const {
    return min<int64_t>(steps[request], INT64_MAX / 2) + position + 1 >= max_steps[request];
  }

  PF_HD bool refuses(uint32_t request) const {
    return refuses_all || prompt_left[request] != 0 || reasoning[request] == 1;
  }
};

struct VerifyParams {
  DrawParams draw;  // its tokens and their flags go to scratch, by row
  IdLists drafts, stop_ids;
  Integers row_starts;
  uint32_t* row_slots = nullptr;  // with those, the scratch behind `Slots::of_rows`
  Reals draft_probs;
  int64_t probs_stride = 0;
  IntegerOption max_tokens{{}, kMaxDrafts + 1};

  ServerBuffers server;

  int64_t* token_ids = nullptr;
  MutableIntegers lengths;
  bool* valid = nullptr;  // optional

  PF_HD uint32_t num_outputs() const {
    return server ? server.num_slots : draw.scores.num_requests;
  }
  PF_HD uint32_t per_request() const { return draw.scores.slots.per_request; }
  PF_HD uint32_t num_slots() const { return draw.scores.num_requests * per_request(); }

  // The row that the layout gives a position, or -1. Under bad `row_starts` two requests may claim
  // one row, and the earlier gets it.
  PF_HD int64_t claimed_row(uint32_t request, uint32_t position) const {
    if (!row_starts) return request * per_request() + position;
    int64_t bounds[2];
    row_starts.gather<2>(request, 1, 2, bounds);
    const int64_t end = clamp<int64_t>(bounds[1], 0, draw.scores.num_rows);
    return 0 <= bounds[0] && bounds[0] < end - position ? bounds[0] + position : -1;
  }

  PF_HD int64_t own_row(uint32_t request, uint32_t position) const {
    const int64_t row = claimed_row(request, position);
    return row >= 0 && draw.scores.slots[row].index == request * per_request() + position ? row
                                                                                          : -1;
  }

  // -1 at a request's last row, whatever the buffer holds, and for an id that no row has.
  PF_HD int64_t draft_at(uint32_t request, uint32_t position) const {
    if (position + 1 >= per_request()) return -1;
    const int64_t id = drafts.at(request, position);
    return claimed_row(request, position + 1) >= 0 && 0 <= id && id < draw.scores.width ? id : -1;
  }

  // A draft that its own distribution gives no chance was not drawn from it, and has no proposal.
  PF_HD Proposal proposal_at(Slot slot) const {
    const int64_t draft = draft_at(slot.request, slot.position);
    if (draft < 0) return {{}, -1, 0};
    const int64_t first = (slot.index - slot.request) * probs_stride;
    const Reals probs{
        static_cast<const char*>(draft_probs.data) + first * size_of(draft_probs.dtype),
        draft_probs.dtype};
    const float chance = Proposal::sanitize(probs[draft]);
    return {chance > 0 ? probs : Reals{}, draft, chance};
  }

  PF_HD bool stops_at(uint32_t request, int64_t token) const {
    bool stops = false;
    stop_ids.for_each(request, 0, stop_ids.width, 1,
                      [&](uint32_t id, int) { stops |= id == token; });
    return stops;
  }

  PF_HD Position position_at(uint32_t request, uint32_t position) const {
    if (request >= draw.scores.num_requests) return {-1, -1};
    const int64_t row = own_row(request, position), draft = draft_at(request, position);
    const bool in_budget = server ? !server.stopped[request] && !server.blocked[request]
                                  : position < max_tokens[request];
    const bool ends = stops_at(request, draft) ||
                      (server && (server.refuses(request) || server.is_last(request, position)));
    return {in_budget ? row : -1, ends ? -1 : draft};
  }

  // What a row drew, and the longest output that this leaves its request.
  struct Outcome {
    int64_t token;
    bool valid;
    uint32_t length;
  };

  PF_HD Outcome outcome_at(uint32_t position, Position known) const {
    if (known.row < 0) return {-1, true, position};
    const int64_t token = draw.token_ids[known.row];
    const bool has_token = draw.valid[known.row];
    return {token, has_token, has_token && token == known.goes_on ? per_request() : position + 1};
  }

  // The one position that ends an output writes what is said of its request.
  PF_HD void emit(uint32_t request, uint32_t position, Outcome own, uint32_t length) const {
    const uint32_t slot = request * per_request() + position;
    if (server && position < length && server.is_last(request, position) &&
        !stops_at(request, own.token))
      own.token = stop_ids.at(request, 0);
    token_ids[slot] = position < length ? own.token : -1;
    if (position + 1 == max(length, 1u)) {
      lengths.set(request, length);
      if (valid) valid[request] = own.valid;
      if (server.seeds && request < draw.scores.num_requests)
        server.seeds[request] = (server.seeds[request] + static_cast<uint64_t>(server.seed_step)) %
                                ServerBuffers::kSeedModulus;
    }
    if (position >= length && draw.ranks) {
      draw.ranks[slot] = 0;
      draw.values.set(slot, __builtin_nanf(""));
    }
  }

  // One of `step` workers' share of the best tokens of positions that were not emitted.
  PF_HD void pad_top(uint32_t request, uint32_t length, int worker, int step) const {
    const int64_t first = int64_t{request} * per_request() * draw.num_top;
    for_each_spread(length * draw.num_top + worker, per_request() * draw.num_top, step, [&](int i) {
      draw.top_ids[first + i] = -1;
      draw.top_values.set(first + i, __builtin_nanf(""));
    });
  }
};

void run_gpu(const VerifyParams& params, Stream stream);
void run_cpu(const VerifyParams& params);

}  // namespace pf
