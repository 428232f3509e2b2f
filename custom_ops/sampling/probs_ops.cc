// Paddle's and FastDeploy's ops on probabilities.
#include "binding/register.h"
#include "sampling/arguments.h"

namespace pf {
namespace {

OutputSpecs infer_top_p(const Arguments& args) {
  const Array& x = args["x"];
  const int64_t rows = x.shape[0], count = args.integer("k");
  return {{{rows, 1}, x.dtype},
          {{rows, 1}, DType::kInt64},
          {{rows, count}, x.dtype},
          {{rows, count}, DType::kInt64}};
}

// One op serves top_p_sampling, rejection_top_p_sampling and FastDeploy's wrapper around them.
void run_top_p(Call& call) {
  const std::string& rule = call.text("rule");
  if (rule == "rejection") call.report_as("rejection_top_p_sampling");
  DrawParams params{read_scores(call, call["x"], true)};
  Scores& scores = params.scores;

  Filters& filters = params.filters;
  filters.top_p = real_option(call, scores, "ps");
  filters.top_k = integer_option(call, scores, "top_k");
  filters.threshold = real_option(call, scores, "threshold");
  filters.nucleus = rule == "truncated"   ? Nucleus::kTruncated
                    : rule == "rejection" ? Nucleus::kWithTies
                                          : Nucleus::kWhole;
  filters.joint = call.flag("joint");
  filters.greedy_top_1 = call.flag("greedy_top_1");

  const int64_t count = call.integer("k");
  call.require(0 <= count && count <= scores.vocab, "k must be in [0, ", scores.vocab, "], got ",
               count);
  read_seeds(call, params, false);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.probs = {outputs[0].data, scores.dtype};
  params.token_ids = outputs[1].as<int64_t>();
  params.report = count ? Report::kInputs : Report::kNothing;
  params.top_stride = params.num_top = count;
  params.top_values = {outputs[2].data, scores.dtype};
  params.top_ids = outputs[3].as<int64_t>();
  reserve_scratch(call, scores);
  call.launch(params);
}

OutputSpecs infer_filter(const Arguments& args) { return {{args["probs"].shape, DType::kFloat}}; }

void run_filter(Call& call) {
  FilterParams params{read_scores(call, call["probs"], true)};
  params.filters.top_k = integer_option(call, params.scores, "top_k");
  params.filters.min_p = real_option(call, params.scores, "min_p");
  params.filters.greedy_top_1 = false;
  params.out = call.allocate_outputs()[0].as<float>();
  reserve_scratch(call, params.scores);
  call.launch(params);
}

const Op kTopP{
    "top_p_sampling",
    {"x", "ps", "top_k@OPTIONAL", "threshold@OPTIONAL", "seed@OPTIONAL", "nonce@OPTIONAL"},
    {"seed_scalar: int64_t", "k: int64_t", "rule: std::string", "joint: bool",
     "greedy_top_1: bool"},
    {"out", "ids", "topk_scores", "topk_ids"},
    infer_top_p,
    run_top_p};

const Op kTopKRenorm{"top_k_renorm_probs", {"probs", "top_k"}, {}, {"out"},
                     infer_filter,         run_filter};

const Op kMinP{"min_p_sampling", {"probs", "min_p"}, {}, {"out"}, infer_filter, run_filter};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(top_p_sampling, pf::kTopP);
PF_REGISTER_OP(top_k_renorm_probs, pf::kTopKRenorm);
PF_REGISTER_OP(min_p_sampling, pf::kMinP);
