// The combine ops of FastDeploy's CUTLASS and DeepGEMM layers.
#include "binding/register.h"
#include "fastdeploy/list_rows.h"
#include "moe/readers.h"

namespace pf {
namespace {

// With more, a launch that lists each token's rows costs less than every warp's walk of the map.
constexpr int kMaxUnlistedExperts = 32;

CombineParams read_biased_rows(const Call& call) {
  const Array &x = call["x"], &bias = call["bias"];
  require_float(call, x);
  require_rank(call, call["slots"], 2);
  CombineParams params = read_combined_rows(call, x);
  require_dtype(call, bias, x.dtype);
  call.require(!bias || (bias.shape.rank() > 1 && bias.shape[-1] == params.width), bias.name,
               " must have shape [E, ", params.width, "], got ", bias.shape);
  params.bias = {.rows = bias.data, .num_rows = bias ? bias.shape.leading().numel() : 0};
  params.num_tokens = call["slots"].shape[1];
  params.top_k = call["slots"].shape[0];
  call.require(call["slots"].shape[0] <= kMaxExperts, Name("slots"), " may have ", kMaxExperts,
               " rows, got shape ", call["slots"].shape);
  return params;
}

OutputSpecs infer_reduce(const Arguments& args) {
  return {{{args["slots"].shape[1], args["x"].shape[-1]}, args["x"].dtype}};
}

void run_reduce(Call& call) {
  CombineParams params = read_biased_rows(call);
  for (const char* name : {"weights", "expert_ids"})
    require_shape(call, call[name], {params.num_tokens, params.top_k});
  params.slots = integers(call, call["slots"]);
  params.slots_by_choice = true;
  params.weights = reals(call, call["weights"]);
  params.bias.experts = integers(call, call["expert_ids"]);
  params.bias.is_weighted = true;
  params.normalizes = call.flag("norm_topk_prob");
  params.factor = call.real("routed_scaling_factor", 1);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

void run_ep_combine(Call& call) {
  CombineParams params = read_biased_rows(call);
  const Array& weights = call["weights"];
  call.require(weights.shape.numel() >= params.num_rows && params.num_rows <= INT32_MAX,
               weights.name, " must hold a value for each row of ", Name("x"), ", got shape ",
               weights.shape);
  require_shape(call, call["top_k_indices"], {params.num_tokens, params.top_k});
  const int64_t cells = params.num_tokens * params.top_k;
  params.slots = integers(call, call["slots"]);
  params.weights = reals(call, weights);
  params.slots_by_choice = params.weights_by_row = true;
  params.out = call.allocate_outputs()[0].data;
  if (!params.out) return;
  if (params.top_k <= kMaxUnlistedExperts) return call.launch(params);

  ListRowsParams list{.mapped = params};
  list.lengths = call.scratch<int32_t>(params.num_tokens + 3 * cells);
  list.rows = list.lengths + params.num_tokens;
  list.experts = list.rows + cells;
  list.weights = reinterpret_cast<float*>(list.experts + cells);
  call.launch(list);
  params.slots_by_choice = params.weights_by_row = false;
  params.lengths = list.lengths;
  params.slots = {list.rows, DType::kInt32};
  params.bias.experts = {list.experts, DType::kInt32};
  params.weights = {list.weights};
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_moe_expert_reduce)
    .Inputs({"x", "slots", "weights", "expert_ids", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_reduce)
    .SetInferShapeFn(pf::infer_reduce)
    .SetInferDtypeFn(pf::infer_reduce);

PD_BUILD_STATIC_OP(pf_ep_moe_expert_combine)
    .Inputs({"x", "slots", "weights", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_ep_combine)
    .SetInferShapeFn(pf::infer_reduce)
    .SetInferDtypeFn(pf::infer_reduce);
