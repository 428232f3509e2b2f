#include "sampling/ops/reports.h"

#include "binding/call.h"

namespace pf {

void read_reports(const Call& call, DrawParams& params) {
  const Scores& scores = params.scores;
  Report mode = call.choice<Report>("logprobs_mode", {{"raw", Report::kRawLogprobs},
                                                      {"processed", Report::kProcessedLogprobs},
                                                      {"filtered", Report::kFilteredLogprobs}});

  // With nothing between raw and processed, one summary serves both.
  const RealOption& temperature = params.filters.temperature;
  if (mode == Report::kRawLogprobs && !temperature.rows && temperature.scalar == 1 &&
      !scores.bitmask && !scores.requests && !scores.edits.max_edits(scores.vocab))
    mode = Report::kProcessedLogprobs;

  if (call.flag("return_entropy")) params.entropy_mode = mode;
  if (call.has("max_kept")) params.kept.width = call.integer("max_kept");
  if (!call.has("num_logprobs")) return;
  const int64_t count = call.integer("num_logprobs");
  call.require(0 <= count && count <= scores.vocab, "num_logprobs must be in [0, ", scores.vocab,
               "], got ", count);
  params.top_stride = params.num_top = count;
  params.report = mode;
}

void describe_logprobs(const Arguments& args, const Shape& tokens, OutputSpecs& specs) {
  if (!args.has("num_logprobs")) return;
  const int64_t count = args.integer("num_logprobs");
  args.require(count >= 0, "num_logprobs must not be negative, got ", count);
  const Shape top = tokens.followed_by(count);
  specs.insert(specs.end(), {{tokens, DType::kFloat},
                             {tokens, DType::kInt64},
                             {top, DType::kInt64},
                             {top, DType::kFloat}});
}

void describe_kept_and_entropy(const Arguments& args, const Shape& tokens, OutputSpecs& specs) {
  if (args.has("max_kept")) {
    const int64_t width = args.integer("max_kept");
    args.require(0 <= width && width <= kMaxVocab, "max_kept must be in [0, ", kMaxVocab, "], got ",
                 width);
    specs.insert(specs.end(), {{tokens.followed_by(width), DType::kInt64},
                               {tokens, DType::kInt64},
                               {tokens, DType::kFloat}});
  }
  if (args.flag("return_entropy")) specs.push_back({tokens, DType::kFloat});
}

const Array* point_logprobs_at(const Array* next, DrawParams& params) {
  if (!params.reports()) return next;
  params.values = mutable_reals(next[0]);
  params.ranks = next[1].as<int64_t>();
  params.top_ids = next[2].as<int64_t>();
  params.top_values = mutable_reals(next[3]);
  return next + 4;
}

void point_kept_and_entropy_at(const Call& call, const Array* next, DrawParams& params) {
  if (call.has("max_kept")) {
    params.kept.ids = next[0].as<int64_t>();
    params.kept.counts = next[1].as<int64_t>();
    params.kept.log_masses = next[2].as<float>();
    next += 3;
  }
  if (params.entropy_mode != Report::kNothing) params.entropy = next->as<float>();
}

}  // namespace pf
