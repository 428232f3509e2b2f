// A slot's row follows from the number of earlier slots with the same expert. Each block counts
// those for itself, so rows are in slot order and no block waits for another.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "moe/placement.h"

namespace pf {

// The launch that must come before a Placer's, where there are many slots.
void count_chunks(const Placement& placement, Stream stream);

// The first blocks of a grid `report` the layout. The others form teams, which `place` the tokens.
class Placer {
 public:
  static constexpr int kThreads = 512;
  static constexpr int kBatch = 128;  // slots placed at a time

  struct Batch {
    int experts[kBatch], rows[kBatch];
  };

  static size_t shared_bytes(const Placement& placement) {
    return sizeof(Shared) + 2 * placement.num_experts * sizeof(uint32_t);
  }

  // A power of two. They share out the padding, and the blocks' labels.
  static uint32_t num_reporters(const Placement& placement) {
    const bool may_pad = placement.num_rows != placement.num_slots();
    const int rows =
        placement.of_rows.block_experts || (placement.of_rows && may_pad) ? placement.num_rows : 0;
    int count = 1;
    while (count < 32 && count * 1024 < rows) count *= 2;
    return count;
  }

  // Calls `visit(slot, expert)` for this rank's slots in [first, last), spread over the block.
  template <class Visit>
  PF_DEVICE static void for_each_slot(const Placement& placement, int first, int last,
                                      Visit visit) {
    constexpr int kLoads = 4;
    for (int64_t base = int64_t{first} + thread_idx(); base < last; base += kLoads * kThreads) {
      int64_t ids[kLoads];
      placement.expert_ids.gather<kLoads>(base, kThreads, ceil_div<uint32_t>(last - base, kThreads),
                                          ids);
      PF_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int expert = placement.local_expert(ids[i]);
        if (expert >= 0 && base + i * kThreads < last) visit(base + i * kThreads, expert);
      }
    }
  }

  PF_DEVICE explicit Placer(const Placement& placement)
      : placement_(placement), block_(&shared().mailbox) {}

  PF_DEVICE void report(uint32_t own, uint32_t num_reporters) {
    const ExpertTables& tables = placement_.of_experts;
    take_chunk_counts(0, true);
    count_rest(0, true);

    uint32_t placed = 0, dropped = 0, largest = 0;
    const uint32_t end = lay_out([&](int expert, uint32_t wanted, ExpertRows rows) {
      const bool is_own = expert < placement_.num_experts && (expert & (num_reporters - 1)) == own;
      if (is_own) placement_.record_expert(expert, rows);
      dropped += wanted - rows.count;
      largest = max(largest, rows.count);
      if (tables.running_counts) {
        const Prefix<uint32_t> prefix = block_.scan(rows.count);
        if (is_own) tables.running_counts[expert] = placed + prefix.before + rows.count;
        placed += prefix.total;
      }
      if (!placement_.of_rows) return;
      for (LaneMask left = ballot(is_own && rows.room > 0); left; left &= left - 1) {
        const int lane = count_lanes(~left & (left - 1));
        placement_.record_padding(expert - lane_idx() + lane, shuffle(rows, lane), lane_idx(),
                                  kWarpSize);
      }
    });
    if (placement_.of_rows) {
      placement_.record_padding(-1, placement_.rows_after(end), own * kThreads + thread_idx(),
                                num_reporters * kThreads);
    }

    if (tables.dropped) dropped = block_.reduce(dropped, Sum{});
    if (tables.largest_count) largest = block_.reduce(largest, Max{});
    if (own == 0 && thread_idx() == 0) placement_.record_totals(end, dropped, largest);
  }

  // Calls `use(batch, first_slot, size)` for each batch of the team's slots. One block of a team
  // `records` them.
  template <class Use>
  PF_DEVICE void place(uint32_t team, uint32_t num_teams, bool records, Use use) {
    const uint32_t each = placement_.num_tokens / num_teams,
                   extra = placement_.num_tokens % num_teams;
    const int first_token = team * each + min(team, extra), num_tokens = each + (team < extra);
    const int first_slot = first_token * placement_.top_k,
              last_slot = first_slot + num_tokens * placement_.top_k;
    const auto id_of_own = [&](int64_t first) {
      const bool has_slot = thread_idx() < min<int64_t>(kBatch, last_slot - first);
      return has_slot ? placement_.expert_ids[first + thread_idx()] : INT64_MIN;
    };

    take_chunk_counts(first_slot, !placement_.has_capacity());
    int64_t id = id_of_own(first_slot);
    if (records && placement_.of_slots.chosen) clear_maps(first_token, num_tokens);
    count_rest(first_slot, !placement_.has_capacity());
    lay_out([&](int expert, uint32_t, ExpertRows rows) {
      if (expert >= placement_.num_experts) return;
      next_rows()[expert] += rows.first;
      ends()[expert] = rows.first + rows.room;
    });

    Batch& batch = shared().batch;
    for (int64_t first = first_slot; first < last_slot; first += kBatch) {
      const int size = min<int64_t>(kBatch, last_slot - first),
                expert = placement_.local_expert(id);
      if (thread_idx() < kBatch) batch.experts[thread_idx()] = expert;
      __syncthreads();

      if (thread_idx() < size) {
        int row = -1;
        if (expert >= 0) {
          uint32_t next = next_rows()[expert];
          for (int other = 0; other < thread_idx(); ++other) next += batch.experts[other] == expert;
          if (next < ends()[expert]) row = next;
        }
        batch.rows[thread_idx()] = row;
        if (records) record(first + thread_idx(), expert, row);
      }
      __syncthreads();
      if (expert >= 0) atomicAdd(&next_rows()[expert], 1u);
      id = id_of_own(first + kBatch);
      use(batch, static_cast<uint32_t>(first), size);
      __syncthreads();
    }
  }

