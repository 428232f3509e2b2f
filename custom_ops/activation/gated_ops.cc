// The gated activation ops.
#include "activation/gated_ops.h"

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
