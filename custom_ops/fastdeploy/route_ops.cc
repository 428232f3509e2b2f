// FastDeploy's routers, and its choice among redundant experts.
#include "binding/register.h"
#include "moe/readers.h"

namespace pf {
namespace {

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
  OutputSpecs specs = choice_specs(args, args["logits"]);
  specs.push_back({args["logits"].shape, DType::kFloat});
  return specs;
}

void run_moe_scores(Call& call) {
  RouteParams params = read_route(call, call["logits"], Scoring::kSigmoid);
  params.clears_hopeless_rows = call.flag("as_grouped_topk");
  launch_route(call, params);
}

// FastDeploy keeps a running sum of the loads, and each expert's number of copies in a table.
OutputSpecs infer_counted(const Arguments& args) {
  return {{args["expert_ids"].shape, DType::kInt64}};
}

void run_counted(Call& call) {
  ReplicaParams params = read_replicas(call);
  const Array &loads = call["loads"], &lengths = call["lengths"];
  require_dtype(call, loads, DType::kInt32);
  for (const Array* table : {&loads, &lengths}) {
    if (!(table->shape == Shape{params.num_experts, 1}))
      require_shape(call, *table, {params.num_experts});
  }
  params.lengths = integers(call, lengths);
  params.loads = loads.as<int32_t>();
  params.adds_to_loads = true;
  params.ids = call.allocate_outputs()[0].as<int64_t>();
  call.launch(params);
}

}  // namespace
}  // namespace pf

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

PD_BUILD_STATIC_OP(pf_choose_and_count_replicas)
    .Inputs({"loads", "expert_ids", "replicas", "lengths", pf::kOptionTensors})
    .Outputs({"loads_out", "ids"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"loads", "loads_out"}})
    .SetKernelFn(pf::run_counted)
    .SetInferShapeFn(pf::infer_counted)
    .SetInferDtypeFn(pf::infer_counted);
