#include "moe/readers.h"

#include "binding/call.h"
#include "quant/scale_specs.h"

namespace pf {
namespace {

constexpr int64_t kMaxRowBytes = 1 << 24;  // so that a batch of rows counts its units in 32 bits
constexpr int64_t kMaxChoices = 1 << 30;   // for one token

void add_scratch(Call& call, Placement& placement) {
  Chunks chunks = Chunks::of(placement.num_tokens, placement.top_k);
  if (!call.runs_kernels() || chunks.count == 1) return;
  chunks.lengths = call.scratch<uint32_t>(chunks.count * (1 + placement.num_experts));
  chunks.counts = chunks.lengths + chunks.count;
  placement.chunks = chunks;
}

void add_scratch(Call& call, DispatchParams& params) {
  add_scratch(call, params.placement);
  if (call.runs_kernels() && params.scatters_many_scales())
    params.placement.of_rows.slots = call.scratch<int32_t>(params.placement.num_rows);
}

}  // namespace

RouteParams read_route(const Call& call, const Array& logits, Scoring scoring, int num_routers) {
  require_float(call, logits);
  const int64_t experts = logits.shape[-1] / num_routers, top_k = call.integer("top_k");
  const int64_t groups = call.integer("n_group", 1), top_groups = call.integer("topk_group", 1);
  call.require(0 < experts && experts <= kMaxExperts, "the last axis of ", logits.name,
               " must hold 1 to ", kMaxExperts, " experts, got shape ", logits.shape);
  call.require(groups > 0 && experts % groups == 0, "n_group must divide the ", experts,
               " experts, got ", groups);
  call.require(0 < top_groups && top_groups <= groups, "topk_group must be in [1, ", groups,
               "], got ", top_groups);
  call.require(0 < top_k && top_k <= experts / groups * top_groups, Name("top_k"),
               " must be in [1, ", experts / groups * top_groups, "], got ", top_k);
  const float routed_scale = call.real("routed_scale", 1);
  call.require(isfinite(routed_scale), Name("routed_scale"), " must be finite, got ", routed_scale);

  const Array& bias = call["bias"];
  call.require(!bias || bias.shape == Shape{experts} || bias.shape == Shape{1, experts}, bias.name,
               " must have shape [", experts, "], got ", bias.shape);
  return {.logits = reals(call, logits),
          .num_tokens = logits.shape.leading().numel(),
          .num_experts = static_cast<int>(experts),
          .top_k = static_cast<int>(top_k),
          .num_groups = static_cast<int>(groups),
          .top_groups = static_cast<int>(top_groups),
          .scoring = scoring,
          .bias = reals(call, bias),
          .renormalize = call.flag("renormalize", true),
          .routed_scale = routed_scale};
}

OutputSpecs choice_specs(const Arguments& args, const Array& logits) {
  const Shape shape{logits.shape.leading().numel(), args.integer("top_k")};
  return {{shape, DType::kFloat}, {shape, DType::kInt64}};
}

void launch_route(Call& call, RouteParams params) {
  const std::vector<Array> outputs = call.allocate_outputs();
  params.weights = outputs[0].as<float>();
  params.ids = mutable_integers(outputs[1]);
  if (outputs.size() > 2) params.dense_weights = outputs[2].as<float>();
  call.launch(params);
}

int expert_count(const Call& call, std::string_view what, int64_t count) {
  call.require(0 < count && count <= kMaxExperts, what, " must be in [1, ", kMaxExperts, "], got ",
               count);
  return count;
}

int row_count(const Call& call, int64_t count) {
  call.require(0 <= count && count <= INT32_MAX, "the result must have under 2^31 rows, got ",
               count);
  return count;
}

void require_choices(const Call& call, const Array& choices) {
  require_rank(call, choices, 2);
  call.require(choices.shape[1] <= kMaxChoices, choices.name, " may hold ", kMaxChoices,
               " choices a token, got shape ", choices.shape);
}

Placement read_placement(const Call& call, const Array& ids, int64_t num_experts) {
  call.require(ids.shape.rank() == 2 && ids.shape[1] > 0, ids.name,
               " must have shape [T, K] with K > 0, got ", ids.shape);
  require_choices(call, ids);
  call.require(ids.shape.numel() <= INT32_MAX, ids.name, " must hold under 2^31 ids, got shape ",
               ids.shape);
  return {.expert_ids = expert_ids(call, ids),
          .num_tokens = static_cast<int>(ids.shape[0]),
          .top_k = static_cast<int>(ids.shape[1]),
          .num_experts = expert_count(call, "num_experts", num_experts),
          .num_rows = static_cast<int>(ids.shape.numel())};
}

// An expert's first slot opens a block, and each `align` further slots can open one more.
int64_t aligned_rows(int64_t num_slots, int64_t num_experts, int64_t align) {
  const int64_t opened = clamp<int64_t>(num_experts, 0, num_slots);
  return if_known(num_slots,
                  [&](int64_t) { return (opened + (num_slots - opened) / align) * align; });
}

DispatchParams read_dispatch(const Call& call, const Array& x, const Placement& placement) {
  call.require<TypeError>(is_float(x.dtype) || (size_of(x.dtype) == 1 && x.dtype >= DType::kUint8),
                          x.name, " must be float32, 16-bit, FP8, int8 or uint8, got ", x.dtype);
  call.require(x.shape.leading().numel() == placement.num_tokens, Name("expert_ids"),
               " must have shape [", x.shape.leading().numel(), ", K], got ",
               Shape{placement.num_tokens, placement.top_k});
  const int64_t row_bytes = x.shape[-1] * size_of(x.dtype);
  call.require(row_bytes <= kMaxRowBytes, "a row of ", x.name, " may hold ", kMaxRowBytes,
               " bytes, got shape ", x.shape);
  return {.placement = placement, .x = x.data, .row_bytes = row_bytes};
}

void check_scales(const Call& call, const Array& scale, int64_t num_tokens) {
  call.require<TypeError>(scale.dtype == DType::kFloat || scale.dtype == DType::kInt32 ||
                              scale.dtype == DType::kUint8 || scale.dtype == DType::kFp8,
                          scale.name, " must be float32, int32, uint8 or FP8, got ", scale.dtype);
  call.require(
      scale.shape.rank() == 2 && scale.shape[0] >= num_tokens && scale.shape[1] <= kMaxRowBytes / 4,
      scale.name, " must have shape [N, S] with N >= ", num_tokens, " and S <= ", kMaxRowBytes / 4,
      ", got ", scale.shape);
}

ScaleRouting route_scales(const Array& scale, const OutputSpec& spec, ScaleLayout layout,
                          void* to) {
  using Unit = ScaleRouting::Unit;
  const int bytes = size_of(scale.dtype), columns = scale.shape[1];
  const bool by_column = layout == ScaleLayout::kColumnMajor;
  const bool makes_words = bytes == 1 && !by_column && scale.column_stride == 1 &&
                           (columns | scale.row_stride) % kScalesPerWord == 0 &&
                           is_aligned(scale.data, kScalesPerWord);
  return {.from = scale.as<uint8_t>(),
          .from_row_stride = scale.row_stride * bytes,
          .from_column_stride = makes_words ? kScalesPerWord : scale.column_stride * bytes,
          .unit = bytes == 4 || makes_words ? Unit::kWord
                  : by_column               ? Unit::kByteInCell
                                            : Unit::kByte,
          .count = makes_words ? columns / kScalesPerWord : columns,
          .to = scale_table(spec, layout, to),
          .layout = layout};
}

void launch_placement(Call& call, Placement placement) {
  add_scratch(call, placement);
  call.launch(placement);
}

void launch_dispatch(Call& call, DispatchParams params) {
  add_scratch(call, params);
  call.launch(params);
}

void launch_route_and_dispatch(Call& call, RouteAndDispatchParams params) {
  add_scratch(call, params.dispatch);
  call.launch(params);
}

ReplicaParams read_replicas(const Call& call) {
  const Array &ids = call["expert_ids"], &table = call["replicas"];
  const Placement choices = read_placement(call, ids, 1);
  call.require(
      table.shape.rank() == 1 || (table.shape.rank() == 2 && table.shape[1] <= kMaxExperts),
      table.name, " must have shape [E] or [E, W] with W <= ", kMaxExperts, ", got ", table.shape);
  call.require(0 < table.shape[0] && table.shape[0] <= kMaxExperts, "the length of ", table.name,
               " must be in [1, ", kMaxExperts, "], got ", table.shape[0]);
  return {.expert_ids = choices.expert_ids,
          .num_slots = choices.num_slots(),
          .num_experts = static_cast<int>(table.shape[0]),
          .top_k = SmallDivisor(ids.shape[1]),
          .table = integers(call, table),
          .width = static_cast<int>(table.shape.rank() == 1 ? 1 : table.shape[1]),
          .steps_by_golden_ratio = call.version() < 3};
}

CombineParams read_combined_rows(const Call& call, const Array& x) {
  // Paddle 2.6 has no FP8 type, and holds those bytes as uint8.
  const bool is_fp8 = x.dtype == DType::kFp8 || (PF_PADDLE_MAJOR < 3 && x.dtype == DType::kUint8);
  call.require<TypeError>(is_fp8 || is_float(x.dtype), x.name,
                          " must be float32, 16-bit or FP8, got ", x.dtype);
  call.require(x.shape.rank() == 2 || x.shape.rank() == 3, x.name,
               " must have shape [R, H] or [E, capacity, H], got ", x.shape);
  call.require(x.shape[-1] <= kMaxRowBytes, "a row of ", x.name, " may hold ", kMaxRowBytes,
               " values, got shape ", x.shape);
  return {.dtype = is_fp8 ? DType::kFp8 : x.dtype,
          .x = x.data,
          .num_rows = x.shape.leading().numel(),
          .width = x.shape[-1]};
}

CombineParams read_combine(const Call& call, const Array& x) {
  const Array &slots = call["slots"], &weights = call["weights"];
  CombineParams params = read_combined_rows(call, x);
  require_choices(call, slots);
  require_float(call, weights);
  require_shape(call, weights, slots.shape);
  params.slots = integers(call, slots);
  params.weights = reals(call, weights);
  params.num_tokens = slots.shape[0];
  params.top_k = slots.shape[1];
  return params;
}

}  // namespace pf
