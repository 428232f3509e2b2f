// FastDeploy's activation ops, and Paddle's fused_bias_act.
#include "activation/gated_ops.h"
#include "binding/register.h"

namespace pf {
namespace {

// The two types are different functions, not only different layouts.
Gating read_swigluoai(const Arguments& args) {
  const bool interleaved =
      args.version() < 3 ? args.text("type") == "interleave"
                         : args.choice<bool>("type", {{"interleave", true}, {"halves", false}});
  Gate gate = read_gate(
      args, interleaved ? Activation::kSwigluClamped : Activation::kSwigluClampedLogit, "alpha");
  args.require_since(3, gate.limit > 0, "limit must be positive, got ", gate.limit);
  gate.up_bias = interleaved ? 1 : 0;
  return {.gate = gate, .x = "fc1_out_tensor", .interleaved = interleaved};
}

Gating read_gelu_tanh(const Arguments&) {
  return {.gate = {Activation::kGegluTanh}, .x = "input", .has_up = false};
}

Gating read_bias_act(const Arguments& args) {
  return args.choice<Gating>("act_method",
                             {{"gelu", {.gate = {Activation::kGeglu}, .has_up = false}},
                              {"relu", {.gate = {Activation::kRelu}, .has_up = false}},
                              {"swiglu", {.gate = {Activation::kSwiglu}}},
                              {"geglu", {.gate = {Activation::kGeglu}}}});
}

void run_bias_act(Call& call) {
  const Gating gating = read_bias_act(call);
  const Array &x = call["x"], &bias = call["bias"];
  GatedParams params = read_gated(call, gating, Pass::kRoundEachStep);
  require_dtype(call, bias, x.dtype);
  require_shape(call, bias, {x.shape[-1]});
  params.bias = bias.data;
  params.bias_width = IndexDivisor(gating.output_shape(call)[-1]);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_swigluoai)
    .Inputs({"fc1_out_tensor", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_swigluoai>)
    .SetInferShapeFn(pf::infer_gated<pf::read_swigluoai>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_swigluoai>);

PD_BUILD_STATIC_GRAD_OP(pf_swigluoai)
    .Inputs({"fc1_out_tensor", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("fc1_out_tensor")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_swigluoai>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_swigluoai>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_swigluoai>);

PD_BUILD_STATIC_OP(pf_gelu_tanh)
    .Inputs({"input", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_gelu_tanh>)
    .SetInferShapeFn(pf::infer_gated<pf::read_gelu_tanh>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_gelu_tanh>);

PD_BUILD_STATIC_GRAD_OP(pf_gelu_tanh)
    .Inputs({"input", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("input")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_gelu_tanh>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_gelu_tanh>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_gelu_tanh>);

PD_BUILD_STATIC_OP(pf_fused_bias_act)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_bias_act)
    .SetInferShapeFn(pf::infer_gated<pf::read_bias_act>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_bias_act>);
