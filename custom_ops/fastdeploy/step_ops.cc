// The whole steps of FastDeploy's two samplers, in the layouts of its server. They run only
// eagerly, so no saved program fixes their outputs.
#include "binding/register.h"
#include "fastdeploy/logprob_table.h"
#include "fastdeploy/packed_rows.h"
#include "fastdeploy/server_buffers.h"
#include "fastdeploy/server_options.h"
#include "sampling/ops/drawing.h"
#include "sampling/ops/reports.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

// With `vocab_size`, these are the head's own logits, and stand for their cast to float32.
Scores read_step_logits(const Call& call) {
  Scores scores = read_logits(call, "logits");
  if (!call.has("vocab_size")) require_dtype(call, call["logits"], DType::kFloat);
  read_shards(call, scores);
  read_vocab_size(call, scores);
  return scores;
}

// The server's seeds are never negative, and it advances them itself. A bad word is still drawn if
// a grammar allows nothing else.
void read_draw(const Call& call, DrawParams& params) {
  Scores& scores = params.scores;
  scores.edits.banned_score_bits = bit_cast<uint32_t>(kLowestLogit);
  scores.edits.held_eos_score = kLowestLogit;
  call.require<TypeError>(call.has("seed"), "seed must be a paddle.Tensor, got None");
  params.seeds = {.seed = {per_row_integers(call, scores, "seed")}, .minus_one_is_unseeded = false};
  params.filters = {.temperature = {per_row_reals(call, scores, "temperatures"), 1},
                    .top_p = {per_row_reals(call, scores, "top_p"), 1},
                    .min_p = {per_row_reals(call, scores, "min_p")},
                    .top_k = {per_row_integers(call, scores, "top_k")},
                    .nucleus = read_nucleus(call),
                    .absolute_top_p = true};
  read_reports(call, params);
  if (params.entropy_mode != Report::kNothing) params.entropy_mode = Report::kProcessedLogprobs;
}

OutputSpecs infer_step(const Arguments& args) {
  const int64_t rows = args["logits"].shape[0];
  OutputSpecs specs{{{rows, 1}, DType::kInt64}};
  if (args.has("num_logprobs")) describe_table(args, rows, DType::kFloat, specs);
  describe_kept_and_entropy(args, {rows}, specs);
  return specs;
}

// `only_check` lets the caller learn of a refusal before it does what cannot be done twice.
void run_step(Call& call) {
  DrawParams params{.scores = read_step_logits(call)};
  params.scores.edits = read_server_edits(call, params.scores);
  read_draw(call, params);
  if (call.flag("only_check")) return;

  const std::vector<Array> outputs = call.allocate_outputs();
  params.token_ids = outputs[0].as<int64_t>();
  point_kept_and_entropy_at(call, point_table_at(outputs.data() + 1, params), params);
  draw_rows(call, params, ScratchNeeds::of(params));
}

const bool* flags(const Call& call, int64_t count, std::string_view name) {
  const Array& on = per_row_tensor(call, count, name);
  require_dtype(call, on, DType::kBool);
  return on.as<bool>();
}

ServerBuffers read_buffers(const Call& call, const Scores& scores) {
  for (const char* name : {"stop_flags", "is_block_step", "seq_lens_encoder", "reasoning_status",
                           "cur_dec_lens", "max_dec_len", "accept_num"})
    call.require<TypeError>(call.has(name), name, " must be a paddle.Tensor, got None");
  return {.stopped = flags(call, scores.num_requests, "stop_flags"),
          .blocked = flags(call, scores.num_requests, "is_block_step"),
          .prompt_left = per_row_integers(call, scores, "seq_lens_encoder"),
          .reasoning = per_row_integers(call, scores, "reasoning_status"),
          .steps = per_row_integers(call, scores, "cur_dec_lens"),
          .max_steps = per_row_integers(call, scores, "max_dec_len"),
          .refuses_all = call.flag("reject_all")};
}

