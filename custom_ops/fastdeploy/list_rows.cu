#include "fastdeploy/list_rows.h"

#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;

// A warp takes a token.
PF_KERNEL(kThreads, 4)
list_rows_kernel(const ListRowsParams params) {
  constexpr int kLoads = 8;
  const CombineParams& mapped = params.mapped;
  const int64_t token = grid_thread_idx() / kWarpSize;
  await_previous_kernel();
  if (token >= mapped.num_tokens) return;
  int length = 0;
  for_each_spread(0, mapped.top_k, kLoads * kWarpSize, [&](int first) {
    const int own = first + lane_idx();
    int64_t rows[kLoads];
    mapped.slots.gather<kLoads>(own * mapped.num_tokens + token, kWarpSize * mapped.num_tokens,
                                ceil_div(mapped.top_k - own, kWarpSize), rows);
    PF_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const LaneMask held = ballot(mapped.holds(rows[i]));
      if (mapped.holds(rows[i]))
        params.list(token, length + count_lanes(held & lanes_before()), own + i * kWarpSize,
                    rows[i]);
      length += count_lanes(held);
    }
  });
  if (lane_idx() == 0) params.lengths[token] = length;
}

}  // namespace

void run_gpu(const ListRowsParams& params, Stream stream) {
  launch(list_rows_kernel, {ceil_div(params.mapped.num_tokens, kThreads / kWarpSize), kThreads},
         stream, params);
}

}  // namespace pf
