// A slot's row follows from the number of earlier slots with the same expert. Each block counts
// those for itself, so rows are in slot order and no block waits for another.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "moe/live_tokens.cuh"

namespace pf {

// The launch that must come before a Placer's, where there are many slots.
void count_chunks(const Placement& placement, Stream stream);

// The first blocks of a grid `report` the layout. The others form teams, which `place` the tokens.
class Placer {
 public:
  static constexpr int kThreads = 512;
  static constexpr int kBatch = 128;  // slots placed at a time

  static_assert(Chunks::kMost < kThreads);

  struct alignas(16) Batch {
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
  template <int kLoads = 4, class Visit>
  PF_DEVICE static void for_each_slot(const Placement& placement, int first, int last,
                                      Visit visit) {
    for (int64_t base = int64_t{first} + thread_idx(); base < last; base += kLoads * kThreads) {
      int64_t ids[kLoads];
      placement.expert_ids.gather<kLoads>(base, kThreads, ceil_div<uint32_t>(last - base, kThreads),
                                          ids);
      int64_t all = -1;  // negative if all are padding
      PF_UNROLL
      for (const int64_t id : ids) all &= id;
      if (all < 0 && placement.first_expert >= 0) continue;
      PF_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int expert = placement.local_expert(ids[i]);
        if (expert >= 0 && base + i * kThreads < last) visit(base + i * kThreads, expert);
      }
    }
  }

  // Marks these tokens in the maps as having no rows.
  PF_DEVICE static void clear_maps(const Placement& placement, int first_token, int num_tokens) {
    const SlotTables& maps = placement.of_slots;
    const int64_t num_experts = placement.num_experts;
    PF_UNROLL_BY(1)
    for (uint32_t i = thread_idx(); maps.chosen && i < num_tokens * num_experts; i += kThreads) {
      maps.chosen[first_token * num_experts + i] = -1;
      maps.rows_by_expert[i / num_tokens * placement.num_tokens + first_token + i % num_tokens] =
          -1;
    }
  }

  // Returns once the previous kernel has ended.
  PF_DEVICE explicit Placer(const Placement& placement)
      : placement_(placement), block_(&shared().mailbox), live_(placement, &shared().live) {
    for_each_spread(thread_idx(), 2 * placement.num_experts, kThreads,
                    [](int i) { next_rows()[i] = 0; });
    __syncthreads();
    await_previous_kernel();
    if (placement.chunks.counts) live_.read_chunks(block_);
  }

  PF_DEVICE int num_live_tokens() const { return live_.count(); }

  PF_DEVICE void report(uint32_t own, uint32_t num_reporters) {
    const ExpertTables& tables = placement_.of_experts;
    count(0, true);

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
        const int lane = first_lane(left);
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
    const uint32_t each = live_.count() / num_teams, extra = live_.count() % num_teams;
    const uint32_t earlier = team * each + min(team, extra), share = each + (team < extra);
    if (share == 0) return;
    const int first_token = live_[earlier], last_token = live_[earlier + share - 1] + 1;
    const int first_slot = first_token * placement_.top_k,
              last_slot = last_token * placement_.top_k;
    const auto id_of_own = [&](int first) {
      const bool has_slot = thread_idx() < min(+kBatch, last_slot - first);
      return has_slot ? placement_.expert_ids[first + thread_idx()] : INT64_MIN;
    };

    int64_t id = id_of_own(first_slot);
    if (records) clear_maps(placement_, first_token, last_token - first_token);
    count(first_token, !placement_.has_capacity());
    lay_out([&](int expert, uint32_t, ExpertRows rows) {
      if (expert >= placement_.num_experts) return;
      next_rows()[expert] += rows.first;
      ends()[expert] = rows.first + rows.room;
    });

    Batch& batch = shared().batch;
    for (int first = first_slot; first < last_slot;) {
      const int size = min(+kBatch, last_slot - first), expert = placement_.local_expert(id);
      if (thread_idx() < kBatch) batch.experts[thread_idx()] = expert;
      __syncthreads();

      if (thread_idx() < size) {
        int row = -1;
        if (expert >= 0) {
          const uint32_t next = next_rows()[expert] + count_earlier(batch, expert);
          if (next < ends()[expert]) row = next;
        }
        batch.rows[thread_idx()] = row;
        if (records) record(first + thread_idx(), expert, row);
      }
      __syncthreads();
      if (expert >= 0) atomicAdd(&next_rows()[expert], 1u);
      const int next = first + size < last_slot ? live_.skip_padding(first + size) : last_slot;
      id = id_of_own(next);
      use(batch, static_cast<uint32_t>(first), size);
      first = next;
      __syncthreads();
    }
  }

 private:
  struct Shared {
    Block::Mailbox mailbox;
    Batch batch;
    LiveTokens::Storage live;
  };

  // Until they are laid out, these hold each expert's earlier slots, and all of its slots.
  PF_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  PF_DEVICE static uint32_t* next_rows() { return reinterpret_cast<uint32_t*>(&shared() + 1); }
  PF_DEVICE uint32_t* ends() const { return next_rows() + placement_.num_experts; }

  // Each expert's slots before a token, and if wanted all of them.
  PF_DEVICE void count(int token, bool wants_totals) {
    const Chunks& chunks = placement_.chunks;
    const int num_experts = placement_.num_experts, slot = token * placement_.top_k;
    const int chunk = chunks.counts ? chunks.tokens.divide(token).quotient : 0;
    const int num_chunks = chunks.counts && wants_totals ? live_.num_chunks() : chunk;

    // The last threads go first, since they have the fewest slots to count.
    for_each_spread(kThreads - 1 - thread_idx(), num_chunks ? num_experts : 0, kThreads,
                    [&](int e) {
                      uint32_t before = 0, total = 0;
                      PF_UNROLL_BY(8)
                      for (int other = 0; other < num_chunks; ++other) {
                        const uint32_t count = chunks.counts[other * num_experts + e];
                        before += other < chunk ? count : 0;
                        total += count;
                      }
                      atomicAdd(&next_rows()[e], before);
                      ends()[e] = total;
                    });
    const bool counts_all = wants_totals && !chunks.counts;
    for_each_slot(placement_, chunk * chunks.tokens.value() * placement_.top_k,
                  counts_all ? placement_.num_slots() : slot, [&](int other, int expert) {
                    if (other < slot) atomicAdd(&next_rows()[expert], 1u);
                    if (counts_all) atomicAdd(&ends()[expert], 1u);
                  });
    __syncthreads();
  }

  // The slots of the batch that come before this thread's, and have its expert.
  PF_DEVICE static uint32_t count_earlier(const Batch& batch, int expert) {
    struct alignas(16) Run {
      int experts[16];
    };
    uint32_t count = 0;
    for_each_spread(0, thread_idx(), 16, [&](int first) {
      const Run run = *reinterpret_cast<const Run*>(batch.experts + first);
      PF_UNROLL
      for (int i = 0; i < 16; ++i) count += run.experts[i] == expert && first + i < thread_idx();
    });
    return count;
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
  LiveTokens live_;
};

}  // namespace pf