// Column 0 of `draft_tokens` is the last token that was emitted.
IdLists read_drafts(const Call& call, const Scores& scores) {
  const Array& tokens = call["draft_tokens"];
  require_shape(call, tokens, call["accept_tokens"].shape);
  IdLists drafts = id_lists(call, scores, tokens);
  drafts.ids.data = tokens.as<char>() + size_of(tokens.dtype);
  --drafts.width;
  return drafts;
}

// The logprobs are those of the emitted tokens alone, one request after another, in a table of
// `table_rows`. Kept sets and entropies go by position.
OutputSpecs infer_speculative_step(const Arguments& args) {
  OutputSpecs specs;
  if (args.has("num_logprobs"))
    describe_table(args, args.integer("table_rows"), DType::kFloat, specs);
  describe_kept_and_entropy(
      args, {args["seq_lens_this_time"].shape[0], args["accept_tokens"].shape[1]}, specs);
  return specs;
}

TableStartsParams read_table_starts(const Call& call, const Scores& scores) {
  const Array& starts = call.updated("table_starts");
  const int64_t num_rows = call.integer("table_rows");
  call.require<TypeError>(bool{starts}, "table_starts must be a paddle.Tensor, got None");
  require_dtype(call, per_row_tensor(call, scores.num_requests + 1, "table_starts"), DType::kInt32);
  call.require(0 <= num_rows && num_rows <= INT32_MAX, "table_rows must be in [0, 2^31), got ",
               num_rows);
  return {.num_requests = static_cast<int>(scores.num_requests),
          .num_rows = static_cast<uint32_t>(num_rows),
          .lengths = integers(call, call["accept_num"]),
          .starts = starts.as<int32_t>()};
}

void run_speculative_step(Call& call) {
  constexpr int64_t kMaxSlots = 1 << 20;
  const Array &accepted = call["accept_tokens"], &counts = call.updated("accept_num");
  const int64_t slots = accepted.shape[0], each = accepted.shape[1];
  require_dtype(call, accepted, DType::kInt64);
  call.require(accepted.shape.rank() == 2 && 0 < slots && slots <= kMaxSlots && 0 < each &&
                   each <= kMaxDrafts + 1,
               "accept_tokens must have shape [N, n + 1], got ", accepted.shape);

  VerifyParams params{.draw = {.scores = read_step_logits(call)}};
  Scores& scores = params.draw.scores;
  scores.num_requests = per_row_tensor(call, 0, "seq_lens_this_time").shape[0];
  call.require(
      0 <= scores.num_requests && scores.num_requests <= slots && scores.num_rows <= slots * each,
      "the batch must fit accept_tokens, of shape ", accepted.shape);
  scores.slots.per_request = each;
  scores.edits = read_speculative_edits(call, scores);
  read_draw(call, params.draw);
  if (call.flag("greedy")) params.draw.filters.top_k = {.scalar = 1};

  params.drafts = read_drafts(call, scores);
  call.require(params.draw.report != Report::kRawLogprobs, "logprobs_mode must not be 'raw'");
  call.require(scores.edits.eos.width > 0, "eos_token_id must hold an id");
  params.row_starts = integers(call, per_row_tensor(call, scores.num_requests + 1, "row_starts"));
  ServerBuffers server = read_buffers(call, scores);
  if ((server.seed_step = call.integer("seed_step"))) {
    require_dtype(call, call.updated("seed"), DType::kInt64);
    server.seeds = call["seed"].as<int64_t>();
  }
  integers(call, per_row_tensor(call, slots, "accept_num"));
  const TableStartsParams table =
      params.draw.reports() ? read_table_starts(call, scores) : TableStartsParams{};

  const std::vector<Array> outputs = call.allocate_outputs();
  DrawParams report = params.draw;
  point_kept_and_entropy_at(call, point_table_at(outputs.data(), report), params.draw);
  params.draw.reports_later = report.reports();
  params.draw.report = Report::kNothing;
  params.draw.num_top = 0;
  draw_positions(call, params, ScratchNeeds::of(params.draw));

  // The server expects a token of every request that runs.
  call.launch(EmitParams<ServerBuffers>{.verify = params,
                                        .stop_ids = scores.edits.eos,
                                        .rules = server,
                                        .emits_placeholder = true,
                                        .num_outputs = static_cast<uint32_t>(slots),
                                        .token_ids = accepted.as<int64_t>(),
                                        .lengths = mutable_integers(counts)});
  if (!report.reports()) return;

  // An emitted token is not always the drawn one, since the length limit forces a stop id.
  report.scores = scores;
  report.given_tokens = integers(call, accepted);
  report.report_starts = table.starts;
  call.launch(table);
  call.launch(ReportParams{report});
}

