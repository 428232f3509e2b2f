// Cuts the tokens that a request's rows drew to its output. Each position says by itself whether
// the output would end there, and the earliest end wins.
#pragma once

#include "sampling/core/verify.h"

namespace pf {

// What ends an output, besides a stop id and a token that differs from its draft. An op with other
// rules brings a type with the same functions.
struct TokenBudget {
  IntegerOption max_tokens{{}, kMaxDrafts + 1};

  // Whether the output may reach this position, and whether it then may not pass it.
  PF_HD bool admits(uint32_t request, uint32_t position) const {
    return position < max_tokens[request];
  }
  PF_HD bool ends_at(uint32_t, uint32_t) const { return false; }

  // Whether the token here must be a stop id.
  PF_HD bool forces_stop(uint32_t, uint32_t) const { return false; }

  // Runs once for each request.
  PF_HD void finish(uint32_t) const {}
};

// What is known of a position before any token is drawn.
struct Position {
  int64_t row;      // -1 if the output cannot reach it
  int64_t goes_on;  // the token after which the output does, or -1
};

// Where and why an output ends, as one number that is less for an earlier end.
struct End {
  enum Cause : uint32_t { kNoRow, kNoToken, kAfterToken };
  static constexpr uint32_t kNever = ~0u;

  uint32_t order = kNever;

  PF_HD static End at(uint32_t position, Cause cause) { return {4 * position + cause}; }
  PF_HD uint32_t position() const { return order / 4; }
  PF_HD bool is_for(Cause cause) const { return order % 4 == cause; }
};

// What a row drew, and the end that this sets its request.
struct Outcome {
  int64_t token;
  End end;
};

template <class Rules>
struct EmitParams {
  VerifyParams verify;
  IdLists stop_ids;
  Rules rules;
  bool emits_placeholder = false;  // id 0, where a row has no token left

  uint32_t num_outputs = 0;  // those past the last request are empty
  int64_t* token_ids = nullptr;
  MutableIntegers lengths;
  bool* valid = nullptr;  // optional

  PF_HD bool stops_at(uint32_t request, int64_t token) const {
    bool stops = false;
    stop_ids.for_each(request, 0, stop_ids.width, 1,
                      [&](uint32_t id, int) { stops |= id == token; });
    return stops;
  }

  PF_HD Position position_at(uint32_t request, uint32_t position) const {
    if (request >= verify.draw.scores.num_requests) return {-1, -1};
    const int64_t row = verify.own_row(request, position),
                  draft = verify.draft_at(request, position);
    if (row < 0 || !rules.admits(request, position)) return {-1, -1};
    const bool ends = draft < 0 || rules.ends_at(request, position) || stops_at(request, draft);
    return {row, ends ? -1 : draft};
  }

  PF_HD Outcome outcome_at(uint32_t position, Position known) const {
    if (known.row < 0) return {-1, End::at(position, End::kNoRow)};
    const int64_t token = verify.draw.token_ids[known.row];
    if (!verify.draw.valid[known.row]) return {token, End::at(position, End::kNoToken)};
    return {token, token == known.goes_on ? End{} : End::at(position, End::kAfterToken)};
  }

  PF_HD uint32_t length_of(End end) const {
    return end.position() +
           (end.is_for(End::kAfterToken) || (emits_placeholder && end.is_for(End::kNoToken)));
  }

  // `end` is the earliest of the request's. Position 0 also writes what is said of the request.
  PF_HD void emit(uint32_t request, uint32_t position, int64_t token, End end) const {
    const DrawParams& draw = verify.draw;
    const uint32_t slot = request * verify.per_request() + position, length = length_of(end);
    if (position < length && rules.forces_stop(request, position) && !stops_at(request, token))
      token = stop_ids.at(request, 0);
    token_ids[slot] = position < length ? token : -1;
    if (position == 0) {
      lengths.set(request, length);
      if (valid) valid[request] = !end.is_for(End::kNoToken);
      if (request < draw.scores.num_requests) rules.finish(request);
    }
    if (position < length || request >= draw.scores.num_requests) return;
    if (draw.ranks) {
      draw.ranks[slot] = 0;
      draw.values.set(slot, __builtin_nanf(""));
    }
    if (draw.kept) {
      draw.kept.counts[slot] = 0;
      draw.kept.log_masses[slot] = __builtin_nanf("");
    }
    if (draw.entropy) draw.entropy[slot] = __builtin_nanf("");
  }

  // One of `step` workers' share of the best and the kept tokens of positions that were not
  // emitted.
  PF_HD void pad_lists(uint32_t request, End end, int worker, int step) const {
    const DrawParams& draw = verify.draw;
    if (request >= draw.scores.num_requests) return;
    const int size = verify.per_request() * draw.num_top;
    for_each_spread(length_of(end) * draw.num_top + worker, size, step, [&](int i) {
      draw.top_ids[int64_t{request} * size + i] = -1;
      draw.top_values.set(int64_t{request} * size + i, __builtin_nanf(""));
    });
    const int kept_size = verify.per_request() * draw.kept.width;
    for_each_spread(length_of(end) * draw.kept.width + worker, kept_size, step,
                    [&](int i) { draw.kept.ids[int64_t{request} * kept_size + i] = -1; });
  }
};

// Defined in gpu/emit.cuh. It must directly follow the launch of its `verify`.
template <class Rules>
void run_gpu(const EmitParams<Rules>& params, Stream stream);

// The CPU's form, for one request. It leaves each position's token in `tokens`.
template <class Rules>
End emit_request(const EmitParams<Rules>& params, uint32_t request, bool is_idle, int64_t* tokens) {
  const uint32_t num_positions = params.verify.per_request();
  End end;
  for (uint32_t position = 0; position < num_positions; ++position) {
    const Outcome own = params.outcome_at(
        position, is_idle ? Position{-1, -1} : params.position_at(request, position));
    tokens[position] = own.token;
    end.order = min(end.order, own.end.order);
  }
  for (uint32_t position = 0; position < num_positions; ++position)
    params.emit(request, position, tokens[position], end);
  params.pad_lists(request, end, 0, 1);
  return end;
}

template <class Rules>
void run_cpu(const EmitParams<Rules>& params) {
  int64_t tokens[kMaxDrafts + 1];
  for (uint32_t request = 0; request < params.num_outputs; ++request)
    emit_request(params, request, false, tokens);
}

}  // namespace pf
