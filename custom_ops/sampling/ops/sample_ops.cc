// The ops from logits: sample and sampling_probs.
#include "binding/register.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

Scores read_scores(const Call& call) {
  Scores scores = read_logits(call, "logits");
  read_changes(call, scores);
  return scores;
}

OutputSpecs infer_sample(const Arguments& args) {
  check_draw_options(args);
  const Shape tokens{args["logits"].shape[0]};
  OutputSpecs specs{{tokens, DType::kInt64}, {tokens, DType::kBool}};
  describe_report(args, tokens, specs);
  return specs;
}

void run_sample(Call& call) {
  DrawParams params{.scores = read_scores(call)};
  const ScratchNeeds needs = read_draw_options(call, params);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.token_ids = outputs[0].as<int64_t>();
  params.valid = outputs[1].as<bool>();
  point_report_at(outputs, params);
  reserve_scratch(call, params.scores, needs);
  call.launch(params);
}

OutputSpecs infer_probs(const Arguments& args) { return {{args["logits"].shape, DType::kFloat}}; }

void run_probs(Call& call) {
  FilterParams params{.scores = read_scores(call)};
  params.filters = read_filters(call, params.scores);
  params.out = call.allocate_outputs()[0].as<float>();
  reserve_scratch(call, params.scores, {.summaries = true});
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_sample_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"drawn_ids", "valid", "logprobs", "ranks", "top_ids", "top_logprobs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sample)
    .SetInferShapeFn(pf::infer_sample)
    .SetInferDtypeFn(pf::infer_sample);

PD_BUILD_STATIC_OP(pf_sampling_probs_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"probs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_probs)
    .SetInferShapeFn(pf::infer_probs)
    .SetInferDtypeFn(pf::infer_probs);
