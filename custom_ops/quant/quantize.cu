// The gated kernel with a quantising step.
#include "activation/gated_kernel.cuh"
#include "quant/steps.cuh"

namespace pf {
namespace {

template <class T, Source kSource>
void launch_quantize(const GatedParams& params, Stream stream) {
  if (format_of(params.quantizer.format).block == kWholeRow)
    return launch_gated<QuantizeRows<T, kSource>>(params, kRunLength, stream);
  launch_gated<QuantizeBlocks<T, kSource>>(params, kRunLength, stream);
}

}  // namespace

void quantize_on_gpu(const GatedParams& params, Stream stream) {
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (!allows_vectors(params) || params.width % kRunLength)
      return launch_quantize<T, Source::kEitherRagged>(params, stream);
    if (params.u) return launch_quantize<T, Source::kGated>(params, stream);
    launch_quantize<T, Source::kPlain>(params, stream);
  });
}

}  // namespace pf
