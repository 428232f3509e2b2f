// The op that draws from probabilities.
#include "binding/register.h"
#include "sampling/ops/readers.h"

namespace pf {
namespace {

// Paddle's k filters nothing, and counts only with `return_top`.
int64_t read_num_top(const Arguments& args) {
  const int64_t count = args.integer("k");
  return args.flag("return_top") ? count : 0;
}

OutputSpecs infer_top_p(const Arguments& args) {
  const Array& x = args["x"];
  const int64_t rows = x.shape[0], count = read_num_top(args);
  if (!args.flag("return_top")) return {{{rows, 1}, x.dtype}, {{rows, 1}, DType::kInt64}};
  return {{{rows, 1}, x.dtype},
          {{rows, 1}, DType::kInt64},
          {{rows, count}, x.dtype},
          {{rows, count}, DType::kInt64}};
}

void run_top_p(Call& call) {
  DrawParams params{.scores = read_probs(call, "x")};
  Scores& scores = params.scores;
  params.filters = {.top_p = {per_row_reals(call, scores, "ps")},
                    .threshold = {per_row_reals(call, scores, "threshold")},
                    .top_k = {per_row_integers(call, scores, "top_k")},
                    .nucleus = call.choice<Nucleus>("rule", {{"truncated", Nucleus::kTruncated},
                                                             {"non-truncated", Nucleus::kWhole},
                                                             {"rejection", Nucleus::kWithTies}}),
                    .joint = call.flag("joint"),
                    .greedy_top_1 = call.flag("greedy_top_1", true)};

  const int64_t count = read_num_top(call);
  call.require(0 <= count && count <= scores.vocab, "k must be in [0, ", scores.vocab, "], got ",
               count);
  params.seeds = {.seed = {.rows = per_row_integers(call, scores, "topp_seed"),
                           .scalar = call.has("seed") ? call.wrapped("seed") : -1},
                  .minus_one_is_unseeded = false};
  const bool replays = provide_fresh_seed(call, params.seeds);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.probs = mutable_reals(outputs[0]);
  params.token_ids = outputs[1].as<int64_t>();
  if (count) {
    params.report = Report::kInputs;
    params.top_stride = params.num_top = count;
    params.top_values = mutable_reals(outputs[2]);
    params.top_ids = outputs[3].as<int64_t>();
  }
  reserve_scratch(call, scores, ScratchNeeds::of(params, replays));
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_top_p_sampling_v2)
    .Inputs({"x", "ps", pf::kOptionTensors})
    .Outputs({"out", "ids", "topk_scores", "topk_ids"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_top_p)
    .SetInferShapeFn(pf::infer_top_p)
    .SetInferDtypeFn(pf::infer_top_p);
