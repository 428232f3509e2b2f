// Quantisation, alone or after SwiGLU. Both are the gated kernel with a quantising store.
#include "binding/register.h"
#include "quant/scheme.h"
#include "quant/weight_blocks.h"

namespace pf {
namespace {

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

constexpr int kSide = WeightBlocksParams::kSide;

// The codes are bytes, since Paddle saves FP8 as a type that it cannot load into FP8 again.
OutputSpecs infer_weight_blocks(const Arguments& args) {
  const Shape& shape = args["weight"].shape;
  return {{{shape[0], shape[2], shape[1]}, DType::kUint8},
          {{shape[0], shape[2] / kSide, shape[1] / kSide}, DType::kFloat}};
}

void run_weight_blocks(Call& call) {
  const Array& weight = call["weight"];
  require_float(call, weight);
  require_rank(call, weight, 3);
  call.require(weight.shape[1] % kSide == 0 && weight.shape[2] % kSide == 0,
               "a weight must hold whole blocks of ", kSide, " x ", kSide, ", got shape ",
               weight.shape);
  const std::vector<Array> outputs = call.allocate_outputs();
  call.launch(WeightBlocksParams{.weights = reals(call, weight),
                                 .num_experts = weight.shape[0],
                                 .depth = weight.shape[1],
                                 .width = weight.shape[2],
                                 .codes = outputs[0].as<Fp8>(),
                                 .scales = outputs[1].as<float>()});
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

PD_BUILD_STATIC_OP(pf_quantize_weight)
    .Inputs({"weight", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_weight_blocks)
    .SetInferShapeFn(pf::infer_weight_blocks)
    .SetInferDtypeFn(pf::infer_weight_blocks);
