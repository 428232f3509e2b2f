// A gated op and its gradient, for any reader of its arguments.
#pragma once

#include "activation/gating.h"

namespace pf {

template <GatingReader kRead>
OutputSpecs infer_gated(const Arguments& args) {
  const Gating gating = kRead(args);
  return {{gating.output_shape(args), args[gating.x].dtype}};
}

template <GatingReader kRead>
void run_gated(Call& call) {
  GatedParams params = read_gated(call, kRead(call), Pass::kForward);
  const Array out = call.allocate_outputs()[0];
  params.out = out.data;
  clear_contiguous(call, params.rows, out);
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
  for (const Array& gradient : gradients) clear_contiguous(call, params.rows, gradient);
  call.launch(params);
}

}  // namespace pf
