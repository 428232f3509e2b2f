// FastDeploy's FP8 quantisers, and Paddle's.
#include "binding/register.h"
#include "fastdeploy/token_quantizer.h"
#include "quant/scheme.h"

namespace pf {
namespace {

Scheme read_fp8_scheme(const Arguments& args) {
  const bool ue8m0 = args.flag("ue8m0"), row_major = args.flag("row_major_scales"),
             masked = args.has("counts");
  return {.id = ue8m0 ? FormatId::kFp8BlockUe8m0 : FormatId::kFp8Block,
          .layout = row_major && !masked ? ScaleLayout::kRowMajor : ScaleLayout::kColumnMajor,
          .column_step = masked && !ue8m0 ? 1 : 4,
          .shows_spare_rows = !masked && !row_major};
}

template <GatingReader kRead>
OutputSpecs infer_fp8(const Arguments& args) {
  return describe_quantized(args, kRead(args), read_fp8_scheme(args));
}

template <GatingReader kRead>
void run_fp8(Call& call) {
  const Gating gating = kRead(call);
  const Scheme scheme = read_fp8_scheme(call);
  QuantizeParams params = read_quantize(call, gating, scheme);
  params.quantizer.range_factor = call.real("range_factor", 1);
  params.quantizer.ue8m0_offset = call.real("ue8m0_offset");
  launch_quantize(call, gating, scheme, params);
}

Scheme read_paddles_scheme(const Arguments& args) {
  const bool transposes = args.flag("output_scale_transpose");
  return {
      .id = args.flag("using_ue8m0_scale") ? FormatId::kPaddleBlockUe8m0 : FormatId::kPaddleBlock,
      .layout = transposes ? ScaleLayout::kColumnMajor : ScaleLayout::kRowMajor,
      .shows_spare_rows = true,
      .is_transposed = transposes};
}

OutputSpecs infer_blockwise(const Arguments& args) {
  return describe_quantized(args, read_identity(args), read_paddles_scheme(args));
}

void run_blockwise(Call& call) {
  const Gating gating = read_identity(call);
  const Scheme scheme = read_paddles_scheme(call);
  QuantizeParams params = read_quantize(call, gating, scheme);
  require_rank(call, call["x"], 2);
  const float epsilon = params.quantizer.least_range = call.real("epsilon");
  call.require_since(3, 0 <= epsilon && epsilon <= kLargestFloat,
                     "epsilon must be finite and 0 or more, got ", epsilon);
  params.quantizer.gain_is_power = call.flag("using_pow2_scale") || scheme.packs_words();
  launch_quantize(call, gating, scheme, params);
}

// As upstream, it takes the leading axes for rows, and the buffers for flat memory.
void run_into_buffers(Call& call) {
  const Array &out = call["out"], &input = call["input"], &scales = call.updated("scales");
  require_dtype(call, out, PF_PADDLE_MAJOR < 3 ? DType::kUint8 : DType::kFp8);
  require_dtype(call, scales, DType::kFloat);
  call.require(out.shape[-1] == input.shape[-1] && out.shape.numel() >= input.shape.numel() &&
                   scales.shape.numel() >= input.shape.leading().numel(),
               "out and scales must have a row for each of input, got shapes ", out.shape, " and ",
               scales.shape);
  QuantizeParams params = read_token_quantizer(call, "input", out.data, scales.data);
  const float most = call.real("scale_ub");
  call.require_since(3, most == most, "scale_ub must be a number, got ", most);
  if (most > 0) params.quantizer.most_range = most;
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_quantize_fp8_v2)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_fp8<pf::read_identity>)
    .SetInferShapeFn(pf::infer_fp8<pf::read_identity>)
    .SetInferDtypeFn(pf::infer_fp8<pf::read_identity>);

PD_BUILD_STATIC_OP(pf_swiglu_fp8)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_fp8<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_fp8<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_fp8<pf::read_swiglu>);

PD_BUILD_STATIC_OP(pf_fp8_quant_blockwise)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_blockwise)
    .SetInferShapeFn(pf::infer_blockwise)
    .SetInferDtypeFn(pf::infer_blockwise);

PD_BUILD_STATIC_OP(pf_dynamic_per_token_scaled_fp8_quant)
    .Inputs({"out", "input", "scales", pf::kOptionTensors})
    .Outputs({"out_q"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"out", "out_q"}})
    .SetKernelFn(pf::run_into_buffers);
