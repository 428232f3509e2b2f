// The op that scores given tokens, and its gradient.
#include "binding/register.h"
#include "sampling/core/token_logprobs.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

// A tensor has a value for each row, or for each index of the first axes, such as each sequence.
void read_temperature(const Call& call, const Shape& rows, GivenTokens& given) {
  if (!call.is_tensor("temperature")) {
    given.temperature = read_temperature(call, given.logits);
    return;
  }
  const Array& values = call["temperature"];
  Shape axes = values.shape;
  while (axes.rank() && axes[-1] == 1) axes = axes.leading();
  call.require(axes == rows.slice(0, axes.rank()), "temperature must have shape ", rows,
               ", or that of its first axes, got ", values.shape);
  given.temperature = {reals(call, values), 1};
  given.logits.slots.per_request = rows.slice(axes.rank(), rows.rank()).numel();
}

GivenTokens read_given(const Call& call) {
  const Array &logits = call.rows("logits"), &ids = call["token_ids"], &kept = call["kept_ids"];
  call.require(logits.shape.rank() > 0, "logits must have shape [..., V], got ", logits.shape);
  GivenTokens given{.logits = as_scores(call, logits), .ids = integers(call, ids)};
  read_vocab_size(call, given.logits);
  call.require(given.logits.num_rows <= INT32_MAX, "logits must hold under 2^31 rows, got shape ",
               logits.shape);

  const Shape rows = logits.shape.leading();
  const auto is_list = [&](const Shape& shape) {
    return shape.rank() > 0 && shape.leading() == rows && shape[-1] <= kMaxVocab;
  };
  call.require(ids.shape == rows || is_list(ids.shape), "for logits of shape ", logits.shape,
               ", token_ids must have shape ", rows, ", or one more axis of at most ", kMaxVocab,
               ", got ", ids.shape);
  given.per_row = ids.shape == rows ? 1 : ids.shape[-1];
  if (kept) {
    call.require(is_list(kept.shape) && kept.shape[-1] > 0, "for logits of shape ", logits.shape,
                 ", kept_ids must have shape ", rows, " and one more axis of 1 to ", kMaxVocab,
                 ", got ", kept.shape);
    given.kept = {integers(call, kept), kept.shape[-1], static_cast<int>(kept.shape[-1])};
  }
  read_temperature(call, rows, given);
  return given;
}

int read_num_top(const Call& call, const Scores& logits) {
  const int64_t count = call.integer("num_top");
  call.require(0 <= count && count <= logits.vocab, "num_top must be in [0, ", logits.vocab,
               "], got ", count);
  return count;
}

OutputSpecs infer_token_logprobs(const Arguments& args) {
  const Shape &ids = args["token_ids"].shape, rows = args["logits"].shape.leading();
  const Shape top = rows.followed_by(max<int64_t>(args.integer("num_top"), 0));
  return {
      {ids, DType::kFloat},  {ids, DType::kInt64},
      {rows, DType::kFloat}, {top, DType::kInt64},
      {top, DType::kFloat},  {rows.followed_by(sizeof(SavedSums) / sizeof(float)), DType::kFloat}};
}

void run_token_logprobs(Call& call) {
  TokenLogprobsParams params{.given = read_given(call)};
  const GivenTokens& given = params.given;
  const int num_top = read_num_top(call, given.logits);
  const std::vector<Array> outputs = call.allocate_outputs();
  params.logprobs = outputs[0].as<float>();
  params.ranks = outputs[1].as<int64_t>();
  params.entropy = outputs[2].as<float>();
  params.saved = outputs[5].as<SavedSums>();

  KeptTable& table = params.table;
  Scores& summed = params.summed = given.logits;
  if (given.kept.width) {
    table.width = round_up(max(min(given.kept.width, summed.vocab), num_top), 4);
    table.ids = call.scratch<int32_t>(summed.num_rows * table.width);
    summed.data = table.logits = call.scratch<float>(summed.num_rows * table.width);
    summed.dtype = DType::kFloat;
    summed.row_stride = summed.width = summed.vocab = table.width;
  }
  reserve_scratch(call, summed, {.summaries = true, .moments = true, .row_kernels = num_top > 0});
  call.launch(params);
  if (!num_top) return;

  int64_t* top_ids = outputs[3].as<int64_t>();
  call.launch(ReportParams{{.scores = summed,
                            .filters = {.temperature = given.temperature},
                            .report = Report::kProcessedLogprobs,
                            .num_top = num_top,
                            .top_values = mutable_reals(outputs[4]),
                            .top_ids = top_ids,
                            .top_stride = num_top}});
  if (table.width) call.launch(NameColumnsParams{table, summed.num_rows, num_top, top_ids});
}

OutputSpecs infer_gradient(const Arguments& args) {
  return {{args["logits"].shape, args["logits"].dtype}};
}

void run_gradient(Call& call) {
  TokenLogprobsGradientParams params{.given = read_given(call)};
  const Scores& logits = params.given.logits;
  read_num_top(call, logits);
  const OutputSpecs forward = infer_token_logprobs(call);
  const auto floats = [&](std::string_view name, int output) {
    require_dtype(call, call[name], DType::kFloat);
    require_shape(call, call[name], forward[output].shape);
    return call[name].as<float>();
  };
  params.logprobs = floats("logprobs", 0);
  params.d_logprobs = floats("logprobs@GRAD", 0);
  params.d_entropy = floats("entropy@GRAD", 2);
  params.saved = reinterpret_cast<const SavedSums*>(floats("sums", 5));
  params.d_logits = mutable_reals(call.allocate_outputs()[0]);
  params.rows = call.scratch<RowGradient>(logits.num_rows);
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_token_logprobs)
    .Inputs({"logits", "token_ids", pf::kOptionTensors})
    .Outputs({"logprobs", "ranks", "entropy", "top_ids", "top_logprobs", "sums"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_token_logprobs)
    .SetInferShapeFn(pf::infer_token_logprobs)
    .SetInferDtypeFn(pf::infer_token_logprobs);

PD_BUILD_STATIC_GRAD_OP(pf_token_logprobs)
    .Inputs({"logits", "token_ids", "logprobs", "sums", paddle::Grad("logprobs"),
             paddle::Grad("entropy"), pf::kOptionTensors})
    .Outputs({paddle::Grad("logits")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_gradient)
    .SetInferShapeFn(pf::infer_gradient)
    .SetInferDtypeFn(pf::infer_gradient);
