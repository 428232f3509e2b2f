// A warp routes a token.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "moe/route.h"

namespace pf {
namespace {

constexpr int kThreads = 256;

struct Warp {
  static constexpr int kSize = kWarpSize;

  PF_DEVICE static int lane() { return lane_idx(); }
  PF_DEVICE static void sync() { sync_warp(); }

  template <class T, class Op>
  PF_DEVICE static T reduce(T value, Op op) {
    return warp_reduce(value, op);
  }

  template <class T, class Op>
  PF_DEVICE static T reduce_among(T value, int lanes, Op op) {
    return group_reduce(value, lanes, op);
  }
};

PF_KERNEL(kThreads, 5)
route_kernel(const RouteParams params) {
  await_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * num_warps() + warp_idx();
  if (token >= params.num_tokens) return;
  uint32_t* workspace =
      reinterpret_cast<uint32_t*>(shared_memory()) + warp_idx() * params.workspace_words();
  TokenRouter<Warp>(params, token, workspace).run();
}

}  // namespace

void run_gpu(const RouteParams& params, Stream stream) {
  // Few tokens spread over the SMs, so that none waits for another's instructions.
  const size_t warp_bytes = params.workspace_words() * sizeof(uint32_t);
  const int64_t most_warps = min<int64_t>(kThreads / kWarpSize, kMaxSharedBytes / warp_bytes);
  const int warps = clamp<int64_t>(ceil_div(params.num_tokens, runtime::sm_count()), 1, most_warps);
  launch(route_kernel, {ceil_div(params.num_tokens, warps), warps * kWarpSize, warps * warp_bytes},
         stream, params);
}

}  // namespace pf
