// A warp routes a token.
#include <tuple>

#include "common/launch.cuh"
#include "moe/choose.cuh"
#include "moe/choose.h"
#include "moe/router.h"

namespace pf {
namespace {

constexpr int kThreads = 128;

// The common routers get copies of the kernel, in which what they `pin` is constant. That takes the
// branches out of a call that is bound by the length of its path.
struct AnyRouter {
  PF_HD static void pin(RouteParams&) {}
};

struct PlainSoftmax {
  PF_HD static void pin(RouteParams& params) {
    params.logits.dtype = DType::kFloat;
    params.scoring = Scoring::kSoftmax;
    params.num_groups = 1;
    params.bias.data = params.dense_weights = nullptr;
  }
};

struct DeepSeekV3 {
  PF_HD static void pin(RouteParams& params) {
    params.logits.dtype = params.bias.dtype = DType::kFloat;
    params.ids.dtype = DType::kInt64;
    params.num_experts = 256;
    params.top_k = params.num_groups = 8;
    params.experts_per_group = 32;
    params.top_groups = 4;
    params.scoring = Scoring::kSigmoid;
    params.group_score = GroupScore::kTopTwoSum;
    params.renormalize = true;
    params.dense_weights = nullptr;
  }
};

template <class Kind>
bool is(const RouteParams& params) {
  const auto constants = [](const RouteParams& p) {
    return std::tie(p.logits.dtype, p.bias.data, p.bias.dtype, p.ids.dtype, p.num_experts, p.top_k,
                    p.num_groups, p.top_groups, p.scoring, p.group_score, p.renormalize,
                    p.dense_weights);
  };
  RouteParams pinned = params;
  Kind::pin(pinned);
  return constants(params) == constants(pinned);
}

template <class Router, class Kind>
PF_KERNEL(kThreads, 8)
route_kernel(const RouteParams given) {
  RouteParams params = given;
  Kind::pin(params);
  if (std::is_same_v<Kind, DeepSeekV3> && !params.bias) __builtin_unreachable();
  const int64_t token = int64_t{blockIdx.x} * num_warps() + warp_idx();
  uint32_t* workspace =
      reinterpret_cast<uint32_t*>(shared_memory()) + warp_idx() * Router::workspace_words(params);
  await_previous_kernel();
  if (token < params.num_tokens) Router(params, token, workspace).run();
}

template <class Chooser, class Kind = AnyRouter>
void launch_route(const RouteParams& params, Stream stream) {
  using Router = TokenRouter<Warp, Chooser>;

  // Few tokens spread over the SMs, so that none waits for another's instructions.
  const size_t warp_bytes = Router::workspace_words(params) * sizeof(uint32_t);
  const int64_t most_warps = min<int64_t>(kThreads / kWarpSize, kMaxSharedBytes / warp_bytes);
  const int warps = clamp<int64_t>(ceil_div(params.num_tokens, runtime::sm_count()), 1, most_warps);
  launch(route_kernel<Router, Kind>,
         {ceil_div(params.num_tokens, warps), warps * kWarpSize, warps * warp_bytes}, stream,
         params);
}

}  // namespace

void run_gpu(const RouteParams& params, Stream stream) {
  if (is<PlainSoftmax>(params) && ChooseInRegisters<4>::suits(params))
    return launch_route<ChooseInRegisters<4>, PlainSoftmax>(params, stream);
  if (ChooseInRegisters<8>::suits(params)) {
    if (is<PlainSoftmax>(params))
      return launch_route<ChooseInRegisters<8>, PlainSoftmax>(params, stream);
    if (is<DeepSeekV3>(params) && params.bias)
      return launch_route<ChooseInRegisters<8>, DeepSeekV3>(params, stream);
    return launch_route<ChooseInRegisters<8>>(params, stream);
  }
  if (ChooseInRegisters<16>::suits(params))
    return launch_route<ChooseInRegisters<16>>(params, stream);
  launch_route<ChooseInMemory<Warp>>(params, stream);
}

}  // namespace pf
