// Routing, dispatch and combine on the CPU. Threads share out the tokens.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu_convert.h"
#include "common/zeros.h"
#include "moe/choose.h"
#include "moe/combine.h"
#include "moe/dispatch.h"
#include "moe/replicas.h"
#include "moe/route_and_dispatch.h"
#include "moe/router.h"
#include "moe/sum_routers.h"

namespace pf {
namespace {

struct OneThread {
  static constexpr int kSize = 1;

  static int lane() { return 0; }
  static void sync() {}

  template <class T, class Op>
  static T reduce(T value, Op) {
    return value;
  }

  template <class T, class Op>
  static T reduce_among(T value, int, Op) {
    return value;
  }

  static float sum_first(float value, int) { return value; }
};

// Calls `placed(slot, row)` for each slot that gets a row.
template <class Placed>
void place(const Placement& placement, Placed placed) {
  const auto expert_of = [&](int slot) {
    return placement.local_expert(placement.expert_ids[slot]);
  };
  std::vector<uint32_t> wanted(placement.num_experts);
  for (int slot = 0; slot < placement.num_slots(); ++slot) {
    if (expert_of(slot) >= 0) ++wanted[expert_of(slot)];
  }

  const ExpertTables& tables = placement.of_experts;
  std::vector<ExpertRows> left(placement.num_experts);
  uint32_t end = 0, kept = 0, dropped = 0, largest = 0;
  for (int e = 0; e < placement.num_experts; ++e) {
    const ExpertRows rows = left[e] =
        placement.rows_from(end, placement.room_for(e, wanted[e]), wanted[e]);
    end += rows.room;
    kept += rows.count;
    dropped += wanted[e] - rows.count;
    largest = max(largest, rows.count);
    placement.record_expert(e, rows);
    if (placement.of_rows) placement.record_padding(e, rows, 0, 1);
    if (tables.running_counts) tables.running_counts[e] = kept;
  }
  if (placement.of_rows) placement.record_padding(-1, placement.rows_after(end), 0, 1);
  placement.record_totals(end, dropped, largest);

  const SlotTables& maps = placement.of_slots;
  for (int32_t* map : {maps.chosen, maps.rows_by_expert}) {
    if (map) std::fill_n(map, placement.num_tokens * placement.num_experts, -1);
  }
  for (int slot = 0; slot < placement.num_slots(); ++slot) {
    const int e = expert_of(slot), token = slot / placement.top_k;
    const int row = e >= 0 && left[e].count > 0 ? left[e].first++ : -1;
    placement.record_slot(slot, e, row);
    if (row < 0) continue;
    --left[e].count;
    placed(slot, row);
    if (!maps.chosen) continue;
    maps.chosen[token * placement.num_experts + e] = e;
    maps.rows_by_expert[e * placement.num_tokens + token] = row;
  }
}

void move_row(const DispatchParams& params, int64_t token, int expert, int64_t row) {
  auto* out = static_cast<uint8_t*>(params.out);
  if (params.scaling.scales) {
    const int64_t width = params.row_bytes / size_of(params.scaling.dtype);
    const Reals x{params.x, params.scaling.dtype};
    for (int64_t i = 0; i < width; ++i)
      out[row * width + i] = params.scaling.code(x[token * width + i], expert);
  } else {
    std::copy_n(static_cast<const uint8_t*>(params.x) + token * params.row_bytes, params.row_bytes,
                out + row * params.row_bytes);
  }
  for (int column = 0; column < params.scales.count; ++column)
    params.write_scale(expert, row, column, params.scales.read(token, column));
}

// Taking the best expert again and again costs K * E steps on one thread, so it sorts.
struct ChooseBySorting : ChooseInMemory<OneThread> {
  static bool choose(const Scores& scores, uint32_t* keys, int* chosen) {
    if (!rank(scores, keys)) return false;
    int experts[kMaxExperts];
    std::iota(experts, experts + scores.params.num_experts, 0);
    std::partial_sort_copy(
        experts, experts + scores.params.num_experts, chosen, chosen + scores.params.top_k,
        [=](int a, int b) { return keys[a] != keys[b] ? keys[a] > keys[b] : a < b; });
    return true;
  }
};

}  // namespace

void run_cpu(const RouteParams& params) {
  using Router = TokenRouter<ChooseBySorting>;
  cpu::parallel_for(params.num_tokens, int64_t{params.num_experts} * params.top_k,
                    [&](int64_t first, int64_t last) {
                      std::vector<uint32_t> workspace(Router::workspace_words(params));
                      cpu::vectorized([&] {
                        for (int64_t token = first; token < last; ++token)
                          Router(params, token, workspace.data()).run();
                      });
                    });
}

void run_cpu(const SumRoutersParams& params) {
  const RouteParams& routers = params.routers;
  cpu::parallel_for(params.num_tokens(), int64_t{routers.num_experts} * params.num_routers,
                    [&](int64_t first, int64_t last) {
                      for (int64_t token = first; token < last; ++token)
                        params.run<OneThread>(token, 0, routers.num_experts);
                    });
}

void run_cpu(const RouteAndDispatchParams& params) {
  params.run_parts([](const auto& part) { run_cpu(part); });
}

void run_cpu(const ReplicaParams& params) {
  std::fill_n(params.counts, params.num_physical, 0);
  if (!params.adds_to_loads) std::fill_n(params.loads, params.num_experts, 0);
  for (int slot = 0; slot < params.num_slots; ++slot) {
    const int expert = params.expert_of(slot);
    const int64_t id = params.ids[slot] = expert < 0 ? -1 : params.choose(slot, expert);
    if (expert >= 0) params.loads[expert] = params.loads[expert] + 1u;
    if (id >= 0 && params.counts) ++params.counts[id];
  }
}

void run_cpu(const Placement& placement) {
  place(placement, [](int, int) {});
}

void run_cpu(const DispatchParams& params) {
  const Placement& placement = params.placement;
  run_cpu(ZerosParams{params.out, params.cleared_bytes});
  run_cpu(ZerosParams{params.scales.to.data, params.scales.cleared_bytes});
  std::vector<std::pair<int, int>> moves;
  place(placement, [&](int slot, int row) { moves.emplace_back(slot, row); });
  cpu::parallel_for(moves.size(), params.row_bytes / 4, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const auto [slot, row] = moves[i];
      move_row(params, slot / placement.top_k, placement.local_expert(placement.expert_ids[slot]),
               row);
    }
  });
}

