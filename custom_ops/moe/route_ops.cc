// The routing ops.
#include "binding/register.h"
#include "moe/readers.h"

namespace pf {
namespace {

// With the options that FastDeploy's routers lack.
RouteParams read_native_route(const Call& call) {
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

// Leading axes are flattened into tokens.
OutputSpecs choice_specs(const Arguments& args, const Array& logits) {
  const Shape shape{logits.shape.leading().numel(), args.integer("top_k")};
  return {{shape, DType::kFloat}, {shape, DType::kInt64}};
}

void launch_route(Call& call, RouteParams params) {
  const std::vector<Array> outputs = call.allocate_outputs();
  params.weights = outputs[0].as<float>();
  params.ids = mutable_integers(outputs[1]);
  if (outputs.size() > 2) params.dense_weights = outputs[2].as<float>();
  call.launch(params);
}

OutputSpecs infer_route(const Arguments& args) { return choice_specs(args, args["logits"]); }

void run_route(Call& call) {
  const Array &logits = call["logits"], &ids = call["expert_ids"];
  RouteParams params = read_native_route(call);
  if (!(ids.shape == logits.shape.with(-1, params.top_k)))
    require_shape(call, ids, {params.num_tokens, params.top_k});
  params.given_ids = expert_ids(call, ids);
  launch_route(call, params);
}

OutputSpecs infer_route_gradient(const Arguments& args) {
  return {{args["logits"].shape, args["logits"].dtype}};
}

void run_route_gradient(Call& call) {
  RouteParams params = read_native_route(call);
  require_dtype(call, call["weights@GRAD"], DType::kFloat);
  require_shape(call, call["weights@GRAD"], call["weights"].shape);
  params.given_ids = expert_ids(call, call["ids"]);
  params.weights = call["weights"].as<float>();
  params.d_weights = call["weights@GRAD"].as<float>();
  params.d_logits = mutable_reals(call.allocate_outputs()[0]);
  call.launch(params);
}

OutputSpecs infer_noaux(const Arguments& args) { return choice_specs(args, args["scores"]); }

void run_noaux(Call& call) {
  const Array &scores = call["scores"], &biased = call["scores_with_bias"];
  require_dtype(call, scores, DType::kFloat);
  require_shape(call, biased, scores.shape);
  RouteParams params = read_route(call, scores, Scoring::kGiven);
  params.bias = reals(call, biased);
  params.dense_weights = scores.as<float>();
  launch_route(call, params);
}

OutputSpecs infer_moe_scores(const Arguments& args) {
  OutputSpecs specs = infer_route(args);
  specs.push_back({args["logits"].shape, DType::kFloat});
  return specs;
}

void run_moe_scores(Call& call) {
  RouteParams params = read_route(call, call["logits"], Scoring::kSigmoid);
  params.clears_hopeless_rows = call.flag("as_grouped_topk");
  launch_route(call, params);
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

PD_BUILD_STATIC_OP(pf_noaux_tc_v2)
    .Inputs({"scores", "scores_with_bias", pf::kOptionTensors})
    .Outputs({"scores_out", "weights", "ids"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"scores", "scores_out"}})
    .SetKernelFn(pf::run_noaux)
    .SetInferShapeFn(pf::infer_noaux)
    .SetInferDtypeFn(pf::infer_noaux);

PD_BUILD_STATIC_OP(pf_get_moe_scores)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"weights", "ids", "scores"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_moe_scores)
    .SetInferShapeFn(pf::infer_moe_scores)
    .SetInferDtypeFn(pf::infer_moe_scores);
