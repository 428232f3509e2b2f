// The gated activation ops.
#include "activation/gating.h"
#include "binding/register.h"

namespace pf {
namespace {

Gating read_masked_swiglu(const Arguments& args) {
  Gating gating = read_swiglu(args);
  gating.x = "input";
  gating.counts = "token_nums_per_expert";
  return gating;
}

Gating read_geglu(const Arguments& args) {
  return {.gate = {args.flag("approximate") ? Activation::kGegluTanh : Activation::kGeglu}};
}

Gating read_glu(const Arguments& args) {
  return {.gate = {Activation::kGlu}, .axis = args.integer("axis", -1)};
}

// FastDeploy's two types are different functions, not only different layouts.
Gating read_swigluoai(const Arguments& args) {
  const bool interleaved = args.text("type") == "interleave";
  Gate gate = read_gate(
      args, interleaved ? Activation::kSwigluClamped : Activation::kSwigluClampedLogit, "alpha");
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

template <GatingReader kRead>
OutputSpecs infer_gated(const Arguments& args) {
  const Gating gating = kRead(args);
  return {{gating.output_shape(args), args[gating.x].dtype}};
}

template <GatingReader kRead>
void run_gated(Call& call) {
  GatedParams params = read_gated(call, kRead(call), Pass::kForward);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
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

template <GatingReader kRead>
OutputSpecs infer_gradient(const Arguments& args) {
  const Array& x = args[kRead(args).x];
  return OutputSpecs(args["y"] ? 2 : 1, {x.shape, x.dtype});
}

template <GatingReader kRead>
void run_gradient(Call& call) {
  const Gating gating = kRead(call);
  GatedParams params = read_gated(call, gating, Pass::kBackward);
  const Array& d_out = call["out@GRAD"];
  require_dtype(call, d_out, params.dtype);
  require_shape(call, d_out, gating.output_shape(call));
  params.d_out = d_out.data;

  const std::vector<Array> gradients = call.allocate_outputs();
  params.d_g = gradients[0].data;
  if (gating.splits_x(call)) params.d_u = second_half(params, params.d_g);
  if (call["y"]) params.d_u = gradients[1].data;
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_swiglu)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_swiglu>);

PD_BUILD_STATIC_GRAD_OP(pf_swiglu)
    .Inputs({"x", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_swiglu>);

// Paddle gives an optional input no gradient, so the form with y is an op of its own.
PD_BUILD_STATIC_OP(pf_swiglu_pair)
    .Inputs({"x", "y", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_swiglu>);

PD_BUILD_STATIC_GRAD_OP(pf_swiglu_pair)
    .Inputs({"x", "y", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("y")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_swiglu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_swiglu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_swiglu>);

PD_BUILD_STATIC_OP(pf_group_swiglu_with_masked)
    .Inputs({"input", "token_nums_per_expert", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_masked_swiglu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_masked_swiglu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_masked_swiglu>);

PD_BUILD_STATIC_GRAD_OP(pf_group_swiglu_with_masked)
    .Inputs({"input", "token_nums_per_expert", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("input")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_masked_swiglu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_masked_swiglu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_masked_swiglu>);

PD_BUILD_STATIC_OP(pf_geglu)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_geglu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_geglu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_geglu>);

PD_BUILD_STATIC_GRAD_OP(pf_geglu)
    .Inputs({"x", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_geglu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_geglu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_geglu>);

PD_BUILD_STATIC_OP(pf_geglu_pair)
    .Inputs({"x", "y", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_geglu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_geglu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_geglu>);

PD_BUILD_STATIC_GRAD_OP(pf_geglu_pair)
    .Inputs({"x", "y", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("y")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_geglu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_geglu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_geglu>);

PD_BUILD_STATIC_OP(pf_glu)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gated<pf::read_glu>)
    .SetInferShapeFn(pf::infer_gated<pf::read_glu>)
    .SetInferDtypeFn(pf::infer_gated<pf::read_glu>);

PD_BUILD_STATIC_GRAD_OP(pf_glu)
    .Inputs({"x", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient<pf::read_glu>)
    .SetInferShapeFn(pf::infer_gradient<pf::read_glu>)
    .SetInferDtypeFn(pf::infer_gradient<pf::read_glu>);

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