void run_cpu(const CombineParams& params) {
  const int64_t width = params.width;
  if (width == 0) return;
  cpu::parallel_for(params.num_tokens, width * params.top_k, [&](int64_t first, int64_t last) {
    std::vector<float> sums(width), values(width);
    const auto add = [&](const void* rows, int64_t row, float weight) {
      cpu::widen(rows, params.dtype, row * width, width, values.data());
      cpu::vectorized([&] {
        for (int64_t i = 0; i < width; ++i) sums[i] += weight * values[i];
      });
    };
    for (int64_t token = first; token < last; ++token) {
      std::fill(sums.begin(), sums.end(), 0.0f);
      float total = 0;
      bool is_written = params.zero_padding;
      for (int k = 0; k < params.num_choices(token); ++k) {
        const int64_t row = params.slots[params.slot_index(token, k)],
                      choice = token * params.top_k + k;
        if (!params.holds(row)) continue;
        const float weight = params.weight(choice, row);
        is_written = true;
        total += weight;
        add(params.x, row, weight);
        if (const int64_t expert = params.bias.row_for(choice, k); expert >= 0)
          add(params.bias.rows, expert, params.bias.is_weighted ? weight : 1.0f);
      }
      if (!is_written) continue;
      if (const float gain = params.gain(total); gain != 1) {
        for (float& sum : sums) sum *= gain;
      }
      for (const void* addend : params.addends) {
        if (addend) add(addend, token, 1);
      }
      cpu::narrow(sums.data(), width, params.out, params.dtype, token * width);
    }
  });
}

void run_cpu(const CombineGradientParams& params) {
  const CombineParams& forward = params.forward;
  const int64_t width = forward.width, num_slots = forward.num_tokens * forward.top_k;
  const auto reads = [&](int64_t slot) { return width && forward.holds(forward.slots[slot]); };
  run_cpu(ZerosParams{params.d_x, forward.num_rows * width * size_of(forward.dtype)});
  if (params.readers) std::fill_n(params.readers, forward.num_rows, RowReaders{});
  for (uint32_t slot = 0; slot < num_slots; ++slot) {
    if (!reads(slot)) continue;
    RowReaders& readers = params.readers[forward.slots[slot]];
    if (readers.after_last) params.next_slots[readers.last()] = slot;
    readers = {max(readers.not_first, ~slot), slot + 1};
  }

  // A row's first reader does the work of all.
  cpu::parallel_for(num_slots, width, [&](int64_t first, int64_t last) {
    std::vector<float> x(round_up(width, 8)), d_out(x.size()), d_x(width);
    for (int64_t own = first; own < last; ++own) {
      const int64_t row = forward.slots[own];
      if (!reads(own)) params.d_weights.set(own, 0);
      if (!reads(own) || own != params.readers[row].first()) continue;
      cpu::widen(forward.x, forward.dtype, row * width, width, x.data());
      std::fill(d_x.begin(), d_x.end(), -0.0f);  // adding to it keeps the sign of any zero
      for (int64_t slot = own;; slot = params.next_slots[slot]) {
        cpu::widen(params.d_out, forward.dtype, slot / forward.top_k * width, width, d_out.data());
        cpu::vectorized([&, weight = forward.weights[slot]] {
          params.d_weights.set(slot, cpu::sum_of(x.size(), [&](int i) { return x[i] * d_out[i]; }));
          for (int64_t i = 0; i < width; ++i) d_x[i] += weight * d_out[i];
        });
        if (slot == params.readers[row].last()) break;
      }
      cpu::narrow(d_x.data(), width, params.d_x, forward.dtype, row * width);
    }
  });
}

}  // namespace pf
