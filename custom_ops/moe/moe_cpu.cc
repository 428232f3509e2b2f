// Routing, dispatch and combine on the CPU. Threads share out the tokens.
#include <algorithm>
#include <vector>

#include "common/cpu_convert.h"
#include "moe/choose.h"
#include "moe/permute.h"
#include "moe/router.h"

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
};

void fill_zeros(void* data, int64_t bytes) { std::fill_n(static_cast<char*>(data), bytes, 0); }

void assign_rows(const DispatchParams& params) {
  std::vector<int> totals(params.num_experts), filled(params.num_experts);
  for (int slot = 0; slot < params.num_slots(); ++slot) {
    if (const int expert = params.local_expert(params.expert_ids[slot]); expert >= 0)
      ++totals[expert];
  }

  params.offsets[0] = *params.dropped = 0;
  for (int e = 0; e < params.num_experts; ++e) {
    const int room = params.dropless() ? totals[e] : params.capacity;
    params.counts[e] = min(totals[e], room);
    params.offsets[e + 1] = params.offsets[e] + room;
    *params.dropped += totals[e] - params.counts[e];
  }

  for (int slot = 0; slot < params.num_slots(); ++slot) {
    const int expert = params.local_expert(params.expert_ids[slot]);
    const bool placed = expert >= 0 && filled[expert] < params.counts[expert];
    params.slots[slot] = placed ? params.offsets[expert] + filled[expert]++ : -1;
  }
}

}  // namespace

void run_cpu(const RouteParams& params) {
  using Router = TokenRouter<OneThread, ChooseInMemory<OneThread>>;
  cpu::parallel_for(params.num_tokens, int64_t{params.num_experts} * params.top_k,
                    [&](int64_t first, int64_t last) {
                      std::vector<uint32_t> workspace(Router::workspace_words(params));
                      cpu::vectorized([&] {
                        for (int64_t token = first; token < last; ++token)
                          Router(params, token, workspace.data()).run();
                      });
                    });
}

void run_cpu(const DispatchParams& params) {
  if (params.zero_padding) {
    fill_zeros(params.out, params.num_rows() * params.row_bytes);
    fill_zeros(params.scales.to, params.scales.storage_bytes);
  }
  assign_rows(params);
  cpu::parallel_for(params.num_slots(), params.row_bytes / 4, [&](int64_t first, int64_t last) {
    for (int64_t slot = first; slot < last; ++slot) {
      const int64_t row = params.slots[slot], token = slot / params.top_k;
      if (row < 0) continue;
      std::copy_n(static_cast<const char*>(params.x) + token * params.row_bytes, params.row_bytes,
                  static_cast<char*>(params.out) + row * params.row_bytes);
      for (int column = 0; column < params.scales.count; ++column) {
        params.copy_scale(token, params.local_expert(params.expert_ids[slot]), row, column);
      }
    }
  });
}

void run_cpu(const CombineParams& params) {
  const int64_t width = params.width;
  cpu::parallel_for(params.num_tokens, width * params.top_k, [&](int64_t first, int64_t last) {
    std::vector<float> sums(width), values(width);
    for (int64_t token = first; token < last; ++token) {
      std::fill(sums.begin(), sums.end(), 0.0f);
      for (int64_t slot = token * params.top_k; slot < (token + 1) * params.top_k; ++slot) {
        if (!params.holds(params.slots[slot])) continue;
        cpu::widen(params.x, params.dtype, params.slots[slot] * width, width, values.data());
        cpu::vectorized([&, weight = params.weights ? params.weights[slot] : 1.0f] {
          for (int64_t i = 0; i < width; ++i) sums[i] += weight * values[i];
        });
      }
      cpu::narrow(sums.data(), width, params.out, params.dtype, token * width);
    }
  });
}

void run_cpu(const CombineGradientParams& params) {
  const CombineParams& forward = params.forward;
  const int64_t width = forward.width;
  fill_zeros(params.d_x, forward.num_rows * width * size_of(forward.dtype));
  cpu::parallel_for(forward.num_tokens * forward.top_k, width, [&](int64_t first, int64_t last) {
    std::vector<float> x(round_up(width, 8)), d_out(x.size());
    for (int64_t slot = first; slot < last; ++slot) {
      const int64_t row = forward.slots[slot];
      float dot = 0;
      if (forward.holds(row)) {
        cpu::widen(forward.x, forward.dtype, row * width, width, x.data());
        cpu::widen(params.d_out, forward.dtype, slot / forward.top_k * width, width, d_out.data());
        cpu::vectorized([&, weight = forward.weights[slot]] {
          dot = cpu::sum_of(x.size(), [&](int i) { return x[i] * d_out[i]; });
          for (int64_t i = 0; i < width; ++i) d_out[i] *= weight;
        });
        cpu::narrow(d_out.data(), width, params.d_x, forward.dtype, row * width);
      }
      params.d_weights.set(slot, dot);
    }
  });
}

}  // namespace pf
