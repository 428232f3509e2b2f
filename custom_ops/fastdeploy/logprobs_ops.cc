// FastDeploy's logprob helpers.
#include "binding/register.h"
#include "fastdeploy/logprob_options.h"
#include "fastdeploy/logprob_table.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

LogprobOptionsParams read_logprob_options(const Call& call, int64_t num_rows) {
  // With several rows a request, upstream counts the requests by their lengths.
  const Array &accepted = call["accept_num"], &this_time = call["seq_lens_this_time"];
  const int64_t num_requests = !accepted ? num_rows : (this_time ? this_time : accepted).shape[0];
  const auto column = [&](std::string_view name) -> const Array& {
    return per_row_tensor(call, num_requests, name);
  };
  const auto switches = [&](std::string_view name) {
    const Array& on = column(name);
    return NarrowIntegers{on.dtype == DType::kBool ? Integers{on.data, on.dtype}
                                                   : integers(call, on)};
  };
  call.require(call.has("temp_scaled_logprobs") <= call.has("temperature"),
               "temp_scaled_logprobs needs a temperature");
  call.require(call.has("top_p_normalized_logprobs") <= call.has("top_p"),
               "top_p_normalized_logprobs needs top_p");
  return {.num_rows = num_rows,
          .num_requests = num_requests,
          .rows_per_request = integers(call, column("accept_num")),
          .temperature_on = switches("temp_scaled_logprobs"),
          .top_p_on = switches("top_p_normalized_logprobs"),
          .temperature = reals(call, column("temperature")),
          .top_p = reals(call, column("top_p")),
          .lengths = {integers(call, column("seq_lens_this_time")),
                      integers(call, column("seq_lens_encoder")),
                      integers(call, column("seq_lens_decoder"))}};
}

OutputSpecs infer_logprobs(const Arguments& args) {
  return {{args["logits"].shape, DType::kFloat}};
}

void run_logprobs(Call& call) {
  FilterParams params{.scores = read_logits(call, "logits"),
                      .filters = {.nucleus = Nucleus::kInclusive},
                      .logarithm = true};
  read_vocab_size(call, params.scores);
  LogprobOptionsParams options = read_logprob_options(call, params.scores.num_rows);
  if (call.flag("only_check")) return;
  params.out = call.allocate_outputs()[0].as<float>();
  if (options.temperature_on || options.top_p_on) {
    options.row_temperature = call.scratch<float>(options.num_rows);
    options.row_top_p = call.scratch<float>(options.num_rows);
    call.launch(options);
    params.filters.temperature.rows = {options.row_temperature};
    params.filters.top_p.rows = {options.row_top_p};
  }
  reserve_scratch(call, params.scores, {.summaries = true});
  call.launch(params);
}

OutputSpecs infer_gather(const Arguments& args) {
  const Array& logprobs = args["logprobs"];
  OutputSpecs specs;
  describe_table(args, logprobs.shape[0], logprobs.dtype, specs);
  return specs;
}

float lowest_finite(DType dtype) {
  if (dtype == DType::kHalf) return -65504.0f;
  return dtype == DType::kBFloat16 ? -0x1.fep127f : -kLargestFloat;
}

void run_gather(Call& call) {
  DrawParams params{.scores = read_logits(call, "logprobs"), .report = Report::kInputs};
  Scores& scores = params.scores;
  const int64_t count = max<int64_t>(call.integer("num_logprobs"), 0);
  call.require(count <= scores.vocab, "num_logprobs must be at most ", scores.vocab, ", got ",
               count);
  params.given_tokens = per_row_integers(call, scores, "token_ids");

  const std::vector<Array> outputs = call.allocate_outputs();
  if (scores.num_rows == 0) return;
  point_table_at(outputs.data(), params);
  reserve_scratch(call, scores, {.summaries = true});

  call.launch(RewriteParams{
      .scores = scores, .floor = lowest_finite(scores.dtype), .num_listed = scores.num_rows});
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_compute_logprobs_v2)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"logprobs"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_logprobs)
    .SetInferShapeFn(pf::infer_logprobs)
    .SetInferDtypeFn(pf::infer_logprobs);

PD_BUILD_STATIC_OP(pf_gather_logprobs_v2)
    .Inputs({"logprobs", "token_ids", pf::kOptionTensors})
    .Outputs({"logprobs_out", "ids", "values", "ranks"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"logprobs", "logprobs_out"}})
    .SetKernelFn(pf::run_gather)
    .SetInferShapeFn(pf::infer_gather)
    .SetInferDtypeFn(pf::infer_gather);
