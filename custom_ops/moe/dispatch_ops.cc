#include "moe/dispatch_ops.h"

#include "binding/register.h"
#include "quant/scale_specs.h"

namespace pf {
namespace {

constexpr int64_t kMaxAlign = 1 << 16;

// A masked GEMM that reads column-major scales stores whole tiles, which must not reach the rows of
// the next expert.
constexpr int64_t kGemmTileRows = 128;

ScaleLayout layout_of_scales(const Arguments& args) {
  return read_scale_layout(args, ScaleLayout::kRowMajor);
}

// -1 for the dropless layout.
int64_t read_capacity(const Arguments& args) {
  if (!args.has("capacity")) return -1;
  const int64_t capacity = args.integer("capacity");
  args.require(capacity >= 0, Name("capacity"), " must not be negative, got ", capacity);
  return args.has("align") || capacity > INT32_MAX ? capacity
                                                   : round_up(capacity, read_align(args));
}

int64_t dropless_rows(const Arguments& args, const Array& ids, int64_t num_experts) {
  return aligned_rows(ids.shape.numel(), num_experts, read_align(args));
}

OutputSpec dispatched_scales(const Arguments& args, const DispatchInputs& inputs) {
  return scale_spec(dispatched_shape(args, inputs, inputs.scale.shape[-1]), inputs.scale.dtype,
                    layout_of_scales(args));
}

void read_room(const Call& call, Placement& placement) {
  const int64_t capacity = read_capacity(call);
  if (capacity < 0) return;
  call.require(capacity <= INT32_MAX / placement.num_experts, Name("num_experts"), " * ",
               Name("capacity"), " must be under 2^31, got ", placement.num_experts, " * ",
               capacity);
  call.require(capacity % read_align(call) == 0, "capacity must be a multiple of align, got ",
               capacity, " and ", read_align(call));
  placement.capacity = capacity;
  placement.num_rows = placement.num_experts * capacity;
}

// A GEMM reads what a layout adds to the rows and columns, so that is cleared.
ScaleRouting read_scales(const Call& call, const DispatchInputs& inputs, const Array& out) {
  const OutputSpec spec = dispatched_scales(call, inputs);
  const Shape shape = dispatched_shape(call, inputs, inputs.scale.shape[1]);
  ScaleRouting routing = route_scales(inputs.scale, spec, layout_of_scales(call), out.data);
  const bool adds = stored_rows(spec) > shape[-2] || spec.shape[-1] > shape[-1];
  if (out.data && (call.flag("zero_padding") || adds))
    routing.cleared_bytes = routing.to.expert_stride * (shape.rank() == 3 ? shape[0] : 1);
  return routing;
}

template <bool kRowExperts, bool kEnds>
DispatchTables tables_of(const Arguments& args) {
  return {kRowExperts || (kEnds && args.flag("return_row_experts")), kEnds};
}

template <bool kRowExperts, bool kEnds = false>
OutputSpecs infer_dispatch(const Arguments& args) {
  return describe_dispatch(args, DispatchInputs::of(args), tables_of<kRowExperts, kEnds>(args));
}

template <bool kRowExperts, bool kEnds = false>
void run_dispatch(Call& call) {
  const DispatchInputs inputs = DispatchInputs::of(call);
  DispatchParams params = read_sorted_dispatch(call, inputs);
  call.require(inputs.scale || !call.has("scale_layout"), "scale_layout needs x_scale");
  call.require<TypeError>(
      layout_of_scales(call) != ScaleLayout::kSwizzled || size_of(inputs.scale.dtype) == 1,
      "x_scale must be uint8 or FP8 to be swizzled, got ", inputs.scale.dtype);
  point_dispatch_at(call, inputs, tables_of<kRowExperts, kEnds>(call), call.allocate_outputs(),
                    params);
  launch_dispatch(call, params);
}

template <bool kSlots>
OutputSpecs infer_sort(const Arguments& args) {
  const Array& ids = args["expert_ids"];
  OutputSpecs specs = describe_sort(args, dropless_rows(args, ids, args.integer("num_experts")));
  if (kSlots) specs.push_back({ids.shape, DType::kInt32});
  return specs;
}

void run_sort(Call& call) {
  launch_sort(call, read_aligned_placement(call, call["expert_ids"], call.integer("num_experts")));
}

}  // namespace

int64_t read_align(const Arguments& args) {
  if (!args.has("align")) {
    const bool feeds_masked_gemm =
        args.has("capacity") && layout_of_scales(args) == ScaleLayout::kColumnMajor;
    return feeds_masked_gemm ? kGemmTileRows : 1;
  }
  const int64_t align = args.integer("align");
  args.require(0 < align && align <= kMaxAlign, Name("align"), " must be in [1, ", kMaxAlign,
               "], got ", align);
  return align;
}

Placement read_aligned_placement(const Call& call, const Array& ids, int64_t num_experts) {
  Placement placement = read_placement(call, ids, num_experts);
  placement.first_expert = call.integer("first_expert");
  call.require(placement.first_expert >= 0, "first_expert must not be negative, got ",
               placement.first_expert);
  placement.align = SmallDivisor(read_align(call));
  placement.num_rows = row_count(call, dropless_rows(call, ids, num_experts));
  return placement;
}

Shape dispatched_shape(const Arguments& args, const DispatchInputs& inputs, int64_t width) {
  const int64_t capacity = read_capacity(args);
  if (capacity >= 0) return {inputs.num_experts, capacity, width};
  return {dropless_rows(args, inputs.ids, inputs.num_experts), width};
}

OutputSpecs describe_dispatch(const Arguments& args, const DispatchInputs& inputs) {
  const int64_t experts = clamp<int64_t>(inputs.num_experts, 0, kMaxExperts);
  return {{dispatched_shape(args, inputs, inputs.x.shape[-1]), inputs.x.dtype},
          {inputs.ids.shape, DType::kInt32},
          {{experts}, DType::kInt32},
          {{experts + 1}, DType::kInt32},
          {{1}, DType::kInt32}};
}

DispatchParams read_sorted_dispatch(const Call& call, const DispatchInputs& inputs) {
  const auto& [x, ids, scale, num_experts] = inputs;
  require_rank(call, x, 2);
  DispatchParams params = read_dispatch(call, x, read_aligned_placement(call, ids, num_experts));
  read_room(call, params.placement);
  if (scale) check_scales(call, scale, params.placement.num_tokens);
  return params;
}

void point_dispatch_at(const std::vector<Array>& outputs, DispatchParams& params) {
  Placement& placement = params.placement;
  params.out = outputs[0].data;
  placement.of_slots.rows = outputs[1].as<int32_t>();
  placement.of_experts = {.counts = outputs[2].as<int32_t>(),
                          .firsts = outputs[3].as<int32_t>(),
                          .end = outputs[3].as<int32_t>() + placement.num_experts,
                          .dropped = outputs[4].as<int32_t>()};
}

OutputSpecs describe_dispatch(const Arguments& args, const DispatchInputs& inputs,
                              DispatchTables tables) {
  OutputSpecs specs = describe_dispatch(args, inputs);
  if (tables.row_experts) specs.push_back({specs[0].shape.leading(), DType::kInt32});
  if (tables.ends) specs.push_back(specs[2]);
  if (inputs.scale) specs.push_back(dispatched_scales(args, inputs));
  return specs;
}

void point_dispatch_at(const Call& call, const DispatchInputs& inputs, DispatchTables tables,
                       const std::vector<Array>& outputs, DispatchParams& params) {
  point_dispatch_at(outputs, params);
  if (call.flag("zero_padding"))
    params.cleared_bytes = params.placement.num_rows * params.row_bytes;
  const Array* next = outputs.data() + 5;
  if (tables.row_experts) params.placement.of_rows.experts = mutable_integers(*next++);
  if (tables.ends) params.placement.of_experts.live_ends = next++->as<int32_t>();
  if (inputs.scale) params.scales = read_scales(call, inputs, *next);
}

OutputSpecs infer_dispatch_gradient(const Arguments& args) {
  const Array& rows = args["rows@GRAD"];
  return {{{args["slots"].shape[0], rows.shape[-1]}, rows.dtype}};
}

void run_dispatch_gradient(Call& call) {
  CombineParams params = read_combine(call, call["rows@GRAD"]);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

OutputSpecs describe_sort(const Arguments& args, int64_t rows) {
  const int64_t blocks = if_known(rows, [&](int64_t) { return ceil_div(rows, read_align(args)); });
  return {{{rows}, DType::kInt32}, {{blocks}, DType::kInt32}, {{1}, DType::kInt32}};
}

void launch_sort(Call& call, Placement placement) {
  const std::vector<Array> outputs = call.allocate_outputs();
  placement.of_rows.slots = outputs[0].as<int32_t>();
  placement.of_rows.block_experts = outputs[1].as<int32_t>();
  placement.of_experts.end = outputs[2].as<int32_t>();
  if (outputs.size() > 3)
    placement.of_slots = {.rows = outputs[3].as<int32_t>(), .in_slot_order = true};
  launch_placement(call, placement);
}

}  // namespace pf

PD_BUILD_STATIC_OP(pf_dispatch_v2)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch<false>)
    .SetInferShapeFn(pf::infer_dispatch<false>)
    .SetInferDtypeFn(pf::infer_dispatch<false>);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_v2)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch_gradient)
    .SetInferShapeFn(pf::infer_dispatch_gradient)
    .SetInferDtypeFn(pf::infer_dispatch_gradient);

