// The routing ops.
#include "binding/register.h"
#include "moe/readers.h"

namespace pf {
namespace {

RouteParams read_all_options(const Call& call) {
  const Array &logits = call["logits"], &mask = call["token_mask"];
  RouteParams params =
      read_route(call, logits,
                 call.choice<Scoring>("scoring", {{"softmax", Scoring::kSoftmax},
                                                  {"sigmoid", Scoring::kSigmoid},
                                                  {"sqrt_softplus", Scoring::kSqrtSoftplus}}));
  params.group_score = call.choice<GroupScore>(
      "group_score", {{"top2_sum", GroupScore::kTopTwoSum}, {"max", GroupScore::kMax}});

  require_dtype(call, mask, DType::kBool);
  if (!(mask.shape == logits.shape.leading()) && !(mask.shape == Shape{params.num_tokens, 1}))
    require_shape(call, mask, {params.num_tokens});
  params.token_mask = mask.as<uint8_t>();
  return params;
}

OutputSpecs infer_route(const Arguments& args) { return choice_specs(args, args["logits"]); }

void run_route(Call& call) {
  const Array &logits = call["logits"], &ids = call["expert_ids"];
  RouteParams params = read_all_options(call);
  if (!(ids.shape == logits.shape.with(-1, params.top_k)))
    require_shape(call, ids, {params.num_tokens, params.top_k});
  params.given_ids = expert_ids(call, ids);
  launch_route(call, params);
}

OutputSpecs infer_route_gradient(const Arguments& args) {
  return {{args["logits"].shape, args["logits"].dtype}};
}

void run_route_gradient(Call& call) {
  RouteParams params = read_all_options(call);
  require_dtype(call, call["weights@GRAD"], DType::kFloat);
  require_shape(call, call["weights@GRAD"], call["weights"].shape);
  params.given_ids = expert_ids(call, call["ids"]);
  params.weights = call["weights"].as<float>();
  params.d_weights = call["weights@GRAD"].as<float>();
  params.d_logits = mutable_reals(call.allocate_outputs()[0]);
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_route_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"weights", "ids"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_route)
    .SetInferShapeFn(pf::infer_route)
    .SetInferDtypeFn(pf::infer_route);

PD_BUILD_STATIC_GRAD_OP(pf_route_v2)
    .Inputs({"logits", "weights", "ids", paddle::Grad("weights"), pf::kOptionTensors})
    .Outputs({paddle::Grad("logits")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_route_gradient)
    .SetInferShapeFn(pf::infer_route_gradient)
    .SetInferDtypeFn(pf::infer_route_gradient);
