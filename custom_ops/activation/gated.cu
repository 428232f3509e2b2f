// The gated kernel's forward and backward steps.
#include "activation/gated_kernel.cuh"
#include "activation/steps.cuh"

namespace pf {
namespace {

template <class Values>
void launch_pass(const GatedParams& params, Stream stream) {
  constexpr int kLength = Values::kLength;

  // A small input is done sooner with half the work for each of twice the threads.
  if constexpr (kLength > 1) {
    const int64_t vectors_per_sm =
        params.rows.capacity * params.width / kLength / runtime::sm_count();
    if (params.pass == Pass::kForward && !params.rows.counts && vectors_per_sm <= 2048)
      return launch_gated<Forward<Values, 1>>(params, kLength, stream);
  }
  if (params.pass == Pass::kForward) launch_gated<Forward<Values>>(params, kLength, stream);
  if (params.pass == Pass::kBackward) launch_gated<Backward<Values>>(params, kLength, stream);
}

}  // namespace

void run_gpu(const GatedParams& params, Stream stream) {
  if (params.is_empty()) return;
  if (params.pass == Pass::kRoundEachStep) return round_each_step_on_gpu(params, stream);
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (allows_vectors(params)) {
      launch_pass<Vector<T>>(params, stream);
    } else {
      launch_pass<Single<T>>(params, stream);
    }
  });
}

}  // namespace pf
