// A warp routes a token.
#include "common/launch.cuh"
#include "moe/choose.cuh"
#include "moe/choose.h"
#include "moe/router.h"

namespace pf {
namespace {

constexpr int kThreads = 128;

template <class Router>
PF_KERNEL(kThreads, 8)
route_kernel(const RouteParams params) {
  const int64_t token = int64_t{blockIdx.x} * num_warps() + warp_idx();
  uint32_t* workspace =
      reinterpret_cast<uint32_t*>(shared_memory()) + warp_idx() * Router::workspace_words(params);
  await_previous_kernel();
  if (token < params.num_tokens) Router(params, token, workspace).run();
}

template <class Chooser>
void launch_route(const RouteParams& params, Stream stream) {
  using Router = TokenRouter<Warp, Chooser>;

  // Few tokens spread over the SMs, so that none waits for another's instructions.
  const size_t warp_bytes = Router::workspace_words(params) * sizeof(uint32_t);
  const int64_t most_warps = min<int64_t>(kThreads / kWarpSize, kMaxSharedBytes / warp_bytes);
  const int warps = clamp<int64_t>(ceil_div(params.num_tokens, runtime::sm_count()), 1, most_warps);
  launch(route_kernel<Router>,
         {ceil_div(params.num_tokens, warps), warps * kWarpSize, warps * warp_bytes}, stream,
         params);
}

}  // namespace

void run_gpu(const RouteParams& params, Stream stream) {
  if (ChooseInRegisters<8>::suits(params))
    return launch_route<ChooseInRegisters<8>>(params, stream);
  if (ChooseInRegisters<16>::suits(params))
    return launch_route<ChooseInRegisters<16>>(params, stream);
  launch_route<ChooseInMemory<Warp>>(params, stream);
}

}  // namespace pf
