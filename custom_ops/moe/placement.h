// Where each (token, choice) pair goes. Such a pair is a slot. The experts take consecutive runs of
// rows, and each fills its own in slot order.
#pragma once

#include "common/views.h"

namespace pf {

constexpr int kMaxExperts = 4096;  // a token's keys, or a block's counts, fit shared memory

// An expert has `room` rows from `first` on, and fills `count` of them.
struct ExpertRows {
  uint32_t first, room, count;
};

// What a placement reports. Each table is optional.
struct SlotTables {
  int32_t* rows = nullptr;     // [T, K], or -1
  bool by_choice = false;      // makes that [K, T]
  bool in_slot_order = false;  // a slot that has a row gets its own index there
  int32_t* experts = nullptr;  // [T, K], or -1
  int32_t *rows_by_expert = nullptr, *chosen = nullptr;  // [E, T] and [T, E], or -1
};

struct RowTables {
  MutableIntegers experts;   // -1 on padding
  int32_t* slots = nullptr;  // the number of slots on padding
  float* weights = nullptr;  // 0 on padding
  Reals slot_weights;

  // One for each `align` rows, and then -1.
  int32_t* block_experts = nullptr;
  int first_label = 0;  // of the first expert, there

  PF_HD explicit operator bool() const { return experts || slots; }
};

struct ExpertTables {
  int32_t *counts = nullptr, *firsts = nullptr, *rooms = nullptr;
  MutableIntegers ends;  // of the rooms
  int32_t* live_ends = nullptr;
  int64_t* running_counts = nullptr;

  // One value each.
  int32_t *end = nullptr, *dropped = nullptr;
  int64_t* largest_count = nullptr;
  float* zeroed = nullptr;  // for an op with a constant output, which then needs no launch
};

// Runs of tokens, which a launch of its own counts first if there are several.
struct Chunks {
  static constexpr int kMost = 256;

  int count = 1;
  SmallDivisor tokens{1};  // in each

  // Device scratch.
  uint32_t* counts = nullptr;   // [count, E]
  uint32_t* lengths = nullptr;  // the tokens up to the last that has a slot on this rank

  // Up to a few thousand slots, each block counts for itself and there is one launch. At 8,192
  // slots that is no faster on an H100 than a launch that counts first.
  static Chunks of(int64_t num_tokens, int top_k) {
    const int64_t num_slots = num_tokens * top_k;
    if (num_slots <= 4096) return {};
    const int64_t tokens = max(ceil_div(clamp<int64_t>(num_slots / 32, 2048, 4096), top_k),
                               ceil_div(num_tokens, kMost));
    return {static_cast<int>(ceil_div(num_tokens, tokens)), SmallDivisor(tokens)};
  }
};

struct Placement {
  NarrowIntegers expert_ids;
  int64_t first_expert = 0;
  int num_tokens = 0, top_k = 0, num_experts = 0, num_rows = 0;

  // An expert's room is the capacity, or else the given one, or else its slots, rounded up.
  int capacity = -1;
  Integers rooms;
  SmallDivisor align{1};

  SlotTables of_slots;
  RowTables of_rows;
  ExpertTables of_experts;

  Chunks chunks;

  PF_HD bool has_capacity() const { return capacity >= 0; }
  PF_HD int num_slots() const { return num_tokens * top_k; }

  // -1 for another rank's expert, and for padding.
  PF_HD int local_expert(int64_t id) const {
    const uint64_t local = static_cast<uint64_t>(id) - first_expert;
    return id >= first_expert && local < static_cast<uint64_t>(num_experts)
               ? static_cast<int>(local)
               : -1;
  }

  PF_HD uint32_t blocks_in(uint32_t rows) const {
    const auto [whole, rest] = align.divide(rows);
    return whole + (rest > 0);
  }

  PF_HD uint32_t room_for(int expert, uint32_t wanted) const {
    if (has_capacity()) return capacity;
    return rooms ? clamp<int64_t>(rooms[expert], 0, num_rows) : blocks_in(wanted) * align.value();
  }

  // Given rooms may add up to more rows than there are.
  PF_HD ExpertRows rows_from(uint32_t first, uint32_t room, uint32_t wanted) const {
    first = min<uint32_t>(first, num_rows);
    room = min<uint32_t>(room, num_rows - first);
    return {first, room, min(wanted, room)};
  }

  PF_HD void record_expert(int expert, ExpertRows rows) const {
    if (of_experts.counts) of_experts.counts[expert] = rows.count;
    if (of_experts.firsts) of_experts.firsts[expert] = rows.first;
    if (of_experts.rooms) of_experts.rooms[expert] = rows.room;
    if (of_experts.live_ends) of_experts.live_ends[expert] = rows.first + rows.count;
    if (of_experts.ends) of_experts.ends.set(expert, rows.first + rows.room);
  }

  PF_HD void record_totals(uint32_t end, uint32_t dropped, uint32_t largest_count) const {
    if (of_experts.end) *of_experts.end = end;
    if (of_experts.dropped) *of_experts.dropped = dropped;
    if (of_experts.largest_count) *of_experts.largest_count = largest_count;
    if (of_experts.zeroed) *of_experts.zeroed = 0;
  }

  // `row` is -1 for a slot that has none.
  PF_HD void record_slot(uint32_t slot, int expert, int row) const {
    if (of_slots.rows)
      of_slots.rows[of_slots.by_choice ? slot % top_k * num_tokens + slot / top_k : slot] =
          of_slots.in_slot_order && row >= 0 ? slot : row;
    if (of_slots.experts) of_slots.experts[slot] = expert;
    if (row < 0) return;
    if (of_rows.experts) of_rows.experts.set(row, expert);
    if (of_rows.slots) of_rows.slots[row] = slot;
    if (of_rows.weights) of_rows.weights[row] = of_rows.slot_weights[slot];
  }

  // Member `own` of a team of `size` marks its share of an expert's blocks and spare rows. The rows
  // after the last expert's belong to expert -1.
  PF_HD void record_padding(int expert, ExpertRows rows, uint32_t own, uint32_t size) const {
    const uint32_t end = rows.first + rows.room;
    PF_UNROLL_BY(1)
    for (uint32_t row = rows.first + rows.count + own; row < end; row += size) {
      if (of_rows.experts) of_rows.experts.set(row, -1);
      if (of_rows.slots) of_rows.slots[row] = num_slots();
      if (of_rows.weights) of_rows.weights[row] = 0;
    }
    if (!of_rows.block_experts) return;
    PF_UNROLL_BY(1)
    for (uint32_t block = blocks_in(rows.first) + own; block < blocks_in(end); block += size)
      of_rows.block_experts[block] = expert < 0 ? -1 : of_rows.first_label + expert;
  }

  PF_HD ExpertRows rows_after(uint32_t end) const { return rows_from(end, num_rows, 0); }
};

void run_gpu(const Placement& placement, Stream stream);
void run_cpu(const Placement& placement);

}  // namespace pf