OutputSpecs infer_candidates(const Arguments& args) {
  const Array& probs = args["probs"];
  const Shape table{probs.shape[0], clamp<int64_t>(args.integer("candidates_len"), 0, kMaxVocab)};
  return {{table, probs.dtype}, {table, DType::kInt64}, {{probs.shape[0]}, DType::kInt32}};
}

void run_candidates(Call& call) {
  DrawParams best{.scores = read_logits(call, "probs"), .report = Report::kInputs};
  Scores& scores = best.scores;
  const int64_t count = call.integer("candidates_len");
  call.require(0 < count && count <= scores.vocab, "candidates_len must be in [1, ", scores.vocab,
               "], got ", count);
  const Array& top_p = per_row_tensor(call, 0, "top_p");
  CandidateCutParams cut{.num_rows = scores.num_rows,
                         .width = static_cast<int>(count),
                         .map = read_row_map(call, scores.num_rows, top_p.shape[0]),
                         .top_p = reals(call, top_p)};

  // An entry past the last request can only be a padding offset, which upstream's own test passes
  // to every release. Such an offset is 0, or else nearly max_seq_len at the least.
  cut.map.least_old = min(cut.map.least_old, top_p.shape[0]);
  call.require(call.has("old_layout") ||
                   cut.map.max_length > top_p.shape[0] + min<int64_t>(scores.num_rows, 16),
               "max_seq_len is too small to tell the layout of row_map, got ", cut.map.max_length);

  const std::vector<Array> outputs = call.allocate_outputs();
  best.top_stride = best.num_top = count;
  best.top_values = cut.scores = mutable_reals(outputs[0]);
  best.top_ids = cut.ids = outputs[1].as<int64_t>();
  cut.lengths = outputs[2].as<int32_t>();
  reserve_scratch(call, scores, {.summaries = true});
  call.launch(best);
  call.launch(cut);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_sampler_step)
    .Inputs({"logits", pf::kOptionTensors})
    .Outputs({"sampled_token_ids", "logprob_token_ids", "logprobs", "ranks", "kept_ids",
              "kept_counts", "kept_log_mass", "entropy"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_step)
    .SetInferShapeFn(pf::infer_step)
    .SetInferDtypeFn(pf::infer_step);

PD_BUILD_STATIC_OP(pf_speculative_step)
    .Inputs({"accept_tokens", "logits", "draft_tokens", "row_starts", pf::kOptionTensors})
    .Outputs({"accept_tokens_out", "logprob_token_ids", "logprobs", "ranks", "kept_ids",
              "kept_counts", "kept_log_mass", "entropy"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"accept_tokens", "accept_tokens_out"}})
    .SetKernelFn(pf::run_speculative_step)
    .SetInferShapeFn(pf::infer_speculative_step)
    .SetInferDtypeFn(pf::infer_speculative_step);

PD_BUILD_STATIC_OP(pf_top_p_candidates)
    .Inputs({"probs", "top_p", "row_map", pf::kOptionTensors})
    .Outputs({"scores", "ids", "lens"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_candidates)
    .SetInferShapeFn(pf::infer_candidates)
    .SetInferDtypeFn(pf::infer_candidates);
