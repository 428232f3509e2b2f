// The ops of a Sampler. They run only eagerly, so no saved program fixes them or their state.
#include "binding/register.h"
#include "common/zeros.h"
#include "sampling/core/request_admission.h"
#include "sampling/core/request_step.h"
#include "sampling/ops/drawing.h"
#include "sampling/ops/positions.h"
#include "sampling/ops/reports.h"
#include "sampling/ops/sample_options.h"

namespace pf {
namespace {

// A child's offsets are this far from its siblings', which no output is long enough to reach.
constexpr int64_t kChildStride = int64_t{1} << 32;

int64_t integer_in(const Arguments& args, std::string_view name, int64_t least, int64_t most) {
  const int64_t value = args.integer(name);
  args.require(least <= value && value <= most, name, " must be in [", least, ", ", most, "], got ",
               value);
  return value;
}

OutputSpecs infer_new(const Arguments& args) {
  integer_in(args, "max_length", 1, kMaxListWidth);
  const RequestTable table{.vocab = static_cast<int>(integer_in(args, "vocab_size", 1, kMaxVocab))};
  return {{{integer_in(args, "max_requests", 1, 1 << 20), table.slot_bytes()}, DType::kUint8}};
}

void run_new(Call& call) {
  const Array states = call.allocate_outputs()[0];
  call.launch(ZerosParams{states.data, states.shape.numel()});
}

RequestTable read_table(const Call& call) {
  const Array& states = call.updated("states");
  const RequestTable table{states.as<char>(), static_cast<int>(states.shape[0]),
                           static_cast<int>(integer_in(call, "vocab_size", 1, kMaxVocab))};
  require_shape(call, states, {table.num_slots, table.slot_bytes()});
  return table;
}

RequestState* read_slot(const Call& call, const RequestTable& table) {
  call.require(!call.is_capturing(), "a CUDA graph cannot capture this; call it between replays");
  return table[integer_in(call, "slot", 0, table.num_slots - 1)];
}

// The options that are numbers.
RequestHeader read_header(const Call& call, const RequestTable& table) {
  constexpr Name kRepetition = "repetition_penalty", kFrequency = "frequency_penalty",
                 kPresence = "presence_penalty";
  for (const Name name : std::initializer_list<Name>{"temperature", "top_p", "min_p", "top_k",
                                                     kRepetition, kFrequency, kPresence}) {
    if (!call.is_number(name)) call.refuse_kind(name, name == "top_k" ? "an integer" : "a number");
  }
  const Filters filters = read_filters(call, {});
  Edits penalties;
  read_penalty_strengths(call, {}, penalties, {kRepetition, kFrequency, kPresence});
  RequestHeader header{};
  header.is_taken = true;
  header.seed = call.wrapped("seed");
  header.first_offset = kChildStride * integer_in(call, "child", 0, INT32_MAX);
  header.temperature = filters.temperature.scalar;
  header.top_p = filters.top_p.scalar;
  header.min_p = filters.min_p.scalar;
  header.top_k = clamp<int64_t>(filters.top_k.scalar, 0, table.vocab + 1);
  header.repetition = penalties.repetition.scalar;
  header.frequency = penalties.frequency.scalar;
  header.presence = penalties.presence.scalar;
  header.penalizes = header.repetition != 1 || header.frequency != 0 || header.presence != 0;
  return header;
}

void read_lengths(const Call& call, RequestHeader& header) {
  const int64_t max_length = integer_in(call, "max_length", 1, kMaxListWidth);
  const int64_t prompt = call.list("prompt_ids").size(), output = call.list("output_ids").size();
  call.require(prompt + output < max_length, "a prompt of ", prompt, " and an output of ", output,
               " tokens leave no room under a max_length of ", max_length);
  const int64_t most = call.has("max_tokens") ? call.integer("max_tokens") : INT64_MAX;
  call.require(most > output, "max_tokens must be at least ", output + 1, ", got ", most);
  header.generated = output;
  header.max_tokens = min(most, max_length - prompt);
  const int64_t least = call.integer("min_tokens");
  call.require(0 <= least && least <= most, "min_tokens must be between 0 and max_tokens, got ",
               least);
  header.min_tokens = min(least, max_length);
}

const IntegerList& read_ids(const Call& call, Name name, int vocab) {
  const IntegerList& ids = call.list(name);
  for (const int64_t id : ids)
    call.require(0 <= id && id < vocab, name, " must hold ids in [0, ", vocab, "), got ", id);
  return ids;
}

// A bad word of one id is a plain ban, and takes none of the room for sequences.
struct Sequences {
  IntegerList bans, starts = {0}, ids;

