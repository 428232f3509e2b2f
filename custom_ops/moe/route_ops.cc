// The routing ops.
#include "binding/checks.h"
#include "binding/register.h"
#include "moe/route.h"

namespace pf {
namespace {

RouteParams read_route(const Call& call, const Array& logits, Scoring scoring) {
  require_float(call, logits);
  const int64_t experts = logits.shape[-1], top_k = call.integer("top_k");
  const int64_t groups = call.integer("n_group"), top_groups = call.integer("topk_group");
  call.require(0 < experts && experts <= kMaxExperts, "the last axis of ", logits.name,
               " must hold 1 to ", kMaxExperts, " experts, got shape ", logits.shape);
  call.require(groups > 0 && experts % groups == 0, "n_group must divide the ", experts,
               " experts, got ", groups);
  call.require(0 < top_groups && top_groups <= groups, "topk_group must be in [1, ", groups,
               "], got ", top_groups);
  call.require(0 < top_k && top_k <= experts / groups * top_groups, "top_k must be in [1, ",
               experts / groups * top_groups, "], got ", top_k);
  call.require(isfinite(call.real("routed_scale")), "routed_scale must be finite");

  const Array& bias = call["bias"];
  call.require(!bias || bias.shape == Shape{experts} || bias.shape == Shape{1, experts},
               "bias must have shape [", experts, "], got ", bias.shape);
  return {reals(call, logits),
          logits.shape.leading().numel(),
          static_cast<int>(experts),
          static_cast<int>(top_k),
          static_cast<int>(groups),
          static_cast<int>(top_groups),
          scoring,
          reals(call, bias),
          call.flag("renormalize"),
          call.real("routed_scale")};
}

Scoring read_scoring(const Call& call) {
  const std::string& name = call.text("scoring");
  call.require(name == "softmax" || name == "sigmoid",
               "scoring must be 'softmax' or 'sigmoid', got '", name, "'");
  return name == "softmax" ? Scoring::kSoftmax : Scoring::kSigmoid;
}

// Leading axes are flattened into tokens.
OutputSpecs choice_specs(const Arguments& args, const Array& logits) {
  const Shape shape{logits.shape.leading().numel(), args.integer("top_k")};
  return {{shape, DType::kFloat}, {shape, DType::kInt64}};
}

void launch_route(Call& call, RouteParams params) {
  const std::vector<Array> outputs = call.allocate_outputs();
  params.weights = outputs[0].as<float>();
  params.ids = outputs[1].as<int64_t>();
  if (outputs.size() > 2) params.dense_weights = outputs[2].as<float>();
  call.launch(params);
}

OutputSpecs infer_route(const Arguments& args) { return choice_specs(args, args["logits"]); }

void run_route(Call& call) {
  RouteParams params = read_route(call, call["logits"], read_scoring(call));
  require_shape(call, call["expert_ids"], {params.num_tokens, params.top_k});
  params.given_ids = integers(call, call["expert_ids"]);
  launch_route(call, params);
}

OutputSpecs infer_route_gradient(const Arguments& args) {
  return {{args["logits"].shape, args["logits"].dtype}};
}

void run_route_gradient(Call& call) {
  RouteParams params = read_route(call, call["logits"], read_scoring(call));
  require_dtype(call, call["weights@GRAD"], DType::kFloat);
  require_shape(call, call["weights@GRAD"], call["weights"].shape);
  params.given_ids = integers(call, call["ids"]);
  params.weights = call["weights"].as<float>();
  params.d_weights = call["weights@GRAD"].as<float>();
  params.d_logits = {call.allocate_outputs()[0].data, call["logits"].dtype};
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
  launch_route(call, read_route(call, call["logits"], Scoring::kSigmoid));
}

const std::vector<std::string> kGroupAttributes = {"top_k: int64_t", "n_group: int64_t",
                                                   "topk_group: int64_t", "renormalize: bool",
                                                   "routed_scale: float"};

const std::vector<std::string> kRouteAttributes = {"top_k: int64_t",      "n_group: int64_t",
                                                   "topk_group: int64_t", "renormalize: bool",
                                                   "routed_scale: float", "scoring: std::string"};

const Op kRoute{"route",          {"logits", "bias@OPTIONAL", "expert_ids@OPTIONAL"},
                kRouteAttributes, {"weights", "ids"},
                infer_route,      run_route};

const Op kRouteGradient{"route",
                        {"logits", "weights", "ids", "weights@GRAD"},
                        kRouteAttributes,
                        {"logits@GRAD"},
                        infer_route_gradient,
                        run_route_gradient};

const Op kNoaux{"noaux_tc",       {"scores", "scores_with_bias"},
                kGroupAttributes, {"scores_out", "weights", "ids"},
                infer_noaux,      run_noaux,
                "scores"};

const Op kMoeScores{"get_moe_scores", {"logits", "bias@OPTIONAL"},
                    kGroupAttributes, {"weights", "ids", "scores"},
                    infer_moe_scores, run_moe_scores};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(route, pf::kRoute);
PF_REGISTER_GRADIENT(route, pf::kRouteGradient);
PF_REGISTER_OP(noaux_tc, pf::kNoaux);
PF_REGISTER_OP(moe_scores, pf::kMoeScores);