PD_BUILD_STATIC_OP(pf_dispatch_with_row_experts)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "row_experts", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch<true>)
    .SetInferShapeFn(pf::infer_dispatch<true>)
    .SetInferDtypeFn(pf::infer_dispatch<true>);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_with_row_experts)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch_gradient)
    .SetInferShapeFn(pf::infer_dispatch_gradient)
    .SetInferDtypeFn(pf::infer_dispatch_gradient);

PD_BUILD_STATIC_OP(pf_dispatch_with_ends)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "row_experts", "ends", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch<false, true>)
    .SetInferShapeFn(pf::infer_dispatch<false, true>)
    .SetInferDtypeFn(pf::infer_dispatch<false, true>);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_with_ends)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch_gradient)
    .SetInferShapeFn(pf::infer_dispatch_gradient)
    .SetInferDtypeFn(pf::infer_dispatch_gradient);

PD_BUILD_STATIC_OP(pf_sort_by_expert)
    .Inputs({"expert_ids", pf::kOptionTensors})
    .Outputs({"sorted_choices", "block_experts", "num_rows"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sort)
    .SetInferShapeFn(pf::infer_sort<false>)
    .SetInferDtypeFn(pf::infer_sort<false>);

PD_BUILD_STATIC_OP(pf_sort_with_slots)
    .Inputs({"expert_ids", pf::kOptionTensors})
    .Outputs({"sorted_choices", "block_experts", "num_rows", "slots"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sort)
    .SetInferShapeFn(pf::infer_sort<true>)
    .SetInferDtypeFn(pf::infer_sort<true>);
