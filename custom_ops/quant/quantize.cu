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

bool can_be_pinned(const QuantizeParams& params) {
  const Integers& counts = params.rows.counts;
  return params.dtype == DType::kBFloat16 && params.u && params.gate.beta == 1 &&
         !params.interleaved && (!counts || counts.dtype == DType::kInt32);
}

// Says whether the call has this activation, and one of these formats.
template <Activation kKind, FormatId... kIds>
bool launch_pinned(const QuantizeParams& params, Stream stream) {
  const auto launch_if_chosen = [&](auto id) {
    constexpr FormatId kId = decltype(id)::value;
    using Step = std::conditional_t<format_of(kId).block == kWholeRow,
                                    QuantizeRows<BFloat16, Source::kGated>,
                                    QuantizeBlocks<BFloat16, Source::kGated>>;
    if (params.quantizer.format != kId) return false;
    launch_gated<Pinned<Step, kKind, kId>>(params, kRunLength, stream);
    return true;
  };
  return params.gate.activation == kKind &&
         (launch_if_chosen(std::integral_constant<FormatId, kIds>{}) || ...);
}

bool launch_common(const QuantizeParams& params, Stream stream) {
  using Id = FormatId;
  return launch_pinned<Activation::kSwiglu, Id::kFp8Block, Id::kFp8BlockUe8m0, Id::kFp8Token,
                       Id::kInt8Token, Id::kMxfp8, Id::kMxfp4, Id::kNvfp4>(params, stream) ||
         launch_pinned<Activation::kSitu, Id::kFp8Block, Id::kFp8BlockUe8m0>(params, stream);
}

}  // namespace

void run_gpu(const QuantizeParams& params, Stream stream) {
  if (params.is_empty()) return;
  const bool is_ragged = !allows_vectors(params) || params.width % kRunLength;
  if (!is_ragged && can_be_pinned(params) && launch_common(params, stream)) return;
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (is_ragged) return launch_quantize<T, Source::kEitherRagged>(params, stream);
    if (params.u) return launch_quantize<T, Source::kGated>(params, stream);
    launch_quantize<T, Source::kPlain>(params, stream);
  });
}

}  // namespace pf
