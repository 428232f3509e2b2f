// Quantisation, alone or after SwiGLU. Both are the gated kernel with a quantising store.
#include "binding/register.h"
#include "quant/scheme.h"

namespace pf {
namespace {

Scheme read_scheme(const Arguments& args) {
  const Scheme scheme{
      .id = args.choice<FormatId>("format", {{"fp8_block", FormatId::kFp8Block},
                                             {"fp8_block_ue8m0", FormatId::kFp8BlockUe8m0},
                                             {"fp8_token", FormatId::kFp8Token},
                                             {"int8_token", FormatId::kInt8Token},
                                             {"mxfp8", FormatId::kMxfp8},
                                             {"mxfp4", FormatId::kMxfp4},
                                             {"nvfp4", FormatId::kNvfp4}}),
      .layout = read_scale_layout(args, ScaleLayout::kRowMajor)};
  const auto refuse_layout = [&](const char* reason) {
    args.refuse("scale_layout cannot be '", args.text("scale_layout"), "' for ",
                args.text("format"), ": ", reason);
  };
  if (scheme.format().block == kWholeRow && scheme.layout != ScaleLayout::kRowMajor)
    refuse_layout("a row has one scale");
  if (scheme.format().block == 128 && scheme.layout == ScaleLayout::kSwizzled)
    refuse_layout("the GEMMs that read such tiles take blocks of 16 or 32");
  if (scheme.id == FormatId::kNvfp4 && scheme.layout == ScaleLayout::kColumnMajor)
    refuse_layout("that is DeepGEMM's layout, which has no e4m3 scales");

  // With a scale of 1, the block scales of small values would underflow, and they would all be 0.
  args.require_since(3, scheme.id != FormatId::kNvfp4 || args.has("global_scale"),
                     "nvfp4 needs a global_scale, such as 448 * 6 / max(abs(x))");
  return scheme;
}

void read_global_scale(const Call& call, const Rows& rows, Quantizer& quantizer) {
  if (!call.has("global_scale")) return;
  call.require(quantizer.format == FormatId::kNvfp4, "only nvfp4 has a global_scale, and not ",
               call.text("format"));
  if (!call.is_tensor("global_scale")) {
    const float scale = quantizer.global_scale.scalar = call.real("global_scale");
    return call.require(kSmallestNormal <= scale && scale <= kLargestFloat,
                        "global_scale must be positive and finite, got ", scale);
  }
  const Array& scale = call["global_scale"];
  require_dtype(call, scale, DType::kFloat);
  quantizer.global_scale.rows = reals(call, scale);
  quantizer.global_scale_is_shared = scale.shape.numel() == 1;
  call.require(quantizer.global_scale_is_shared ||
                   (call["counts"] && is_column(scale.shape) && scale.shape[0] == rows.num_experts),
               "global_scale must hold one value, or with counts one for each expert, got shape ",
               scale.shape);
}

template <GatingReader kRead>
OutputSpecs infer_quantize(const Arguments& args) {
  return describe_quantized(args, kRead(args), read_scheme(args));
}

template <GatingReader kRead>
void run_quantize(Call& call) {
  const Gating gating = kRead(call);
  const Scheme scheme = read_scheme(call);
  QuantizeParams params = read_quantize(call, gating, scheme);
  read_global_scale(call, params.rows, params.quantizer);
  launch_quantize(call, gating, scheme, params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_quantize)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_identity>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_identity>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_identity>);

PD_BUILD_STATIC_OP(pf_swiglu_quantize)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_swiglu>);
