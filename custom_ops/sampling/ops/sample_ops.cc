// The ops from logits: sample and sampling_probs.
#include "binding/register.h"
#include "sampling/ops/drawing.h"
#include "sampling/ops/reports.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

Scores read_scores(const Call& call) {
  Scores scores = read_logits(call, "logits");
  read_shards(call, scores);
  read_changes(call, scores);
  return scores;
}

OutputSpecs infer_sample(const Arguments& args) {
  check_draw_options(args);
  const Shape tokens{args["logits"].shape[0]};
  OutputSpecs specs{{tokens, DType::kInt64}, {tokens, DType::kBool}};
  describe_logprobs(args, tokens, specs);
  describe_kept_and_entropy(args, tokens, specs);
  return specs;
}

void run_sample(Call& call) {
  DrawParams params{.scores = read_scores(call)};
  const bool replays = read_draw_options(call, params);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.token_ids = outputs[0].as<int64_t>();
  params.valid = outputs[1].as<bool>();
  point_kept_and_entropy_at(call, point_logprobs_at(outputs.data() + 2, params), params);
  draw_rows(call, params, ScratchNeeds::of(params, replays));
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

// Saved programs fix the outputs of that op, and these are more.
PD_BUILD_STATIC_OP(pf_sample_with_reports)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"drawn_ids", "valid", "logprobs", "ranks", "top_ids", "top_logprobs", "kept_ids",
              "kept_counts", "kept_log_mass", "entropy"})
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