  // Returns how many it added.
  int append(const IntegerList& joined, const IntegerList& lengths, bool are_bad_words) {
    const size_t before = starts.size();
    auto next = joined.begin();
    for (const int64_t length : lengths) {
      IntegerList& to = are_bad_words && length == 1 ? bans : ids;
      to.insert(to.end(), next, next + length);
      if (&to == &ids) starts.push_back(ids.size());
      next += length;
    }
    return starts.size() - before;
  }
};

// Joins the lists in the order of `EnterListsParams::List`.
std::vector<int32_t> read_lists(const Call& call, EnterListsParams& params) {
  RequestHeader& header = params.header;
  const auto ids = [&](Name name) -> auto& { return read_ids(call, name, params.table.vocab); };
  Sequences sequences;
  header.num_bad_words = sequences.append(ids("bad_words_ids"), call.list("word_lengths"), true);
  header.num_stop_sequences =
      sequences.append(ids("stop_sequences"), call.list("stop_lengths"), false);
  call.require(sequences.ids.size() <= kMaxSequenceIds,
               "bad_words_ids and stop_sequences may hold ", kMaxSequenceIds,
               " ids together, besides bad words of one id, got ", sequences.ids.size());

  const IntegerList none, &prompt = ids("prompt_ids"), &allowed = ids("allowed_token_ids"),
                          &biased = ids("logit_bias");
  header.restricts = !allowed.empty();
  header.always_edits = header.penalizes || header.restricts || !biased.empty() ||
                        !sequences.bans.empty() || header.num_bad_words;

  std::vector<int32_t> entries;
  int* end = params.ends;
  for (const IntegerList* list : std::initializer_list<const IntegerList*>{
           header.repetition == 1 ? &none : &prompt, &ids("output_ids"), &ids("stop_token_ids"),
           &sequences.bans, &allowed, &biased, &sequences.starts, &sequences.ids}) {
    entries.insert(entries.end(), list->begin(), list->end());
    *end++ = entries.size();
  }
  const IntegerList& bits = call.list("bias_bits");
  entries.insert(entries.end(), bits.begin(), bits.end());
  return entries;
}

void run_add(Call& call) {
  EnterListsParams params{.table = read_table(call)};
  params.state = read_slot(call, params.table);
  params.header = read_header(call, params.table);
  read_lengths(call, params.header);
  const std::vector<int32_t> entries = read_lists(call, params);
  params.entries = call.upload(entries);
  call.launch(ClearSlotParams{params.table, params.state, params.header});
  call.launch(params);
}

void run_remove(Call& call) {
  call.launch(ZerosParams{read_slot(call, read_table(call)), sizeof(RequestHeader)});
}

Integers read_slots(Call& call, int64_t num_requests) {
  call.require<TypeError>(call.has("slots"), "slots must be a tensor or a list, got None");
  const bool is_tensor = call.is_tensor("slots");
  const Shape shape =
      is_tensor ? call["slots"].shape : Shape{static_cast<int64_t>(call.list("slots").size())};
  call.require(is_column(shape) && shape[0] == num_requests, "slots must have shape [",
               num_requests, "], got ", shape);
  if (is_tensor) return integers(call, call["slots"]);
  call.require(!call.is_capturing(), "a CUDA graph needs slots in a tensor");
  return {call.upload(call.list("slots")), DType::kInt64};
}

// The scan copies each request's options to where the draw reads them.
void lay_out_options(RequestBatch& batch, DrawParams& draw, ScratchLayout& layout) {
  const auto carve = [&](auto*& values, auto& option) {
    layout.carve(values, true, draw.scores.num_requests);
    option.rows.data = values;
  };
  carve(batch.temperatures, draw.filters.temperature);
  carve(batch.top_ps, draw.filters.top_p);
  carve(batch.min_ps, draw.filters.min_p);
  carve(batch.top_ks, draw.filters.top_k);
  carve(batch.seeds, draw.seeds.seed);
  carve(batch.offsets, draw.seeds.offset);
}

OutputSpecs infer_step(const Arguments& args) {
  check_draw_options(args);
  return describe_positions(args, args[args.has("draft_ids") ? "draft_ids" : "logits"].shape[0],
                            {DType::kInt64});
}

void run_step(Call& call) {
  VerifyParams params = read_positions(call);
  DrawParams& draw = params.draw;
  Scores& scores = draw.scores;
  RequestBatch batch{.table = read_table(call), .drafts = params.drafts};
  call.require(scores.width >= batch.table.vocab, "logits must have at least ", batch.table.vocab,
               " columns", call.has("shards") ? " over all ranks" : "", ", got ", scores.width);
  scores.vocab = batch.table.vocab;
  scores.requests = &batch;
  read_row_bitmask(call, scores);
  draw.seeds.minus_one_is_unseeded = false;
  read_reports(call, draw);
  read_draft_probs(call, params);
  batch.slots = read_slots(call, scores.num_requests);

  const std::vector<Array> outputs = call.allocate_outputs();
  point_kept_and_entropy_at(call, point_logprobs_at(outputs.data() + 4, draw), draw);
  draw_positions(call, params, ScratchNeeds::of(draw),
                 [&](ScratchLayout& layout) { lay_out_options(batch, draw, layout); });
  call.launch(AdvanceParams{{.verify = params,
                             .rules = batch,
                             .num_outputs = static_cast<uint32_t>(scores.num_requests),
                             .token_ids = outputs[0].as<int64_t>(),
                             .lengths = mutable_integers(outputs[1]),
                             .valid = outputs[2].as<bool>()},
                            outputs[3].as<int64_t>()});
}

}  // namespace
}  // namespace pf

// Its input only says where the states are to lie.
PD_BUILD_STATIC_OP(pf_new_requests)
    .Inputs({"beside", pf::kOptionTensors})
    .Outputs({"states"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_new)
    .SetInferShapeFn(pf::infer_new)
    .SetInferDtypeFn(pf::infer_new);

PD_BUILD_STATIC_OP(pf_add_request)
    .Inputs({"states", pf::kOptionTensors})
    .Outputs({"states_out"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"states", "states_out"}})
    .SetKernelFn(pf::run_add);

PD_BUILD_STATIC_OP(pf_remove_request)
    .Inputs({"states", pf::kOptionTensors})
    .Outputs({"states_out"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"states", "states_out"}})
    .SetKernelFn(pf::run_remove);

PD_BUILD_STATIC_OP(pf_step_requests)
    .Inputs({"states", "logits", pf::kOptionTensors})
    .Outputs({"states_out", "emitted_ids", "lengths", "valid", "finished", "logprobs", "ranks",
              "top_ids", "top_logprobs", "kept_ids", "kept_counts", "kept_log_mass", "entropy"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"states", "states_out"}})
    .SetKernelFn(pf::run_step)
    .SetInferShapeFn(pf::infer_step)
    .SetInferDtypeFn(pf::infer_step);
