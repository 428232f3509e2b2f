// FP8 quantisation, alone or after SwiGLU. Both are the gated kernel with a quantising store.
#include "activation/gating.h"
#include "binding/register.h"

namespace pf {
namespace {

Gating read_identity(const Arguments&) {
  return {.gate = {Activation::kIdentity}, .has_up = false};
}

// The layouts that DeepGEMM reads: rows are the fastest axis, padded to 16 bytes.
OutputSpec scale_spec(const Arguments& args, const Shape& shape) {
  const bool ue8m0 = args.flag("ue8m0"), row_major = args.flag("row_major_scales");
  const DType dtype = ue8m0 ? DType::kInt32 : DType::kFloat;
  const auto padded = [](int64_t rows) { return round_up(rows, 4); };
  const int64_t words = if_known(shape[-1], [=](int64_t width) {
    return ceil_div(width, kQuantBlock * (ue8m0 ? kScalesPerWord : 1));
  });

  if (args["counts"]) {
    const int64_t column = ue8m0 ? padded(shape[1]) : shape[1];
    return {{shape[0], shape[1], words}, dtype, {words * column, 1, column}};
  }
  const int64_t rows = shape.leading().numel();
  if (row_major) return {{rows, words}, dtype, {words, 1}};
  return {{if_known(rows, padded), words}, dtype, {1, padded(rows)}};
}

template <GatingReader kRead>
OutputSpecs infer_quantize(const Arguments& args) {
  const Shape shape = kRead(args).output_shape(args);
  return {{shape, DType::kFp8}, scale_spec(args, shape)};
}

template <GatingReader kRead>
void run_quantize(Call& call) {
  GatedParams params = read_gated(call, kRead(call), Pass::kQuantize);
  const std::vector<Array> outputs = call.allocate_outputs();
  const Array &q = outputs[0], &scale = outputs[1];
  const Shape strides = scale_spec(call, q.shape).strides;
  const bool masked = call["counts"].present;
  const bool has_columns = scale.data && (masked || !call.flag("row_major_scales"));
  params.out = q.data;
  params.quantizer = {
      .ue8m0 = call.flag("ue8m0"),
      .range_factor = call.real("range_factor", 1),
      .ue8m0_offset = call.real("ue8m0_offset"),
      .words = scale.as<uint32_t>(),
      .num_blocks = ceil_div(params.width, kQuantBlock),
      .expert_stride = masked ? strides[0] : 0,
      .row_stride = strides[-2],
      .word_stride = strides[-1],
      .spare_rows = has_columns ? static_cast<int>(strides[-1] - params.rows.capacity) : 0};
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_quantize_fp8_v2)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_identity>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_identity>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_identity>);

PD_BUILD_STATIC_OP(pf_swiglu_fp8)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_swiglu>);
