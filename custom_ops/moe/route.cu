// A warp routes a token.
#include "common/launch.cuh"
#include "moe/choose.cuh"
#include "moe/choose.h"
#include "moe/router.h"

namespace pf {
namespace {

constexpr int kThreads = 128;

// DeepSeek-V3's router gets a copy of the kernel in which these are constants. That takes every
// branch out of a call that is bound by the length of its path.
PF_HD RouteParams as_deepseek(RouteParams params) {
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
  return params;
}

bool is_deepseek(const RouteParams& params) {
  const auto constants = [](const RouteParams& p) {
    return std::tie(p.logits.dtype, p.bias.dtype, p.ids.dtype, p.num_experts, p.top_k, p.num_groups,
                    p.top_groups, p.scoring, p.group_score, p.renormalize, p.dense_weights);
  };
  return params.bias && constants(params) == constants(as_deepseek(params));
}

template <class Router, bool kIsDeepSeek>
PF_KERNEL(kThreads, 8)
route_kernel(const RouteParams given) {
  const RouteParams& params = kIsDeepSeek ? as_deepseek(given) : given;
  if (kIsDeepSeek && !params.bias) __builtin_unreachable();
  const int64_t token = int64_t{blockIdx.x} * num_warps() + warp_idx();
  uint32_t* workspace =
      reinterpret_cast<uint32_t*>(shared_memory()) + warp_idx() * Router::workspace_words(params);
  await_previous_kernel();
  if (token < params.num_tokens) Router(params, token, workspace).run();
}

template <class Chooser, bool kIsDeepSeek = false>
void launch_route(const RouteParams& params, Stream stream) {
  using Router = TokenRouter<Warp, Chooser>;

  // Few tokens spread over the SMs, so that none waits for another's instructions.
  const size_t warp_bytes = Router::workspace_words(params) * sizeof(uint32_t);
  const int64_t most_warps = min<int64_t>(kThreads / kWarpSize, kMaxSharedBytes / warp_bytes);
  const int warps = clamp<int64_t>(ceil_div(params.num_tokens, runtime::sm_count()), 1, most_warps);
  launch(route_kernel<Router, kIsDeepSeek>,
         {ceil_div(params.num_tokens, warps), warps * kWarpSize, warps * warp_bytes}, stream,
         params);
}

}  // namespace

void run_gpu(const RouteParams& params, Stream stream) {
  if (ChooseInRegisters<8>::suits(params)) {
    if (is_deepseek(params)) return launch_route<ChooseInRegisters<8>, true>(params, stream);
    return launch_route<ChooseInRegisters<8>>(params, stream);
  }
  if (ChooseInRegisters<16>::suits(params))
    return launch_route<ChooseInRegisters<16>>(params, stream);
  launch_route<ChooseInMemory<Warp>>(params, stream);
}

}  // namespace pf