 private:
  struct Shared {
    Block::Mailbox mailbox;
    Batch batch;
  };

  // Until they are laid out, these hold each expert's earlier slots, and all of its slots.
  PF_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  PF_DEVICE static uint32_t* next_rows() { return reinterpret_cast<uint32_t*>(&shared() + 1); }
  PF_DEVICE uint32_t* ends() const { return next_rows() + placement_.num_experts; }

  PF_DEVICE int chunk_of(int slot) const {
    return placement_.chunk_counts ? slot / placement_.chunk_slots() : 0;
  }

  // Ends after the previous kernel has.
  PF_DEVICE void take_chunk_counts(int first_slot, bool wants_totals) {
    const int own_chunk = chunk_of(first_slot);
    const int num_chunks =
        placement_.chunk_counts && wants_totals ? placement_.num_chunks() : own_chunk;
    if (num_chunks > 0) await_previous_kernel();
    for (int e = thread_idx(); e < placement_.num_experts; e += kThreads) {
      uint32_t before = 0, total = 0;
      PF_UNROLL_BY(8)
      for (int chunk = 0; chunk < num_chunks; ++chunk) {
        const uint32_t count = placement_.chunk_counts[chunk * placement_.num_experts + e];
        before += chunk < own_chunk ? count : 0;
        total += count;
      }
      next_rows()[e] = before;
      ends()[e] = total;
    }
    __syncthreads();
    await_previous_kernel();
  }

  PF_DEVICE void count_rest(int first_slot, bool wants_totals) {
    const bool counts_all = wants_totals && !placement_.chunk_counts;
    for_each_slot(placement_, chunk_of(first_slot) * placement_.chunk_slots(),
                  counts_all ? placement_.num_slots() : first_slot, [&](int slot, int expert) {
                    if (slot < first_slot) atomicAdd(&next_rows()[expert], 1u);
                    if (counts_all) atomicAdd(&ends()[expert], 1u);
                  });
    __syncthreads();
  }

  // Every thread calls `visit(expert, its slots, its rows)`, also past the last expert. Returns
  // where the rows end.
  template <class Visit>
  PF_DEVICE uint32_t lay_out(Visit visit) {
    uint32_t end = 0;
    for_each_spread(0, placement_.num_experts, kThreads, [&](int first) {
      const int expert = first + thread_idx();
      const bool exists = expert < placement_.num_experts;
      const uint32_t wanted = exists ? ends()[expert] : 0,
                     room = exists ? placement_.room_for(expert, wanted) : 0;
      const Prefix<uint32_t> prefix =
          placement_.has_capacity()
              ? Prefix<uint32_t>{thread_idx() * room,
                                 min(placement_.num_experts - first, kThreads) *
                                     static_cast<uint32_t>(placement_.capacity)}
              : block_.scan(room);
      visit(expert, wanted, placement_.rows_from(end + prefix.before, room, wanted));
      end += prefix.total;
    });
    return min<uint32_t>(end, placement_.num_rows);
  }

  PF_DEVICE void clear_maps(int first_token, int num_tokens) const {
    const int64_t num_experts = placement_.num_experts;
    PF_UNROLL_BY(1)
    for (uint32_t i = thread_idx(); i < num_tokens * num_experts; i += kThreads) {
      placement_.of_slots.chosen[first_token * num_experts + i] = -1;
      placement_.of_slots
          .rows_by_expert[i / num_tokens * placement_.num_tokens + first_token + i % num_tokens] =
          -1;
    }
  }

  PF_DEVICE void record(uint32_t slot, int expert, int row) const {
    placement_.record_slot(slot, expert, row);
    if (row < 0 || !placement_.of_slots.chosen) return;

    // A token that names an expert twice keeps the later row.
    const int token = slot / placement_.top_k;
    placement_.of_slots.chosen[token * placement_.num_experts + expert] = expert;
    atomicMax(&placement_.of_slots.rows_by_expert[expert * placement_.num_tokens + token], row);
  }

  const Placement& placement_;
  Block block_;
};

}  // namespace pf
