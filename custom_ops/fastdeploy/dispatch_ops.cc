// The dispatch ops of FastDeploy's CUTLASS and DeepGEMM layers. Each is a layout of our own
// kernels.
#include <algorithm>

#include "binding/register.h"
#include "fastdeploy/rooms.h"
#include "fastdeploy/token_quantizer.h"
#include "moe/readers.h"
#include "quant/scale_specs.h"

namespace pf {
namespace {

constexpr int kGemmRows = 128;  // DeepGEMM's experts start at multiples of this

enum class RowCoding { kCopied, kInt8ByExpert, kFp8ByExpert, kFp8ByToken };

RowCoding read_coding(const Arguments& args) {
  const RowCoding coding =
      args.choice<RowCoding>("moe_quant_type", {{"w16a16", RowCoding::kCopied},
                                                {"weight_only_int8", RowCoding::kCopied},
                                                {"weight_only_int4", RowCoding::kCopied},
                                                {"w4w2", RowCoding::kCopied},
                                                {"w4a8", RowCoding::kInt8ByExpert},
                                                {"w4afp8", RowCoding::kFp8ByExpert}});
  if (coding == RowCoding::kFp8ByExpert && !args.has("in_scale")) return RowCoding::kFp8ByToken;
  args.require(args.has("in_scale") == (coding != RowCoding::kCopied),
               "w4a8 needs an input scale, and only w4afp8 may have one too, got ",
               args.text("moe_quant_type"));
  return coding;
}

OutputSpec coded_rows(const Array& x, RowCoding coding, int64_t rows) {
  return {{rows, x.shape[-1]},
          coding == RowCoding::kCopied         ? x.dtype
          : coding == RowCoding::kInt8ByExpert ? DType::kInt8
                                               : DType::kFp8};
}

OutputSpec dequant_scales(RowCoding coding, int64_t rows) {
  return {{coding == RowCoding::kFp8ByToken ? rows : 1}, DType::kFloat};
}

DispatchParams read_coded_dispatch(const Call& call, RowCoding coding, const Placement& placement) {
  const Array &x = call["input"], &in_scale = call["in_scale"];
  require_float(call, x);
  DispatchParams params = read_dispatch(call, x, placement);
  if (!in_scale) return params;
  require_dtype(call, in_scale, DType::kFloat);
  call.require(in_scale.shape.numel() == placement.num_experts, in_scale.name,
               " must hold a value for each expert, got shape ", in_scale.shape);
  call.require(size_of(x.dtype) == 2 && x.shape[-1] % 8 == 0 && is_aligned(x.data, kVectorBytes),
               "to be scaled, input must be 16-bit and aligned, with rows of a multiple of 8");
  params.scaling = {in_scale.as<float>(), x.dtype, coding == RowCoding::kInt8ByExpert};
  return params;
}

// A scale for each token is the same for all its rows, so the tokens are quantised first, by what
// this returns.
QuantizeParams point_coded_rows_at(Call& call, RowCoding coding, const Array& rows,
                                   const Array& scales, DispatchParams& params) {
  const int64_t tokens = params.placement.num_tokens;
  params.out = rows.data;
  if (coding != RowCoding::kFp8ByToken) {
    params.placement.of_experts.zeroed = scales.as<float>();
    return {};
  }
  params.row_bytes = rows.shape[1];
  uint8_t *codes = call.scratch<uint8_t>(tokens * params.row_bytes),
          *ranges = call.scratch<uint8_t>(tokens * sizeof(float));
  QuantizeParams quantize = read_token_quantizer(call, "input", codes, ranges);
  quantize.quantizer.range_code = 440;

  params.x = codes;
  params.scales = {.from = ranges,
                   .from_row_stride = sizeof(float),
                   .count = 1,
                   .to = {.data = scales.as<uint8_t>(), .row_stride = sizeof(float)}};
  return quantize;
}

void launch_coded_dispatch(Call& call, RowCoding coding, DispatchParams params, const Array& rows,
                           const Array& scales) {
  const QuantizeParams quantize = point_coded_rows_at(call, coding, rows, scales, params);
  if (!quantize.is_empty()) call.launch(quantize);
  launch_dispatch(call, params);
}

OutputSpecs infer_expert_dispatch(const Arguments& args) {
  const int64_t tokens = args["input"].shape.leading().numel(), top_k = args.integer("top_k");
  const int64_t slots = Shape{tokens, top_k}.numel();
  const RowCoding coding = read_coding(args);
  return {coded_rows(args["input"], coding, slots),
          {{args["logits"].shape[-1]}, DType::kInt64},
          {{top_k, tokens}, DType::kInt32},
          {{args.has("routed_ids") ? 0 : tokens, top_k}, DType::kFloat},
          {{tokens, top_k}, DType::kInt32},
          {{slots}, DType::kInt32},
          dequant_scales(coding, slots),
          {{1}, DType::kInt64}};
}

// With `routed_ids`, the caller has the choices and their weights, and the logits are not read.
void run_expert_dispatch(Call& call) {
  RouteParams route = read_route(
      call, call["logits"], call.flag("topk_only_mode") ? Scoring::kIdentity : Scoring::kSoftmax);
  route.renormalize = false;
  const Array ids{.name = "topk_idx",
                  .present = true,
                  .shape = {route.num_tokens, route.top_k},
                  .dtype = DType::kInt32};
  const Array& routed = call["routed_ids"];
  require_shape(call, routed, ids.shape);
  const RowCoding coding = read_coding(call);
  DispatchParams params = read_coded_dispatch(
      call, coding, read_placement(call, routed ? routed : ids, route.num_experts));

  const std::vector<Array> outputs = call.allocate_outputs();
  Placement& placement = params.placement;
  placement.of_slots = {.rows = outputs[2].as<int32_t>(), .by_choice = true};
  placement.of_rows.experts = mutable_integers(outputs[5]);
  placement.of_experts = {.ends = mutable_integers(outputs[1]),
                          .largest_count = outputs[7].as<int64_t>()};
  if (routed) {
    placement.of_slots.experts = outputs[4].as<int32_t>();
    return launch_coded_dispatch(call, coding, params, outputs[0], outputs[6]);
  }
  route.weights = outputs[3].as<float>();
  route.ids = mutable_integers(outputs[4]);
  placement.expert_ids.data = outputs[4].data;
  const QuantizeParams quantize = point_coded_rows_at(call, coding, outputs[0], outputs[6], params);
  launch_route_and_dispatch(call, {route, quantize, params});
}

// Under expert parallelism the caller says how many rows each expert has: in the tensor `rooms`, or
// in the list `listed_rooms`.
int64_t num_rooms(const Arguments& args) {
  return args.has("listed_rooms") ? args.list("listed_rooms").size() : args["rooms"].shape[0];
}

Integers upload_rooms(Call& call, int num_experts) {
  const IntegerList& listed = call.list("listed_rooms");
  int32_t* rooms = call.scratch<int32_t>(num_experts);
  for (int first = 0; first < num_experts; first += RoomsFromHost::kMost) {
    RoomsFromHost part{rooms + first, min(num_experts - first, RoomsFromHost::kMost), {}};
    std::copy_n(&listed[first], part.count, part.values);
    call.launch(part);
  }
  return {rooms, DType::kInt32};
}

Placement read_given_rooms(const Call& call, int64_t num_rows) {
  const Array &rooms = call["rooms"], &weights = call["topk_weights"];
  require_rank(call, rooms, 1);
  Placement placement = read_placement(call, call["topk_ids"], num_rooms(call));
  call.require(int64_t{placement.num_tokens} * placement.num_experts <= INT32_MAX,
               "tokens * experts must be under 2^31");
  require_shape(call, weights, call["topk_ids"].shape);
  placement.rooms = integers(call, rooms);
  placement.num_rows = row_count(call, num_rows);
  placement.of_rows.slot_weights = reals(call, weights);
  return placement;
}

// The map, the ends, the rows' weights, the chosen experts, the counts and the rows' experts.
void describe_ep_tables(const Arguments& args, int64_t rows, DType row_expert, OutputSpecs& specs) {
  const int64_t tokens = args["topk_ids"].shape[0], experts = num_rooms(args);
  specs.insert(specs.end(), {{{experts, tokens}, DType::kInt32},
                             {{experts}, DType::kInt64},
                             {{rows}, DType::kFloat},
                             {{tokens, experts}, DType::kInt32},
                             {{experts}, DType::kInt32},
                             {{rows}, row_expert}});
}

void point_ep_tables_at(const Array* tables, Placement& placement) {
  placement.of_slots.rows_by_expert = tables[0].as<int32_t>();
  placement.of_experts.ends = mutable_integers(tables[1]);
  placement.of_rows.weights = tables[2].as<float>();
  placement.of_slots.chosen = tables[3].as<int32_t>();
  placement.of_experts.counts = tables[4].as<int32_t>();
  placement.of_rows.experts = mutable_integers(tables[5]);
}

OutputSpecs infer_ep_dispatch(const Arguments& args) {
  const int64_t rows = args.integer("num_rows");
  const RowCoding coding = read_coding(args);
  OutputSpecs specs{coded_rows(args["input"], coding, rows)};
  describe_ep_tables(args, rows, DType::kInt64, specs);
  specs.push_back(dequant_scales(coding, rows));
  return specs;
}

void run_ep_dispatch(Call& call) {
  for (const int64_t room : call.list("listed_rooms"))
    call.require(0 <= room && room <= INT32_MAX, "each count must be in [0, 2^31), got ", room);
  const RowCoding coding = read_coding(call);
  DispatchParams params =
      read_coded_dispatch(call, coding, read_given_rooms(call, call.integer("num_rows")));
  const std::vector<Array> outputs = call.allocate_outputs();
  params.placement.rooms = upload_rooms(call, params.placement.num_experts);
  point_ep_tables_at(&outputs[1], params.placement);
  launch_coded_dispatch(call, coding, params, outputs[0], outputs[7]);
}

int64_t padded_rows(const Arguments& args) {
  const int64_t given = args.integer("num_rows"), experts = args["rooms"].shape[0];
  if (args.flag("use_in_ep")) return given;
  const int64_t slots = args["topk_ids"].shape.numel();
  return experts < 0 ? Shape::kUnknown
                     : if_known(slots, [=](int64_t) { return slots + (kGemmRows - 1) * experts; });
}

// Packed exponents stay column-major, as DeepGEMM reads them.
ScaleLayout layout_of(const Array& scale) {
  return scale.dtype == DType::kInt32 ? ScaleLayout::kColumnMajor : ScaleLayout::kRowMajor;
}

OutputSpec sent_scales(const Array& scale, int64_t rows) {
  return scale_spec({rows, scale.shape[-1]}, scale.dtype, layout_of(scale));
}

OutputSpecs infer_fp8_dispatch(const Arguments& args) {
  const Array &x = args["input"], &scale = args["scale"];
  const int64_t rows = padded_rows(args);
  OutputSpecs specs{{{rows, x.shape[-1]}, x.dtype},
                    sent_scales(scale, rows),
                    {{args["rooms"].shape[0]}, DType::kInt64}};
  describe_ep_tables(args, rows, DType::kInt32, specs);
  return specs;
}

void run_fp8_dispatch(Call& call) {
  const Array &x = call["input"], &scale = call.view("scale");
  require_rank(call, x, 2);
  DispatchParams params = read_dispatch(call, x, read_given_rooms(call, padded_rows(call)));
  check_scales(call, scale, params.placement.num_tokens);
  require_shape(call, call["counts"], call["rooms"].shape);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  params.scales = route_scales(scale, sent_scales(scale, params.placement.num_rows),
                               layout_of(scale), outputs[1].data);
  params.placement.of_experts.running_counts = outputs[2].as<int64_t>();
  point_ep_tables_at(&outputs[3], params.placement);
  launch_dispatch(call, params);
}

OutputSpecs infer_counts(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts);
  return {{{2 + args.flag("compute_padded_cumsum"), experts}, DType::kInt32}};
}

void run_counts(Call& call) {
  Placement placement = read_placement(call, call["topk_ids"], call.integer("num_experts"));
  const int experts = placement.num_experts;
  placement.align = SmallDivisor(kGemmRows);
  placement.num_rows = row_count(call, aligned_rows(placement.num_slots(), experts, kGemmRows));
  const Array table = call.allocate_outputs()[0];
  placement.of_experts = {.counts = table.as<int32_t>(), .rooms = table.as<int32_t>() + experts};
  if (table.shape[0] > 2)
    placement.of_experts.ends = {table.as<int32_t>() + 2 * experts, DType::kInt32};
  launch_placement(call, placement);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_moe_expert_dispatch)
    .Inputs({"input", "logits", pf::kOptionTensors})
    .Outputs({"rows", "ends", "slots", "weights", "ids", "row_experts", "ranges", "largest_count"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_expert_dispatch)
    .SetInferShapeFn(pf::infer_expert_dispatch)
    .SetInferDtypeFn(pf::infer_expert_dispatch);

PD_BUILD_STATIC_OP(pf_ep_moe_expert_dispatch)
    .Inputs({"input", "topk_ids", "topk_weights", pf::kOptionTensors})
    .Outputs({"rows", "map", "ends", "row_weights", "chosen", "counts", "row_experts", "ranges"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_ep_dispatch)
    .SetInferShapeFn(pf::infer_ep_dispatch)
    .SetInferDtypeFn(pf::infer_ep_dispatch);

PD_BUILD_STATIC_OP(pf_ep_moe_expert_dispatch_fp8)
    .Inputs({"input", "scale", "topk_ids", "topk_weights", "rooms", pf::kOptionTensors})
    .Outputs({"rows", "rows_scale", "running_counts", "map", "ends", "row_weights", "chosen",
              "counts", "row_experts"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_fp8_dispatch)
    .SetInferShapeFn(pf::infer_fp8_dispatch)
    .SetInferDtypeFn(pf::infer_fp8_dispatch);

PD_BUILD_STATIC_OP(pf_count_tokens_per_expert_func)
    .Inputs({"topk_ids", pf::kOptionTensors})
    .Outputs({"counts"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_counts)
    .SetInferShapeFn(pf::infer_counts)
    .SetInferDtypeFn(pf::infer_counts);
