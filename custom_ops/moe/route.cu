// A team of lanes routes a token. The kernel is chosen by the kind of router, and by the number of
// experts that a lane must hold.
#include "common/launch.cuh"
#include "moe/exact_keys.cuh"
#include "moe/route_warp.cuh"

namespace pf {
namespace {

constexpr int kThreads = 128;

PF_KERNEL(kThreads, 8)
route_in_memory_kernel(const RouteParams params) {
  await_previous_kernel();
  const int64_t token = grid_thread_idx() / kWarpSize;
  if (token < params.num_tokens) route_in_memory(params, token);
}

template <class Chooser, class Kind>
PF_KERNEL(kThreads, Chooser::kExpertsPerLane <= 16 ? 8 : 4)
route_kernel(const RouteParams given) {
  constexpr uint32_t kLanes = Chooser::Team::kSize;
  RouteParams params = given;
  Kind::pin(params);
  const uint32_t num_tokens = params.num_tokens;
  uint32_t token = blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes;
  warm_up(given);
  await_previous_kernel();

  // A team past the end repeats the last token, if its warp needs it for shuffles.
  if (kLanes < kWarpSize) token = min(token, num_tokens - 1);
  if (token >= num_tokens) return;
  const bool is_done = TokenRouter<Chooser>(params, token, nullptr).run();
  if constexpr (Chooser::kMayFail) {
    PF_UNROLL_BY(1)
    for (LaneMask left = ballot(!is_done && threadIdx.x % kLanes == 0); left; left &= left - 1)
      route_again(given, shuffle(token, first_lane(left)));
  }
}

void launch_route(void (*kernel)(RouteParams), int team_size, const RouteParams& params,
                  Stream stream) {
  const int64_t num_warps = ceil_div(params.num_tokens, kWarpSize / team_size);
  const size_t warp_bytes = RouterInMemory::workspace_words(params) * sizeof(uint32_t);
  const int warps = clamp<int64_t>(
      num_warps, 1, min<int64_t>(kThreads / kWarpSize, kMaxSharedBytes / warp_bytes));
  launch(kernel, {ceil_div(num_warps, warps), warps * kWarpSize, warps * warp_bytes}, stream,
         params);
}

// Launches the first of the choosers that suits, and says whether one did.
template <class Kind, class... Choosers>
bool launch_first(const RouteParams& params, Stream stream) {
  const auto launch_if = [&](bool suits, void (*kernel)(RouteParams), int team_size) {
    if (suits) launch_route(kernel, team_size, params, stream);
    return suits;
  };
  return Kind::is(params) &&
         (launch_if(Choosers::suits(params), route_kernel<Choosers, Kind>, Choosers::Team::kSize) ||
          ...);
}

// With more tokens than this for each SM, instructions count for more than latency does, and narrow
// teams need fewer. Half a warp saves less than a quarter does.
template <int kLanes>
constexpr int kManyTokensPerSm = kLanes < 16 ? 16 : 48;

template <int kLanes, int kCount>
struct Narrow : ChooseByShortKeys<kLanes, kCount> {
  static bool suits(const RouteParams& params) {
    return params.num_tokens > kManyTokensPerSm<kLanes> * runtime::sm_count() &&
           ChooseByShortKeys<kLanes, kCount>::suits(params);
  }
};

template <int kLanes>
using Tiny = ChooseByExactKeys<kLanes>;

template <DType kLogits>
bool launch_common(const RouteParams& params, Stream stream) {
  using Common = CommonRouters<kLogits>;
  return launch_first<typename Common::Softmax, Tiny<2>, Tiny<4>, Narrow<8, 4>, Narrow<8, 8>,
                      Narrow<8, 16>, Narrow<16, 16>, Wide<2>, Wide<4>, Wide<8>, Wide<16>>(params,
                                                                                          stream) ||
         launch_first<typename Common::WholeSoftmax, Tiny<4>, Narrow<8, 8>, Narrow<8, 16>, Wide<4>,
                      Wide<8>, Wide<16>>(params, stream) ||
         launch_first<typename Common::BiasedSoftmax, Narrow<8, 8>, Narrow<16, 8>, Wide<2>, Wide<4>,
                      Wide<8>>(params, stream) ||
         launch_first<typename Common::BiasedSigmoid, Narrow<8, 8>, Narrow<8, 16>, Narrow<8, 20>,
                      Narrow<16, 16>, Wide<4>, Wide<8>, Wide<12>, Wide<16>, Wide<32>>(params,
                                                                                      stream) ||
         launch_first<typename Common::GroupedSigmoid, Narrow<16, 8>, Narrow<16, 16>, Wide<4>,
                      Wide<8>, Wide<16>>(params, stream);
}

}  // namespace

void run_gpu(const RouteParams& params, Stream stream) {
  if (launch_common<DType::kFloat>(params, stream) ||
      launch_common<DType::kBFloat16>(params, stream) ||
      launch_first<AnyRouter, Tiny<4>, Narrow<8, 8>, Wide<4>, Wide<8>, Wide<16>, Wide<32>>(params,
                                                                                           stream))
    return;
  launch_route(route_in_memory_kernel, kWarpSize, params, stream);
}

}  // namespace pf
