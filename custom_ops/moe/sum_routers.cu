// A warp takes one expert for each lane, or else all of a token's.
#include "moe/sum_routers.h"

#include "common/launch.cuh"
#include "moe/lanes.cuh"

namespace pf {
namespace {

constexpr int kThreads = 128;

PF_KERNEL(kThreads, 8)
sum_routers_kernel(const SumRoutersParams params, const IndexDivisor warps_per_token) {
  const auto [token, part] = warps_per_token.divide(grid_thread_idx() / kWarpSize);
  const int first = part * kWarpSize, experts = params.routers.num_experts;
  const bool exists = token < params.num_tokens();
  await_previous_kernel();
  if (exists)
    params.run<Warp>(token, first,
                     params.spans_experts() ? experts : min(first + kWarpSize, experts));
}

}  // namespace

void run_gpu(const SumRoutersParams& params, Stream stream) {
  const int64_t warps =
      params.spans_experts() ? 1 : ceil_div(params.routers.num_experts, kWarpSize);
  launch(sum_routers_kernel,
         {ceil_div(params.num_tokens() * warps * kWarpSize, kThreads), kThreads}, stream, params,
         IndexDivisor(warps));
}

}  // namespace pf
