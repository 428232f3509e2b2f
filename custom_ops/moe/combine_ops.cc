// The op that brings the experts' results back to their tokens.
#include "binding/register.h"
#include "moe/readers.h"

namespace pf {
namespace {

OutputSpecs infer_combine(const Arguments& args) {
  const Array& rows = args["x"];
  return {{{args["slots"].shape[0], rows.shape[-1]}, rows.dtype}};
}

void run_combine(Call& call) {
  CombineParams params = read_combine(call, call["x"]);
  for (const int index : {0, 1}) {
    Array addend = call[index ? "second_addend" : "addend"];
    addend.name = "add";
    if (addend) require_float(call, call["x"]);
    require_dtype(call, addend, params.dtype);
    require_shape(call, addend, {params.num_tokens, params.width});
    params.addends[index] = addend.data;
  }
  params.zero_padding = call.flag("zero_padding", true) || call["addend"];
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

template <int kAddends>
OutputSpecs infer_combine_gradient(const Arguments& args) {
  OutputSpecs specs{{args["x"].shape, args["x"].dtype},
                    {args["weights"].shape, args["weights"].dtype}};
  specs.resize(2 + kAddends, infer_combine(args)[0]);
  return specs;
}

void run_combine_gradient(Call& call) {
  const Array &x = call["x"], &d_out = call["out@GRAD"];
  require_float(call, x);
  require_dtype(call, d_out, x.dtype);
  require_shape(call, d_out, infer_combine(call)[0].shape);
  const CombineParams forward = read_combine(call, x);
  const int64_t num_slots = call["slots"].shape.numel();
  call.require(num_slots <= INT32_MAX, "slots must hold under 2^31 values, got shape ",
               call["slots"].shape);

  const std::vector<Array> outputs = call.allocate_outputs();
  const int64_t num_linked_rows = forward.width ? forward.num_rows : 0;
  call.launch(CombineGradientParams{.forward = forward,
                                    .d_out = d_out.data,
                                    .d_x = outputs[0].data,
                                    .d_weights = mutable_reals(outputs[1]),
                                    .readers = call.scratch<RowReaders>(num_linked_rows),
                                    .next_slots = call.scratch<int32_t>(num_slots)});

  // An addend's gradient is a copy, which is a combine of no choices.
  CombineParams copy = forward;
  copy.top_k = 0;
  copy.addends[0] = d_out.data;
  for (size_t index = 2; index < outputs.size(); ++index) {
    copy.out = outputs[index].data;
    call.launch(copy);
  }
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_combine_v2)
    .Inputs({"x", "slots", "weights", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_GRAD_OP(pf_combine_v2)
    .Inputs({"x", "slots", "weights", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("weights")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine_gradient)
    .SetInferShapeFn(pf::infer_combine_gradient<0>)
    .SetInferDtypeFn(pf::infer_combine_gradient<0>);

// Paddle gives an optional input no gradient, so each number of addends has an op of its own.
PD_BUILD_STATIC_OP(pf_combine_add)
    .Inputs({"x", "slots", "weights", "addend", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_GRAD_OP(pf_combine_add)
    .Inputs({"x", "slots", "weights", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("weights"), paddle::Grad("addend")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine_gradient)
    .SetInferShapeFn(pf::infer_combine_gradient<1>)
    .SetInferDtypeFn(pf::infer_combine_gradient<1>);

PD_BUILD_STATIC_OP(pf_combine_add_pair)
    .Inputs({"x", "slots", "weights", "addend", "second_addend", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_GRAD_OP(pf_combine_add_pair)
    .Inputs({"x", "slots", "weights", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("weights"), paddle::Grad("addend"),
              paddle::Grad("second_addend")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine_gradient)
    .SetInferShapeFn(pf::infer_combine_gradient<2>)
    .SetInferDtypeFn(pf::infer_combine_gradient<2>);
