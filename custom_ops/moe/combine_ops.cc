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
  params.zero_padding = call.flag("zero_padding", true);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

OutputSpecs infer_combine_gradient(const Arguments& args) {
  return {{args["x"].shape, args["x"].dtype}, {args["weights"].shape, args["weights"].dtype}};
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
    .SetInferShapeFn(pf::infer_combine_gradient)
    .SetInferDtypeFn(pf::infer_combine_gradient);
