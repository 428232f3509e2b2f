// The routing ops.
#include "moe/route_ops.h"

#include "binding/register.h"
#include "moe/sum_routers.h"

namespace pf {
namespace {

int read_num_routers(const Call& call) {
  const Shape& shape = call["logits"].shape;
  const int64_t count = call.integer("num_routers", 1);
  call.require(0 < count && count <= kMaxExperts, "num_routers must be in [1, ", kMaxExperts,
               "], got ", count);
  call.require(count == 1 || shape[-1] % count == 0,
               "num_routers must divide the last axis of logits, got ", count, " and shape ",
               shape);
  return count;
}

SumRoutersParams sum_of(const RouteParams& params, int num_routers, float* sums) {
  return {.routers = {.logits = params.logits,
                      .num_tokens = params.num_tokens * num_routers,
                      .num_experts = params.num_experts,
                      .scoring = params.scoring,
                      .renormalize = false},
          .num_routers = num_routers,
          .sums = sums};
}

OutputSpecs infer_route(const Arguments& args) { return choice_specs(args, args["logits"]); }

void run_route(Call& call) {
  RouteParams params = read_routing(call, "expert_ids");
  sum_routers(call, params);
  launch_route(call, params);
}

OutputSpecs infer_route_gradient(const Arguments& args) {
  return {{args["logits"].shape, args["logits"].dtype}};
}

void run_route_gradient(Call& call) {
  RouteParams params = read_routing(call, "ids");
  call.require(!params.expert_scale, "this form of expert_scale has no gradient");
  require_dtype(call, call["weights@GRAD"], DType::kFloat);
  require_shape(call, call["weights@GRAD"], call["weights"].shape);
  params.weights = call["weights"].as<float>();
  params.d_weights = call["weights@GRAD"].as<float>();
  params.d_logits = mutable_reals(call.allocate_outputs()[0]);
  const int num_routers = read_num_routers(call);
  if (num_routers == 1) return call.launch(params);

  SumRoutersParams spread =
      sum_of(params, num_routers, call.scratch<float>(params.num_tokens * params.num_experts));
  spread.routers.d_logits = std::exchange(params.d_logits, {spread.sums});
  sum_routers(call, params);
  call.launch(params);
  call.launch(spread);
}

}  // namespace

RouteParams read_routing(const Call& call, Name ids_name) {
  const Array &logits = call["logits"], &mask = call["token_mask"], &ids = call[ids_name],
              &scale = call["expert_scale"];
  RouteParams params =
      read_route(call, logits,
                 call.choice<Scoring>("scoring", {{"softmax", Scoring::kSoftmax},
                                                  {"sigmoid", Scoring::kSigmoid},
                                                  {"sqrt_softplus", Scoring::kSqrtSoftplus}}),
                 read_num_routers(call));
  params.group_score = call.choice<GroupScore>(
      "group_score", {{"top2_sum", GroupScore::kTopTwoSum}, {"max", GroupScore::kMax}});

  require_dtype(call, mask, DType::kBool);
  if (!(mask.shape == logits.shape.leading()) && !(mask.shape == Shape{params.num_tokens, 1}))
    require_shape(call, mask, {params.num_tokens});
  params.token_mask = mask.as<uint8_t>();

  if (!(ids.shape == logits.shape.with(-1, params.top_k)))
    require_shape(call, ids, {params.num_tokens, params.top_k});
  params.given_ids = expert_ids(call, ids);

  require_dtype(call, scale, DType::kFloat);
  require_shape(call, scale, {params.num_experts});
  params.expert_scale = scale.as<float>();
  return params;
}

void sum_routers(Call& call, RouteParams& params) {
  const int num_routers = read_num_routers(call);
  if (num_routers == 1) return;
  float* sums = call.scratch<float>(params.num_tokens * params.num_experts);
  call.launch(sum_of(params, num_routers, sums));
  params.logits = {sums};
  params.scoring = Scoring::kSummed;
}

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
