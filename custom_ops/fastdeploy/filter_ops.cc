// FastDeploy's filters on probabilities.
#include "binding/register.h"
#include "sampling/ops/readers.h"

namespace pf {
namespace {

OutputSpecs infer_filter(const Arguments& args) { return {{args["probs"].shape, DType::kFloat}}; }

void run_filter(Call& call) {
  FilterParams params{.scores = read_probs(call, "probs")};
  params.filters = {.min_p = {per_row_reals(call, params.scores, "min_p")},
                    .top_k = {per_row_integers(call, params.scores, "top_k")},
                    .greedy_top_1 = false};
  params.out = call.allocate_outputs()[0].as<float>();
  reserve_scratch(call, params.scores, {.summaries = true});
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_top_k_renorm_probs_v2)
    .Inputs({"probs", "top_k", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_filter)
    .SetInferShapeFn(pf::infer_filter)
    .SetInferDtypeFn(pf::infer_filter);

PD_BUILD_STATIC_OP(pf_min_p_sampling_v2)
    .Inputs({"probs", "min_p", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_filter)
    .SetInferShapeFn(pf::infer_filter)
    .SetInferDtypeFn(pf::infer_filter);
