// The op that routes, quantises and dispatches. It has no gradient, and runs only eagerly.
#include "binding/register.h"
#include "moe/dispatch_ops.h"
#include "moe/route_ops.h"
#include "quant/scheme.h"

namespace pf {
namespace {

// Scales go into tiles only with the rows that they belong to.
Scheme scheme_of_tokens(const Arguments& args) {
  Scheme scheme = read_scheme(args);
  if (scheme.layout == ScaleLayout::kSwizzled) scheme.layout = ScaleLayout::kRowMajor;
  return scheme;
}

Array array_of(Name name, const OutputSpec& spec) {
  const bool has_strides = spec.strides.rank();
  return {.name = name,
          .present = true,
          .shape = spec.shape,
          .dtype = spec.dtype,
          .row_stride = has_strides ? spec.strides[0] : spec.shape[1],
          .column_stride = has_strides ? spec.strides[1] : 1};
}

// With no data in what the other parts compute.
DispatchInputs inputs_of(const Arguments& args) {
  const int64_t routers = max<int64_t>(args.integer("num_routers", 1), 1);
  DispatchInputs inputs{.x = args["x"],
                        .ids = array_of("expert_ids", choice_specs(args, args["logits"])[1]),
                        .num_experts = args.has("num_experts")
                                           ? args.integer("num_experts")
                                           : args["logits"].shape[-1] / routers};
  if (!args.has("format")) return inputs;
  const OutputSpecs quantized =
      describe_quantized(args, read_identity(args), scheme_of_tokens(args));
  inputs.x = array_of("x", quantized[0]);
  inputs.scale = array_of("x_scale", quantized[1]);
  return inputs;
}

DispatchTables tables_of(const Arguments& args) {
  return {args.flag("return_row_experts"), args.flag("return_ends")};
}

OutputSpecs infer_route_and_dispatch(const Arguments& args) {
  OutputSpecs specs = describe_dispatch(args, inputs_of(args), tables_of(args));
  for (const OutputSpec& spec : choice_specs(args, args["logits"])) specs.push_back(spec);
  return specs;
}

// Points the inputs at scratch for the quantiser's results.
QuantizeParams read_token_quantizer(Call& call, DispatchInputs& inputs) {
  const Gating identity = read_identity(call);
  const Scheme scheme = scheme_of_tokens(call);
  QuantizeParams params = read_quantize(call, identity, scheme);
  read_global_scale(call, params.rows, params.quantizer);
  const OutputSpec scales = describe_quantized(call, identity, scheme)[1];
  const int64_t code_bytes = round_up(inputs.x.shape.numel(), kVectorBytes);
  char* scratch = call.scratch<char>(code_bytes +
                                     stored_rows(scales) * scales.shape[1] * size_of(scales.dtype));
  params.out = inputs.x.data = scratch;
  inputs.scale.data = scratch + code_bytes;
  place_scales(scheme, scales, inputs.scale.data, params);
  return params;
}

void run_route_and_dispatch(Call& call) {
  RouteAndDispatchParams params{.route = read_routing(call, "expert_ids")};
  const Array& x = call["x"];
  require_rank(call, x, 2);
  call.require(x.shape[0] == params.route.num_tokens,
               "x and logits must have the same tokens, got shapes ", x.shape, " and ",
               call["logits"].shape);
  DispatchInputs inputs = inputs_of(call);
  if (call.has("format")) {
    params.quantize = read_token_quantizer(call, inputs);
  } else {
    for (const Name name : {"scale_layout", "global_scale"})
      call.require(!call.has(name), name, " needs a format");
  }
  params.dispatch = read_sorted_dispatch(call, inputs);

  const std::vector<Array> outputs = call.allocate_outputs();
  point_dispatch_at(call, inputs, tables_of(call), outputs, params.dispatch);
  params.route.weights = outputs.end()[-2].as<float>();
  params.route.ids = mutable_integers(outputs.back());
  params.dispatch.placement.expert_ids.data = outputs.back().data;
  sum_routers(call, params.route);
  launch_route_and_dispatch(call, params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_route_and_dispatch)
    .Inputs({"x", "logits", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "row_experts", "ends", "rows_scale",
              "weights", "ids"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_route_and_dispatch)
    .SetInferShapeFn(pf::infer_route_and_dispatch)
    .SetInferDtypeFn(pf::infer_route_and_dispatch);
