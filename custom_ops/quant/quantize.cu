// The gated kernel with a quantising step.
#include "activation/gated_kernel.cuh"
#include "quant/steps.cuh"

namespace pf {
namespace {

template <class T, Source kSource>
void launch_quantize(const QuantizeParams& params, Stream stream) {
  if (format_of(params.quantizer.format).block == kWholeRow)
    return launch_gated<QuantizeRows<T, kSource>>(params, kRunLength, stream);
  launch_gated<QuantizeBlocks<T, kSource>>(params, kRunLength, stream);
}

bool is_plain_swiglu(const QuantizeParams& params) {
  const Integers& counts = params.rows.counts;
  return params.u && params.gate.activation == Activation::kSwiglu && params.gate.beta == 1 &&
         !params.interleaved && (!counts || counts.dtype == DType::kInt32);
}

template <FormatId... kIds>
void launch_plain_swiglu(const QuantizeParams& params, Stream stream) {
  const auto launch_if_chosen = [&](auto id) {
    constexpr FormatId kId = decltype(id)::value;
    using Step = std::conditional_t<format_of(kId).block == kWholeRow,
                                    QuantizeRows<BFloat16, Source::kGated>,
                                    QuantizeBlocks<BFloat16, Source::kGated>>;
    if (params.quantizer.format == kId)
      launch_gated<WithPlainSwiglu<Step, kId>>(params, kRunLength, stream);
  };
  (launch_if_chosen(std::integral_constant<FormatId, kIds>{}), ...);
}

}  // namespace

void run_gpu(const QuantizeParams& params, Stream stream) {
  if (params.is_empty()) return;
  const bool is_ragged = !allows_vectors(params) || params.width % kRunLength;
  if (!is_ragged && params.dtype == DType::kBFloat16 && is_plain_swiglu(params)) {
    return launch_plain_swiglu<FormatId::kFp8Block, FormatId::kFp8BlockUe8m0, FormatId::kFp8Token,
                               FormatId::kInt8Token, FormatId::kMxfp8, FormatId::kMxfp4,
                               FormatId::kNvfp4>(params, stream);
  }
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (is_ragged) return launch_quantize<T, Source::kEitherRagged>(params, stream);
    if (params.u) return launch_quantize<T, Source::kGated>(params, stream);
    launch_quantize<T, Source::kPlain>(params, stream);
  });
}

}  // namespace pf
