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

int64_t dropless_rows(const Arguments& args) {
  return aligned_rows(args["expert_ids"].shape.numel(), args.integer("num_experts"),
                      read_align(args));
}

OutputSpec dispatched_scales(const Arguments& args) {
  const Array& scale = args["x_scale"];
  return scale_spec(dispatched_shape(args, scale.shape[-1]), scale.dtype, layout_of_scales(args));
}

template <bool kLabelsRows>
OutputSpecs infer_dispatch(const Arguments& args) {
  OutputSpecs specs = describe_dispatch(args);
  if (kLabelsRows) specs.push_back({specs[0].shape.leading(), DType::kInt32});
  if (args["x_scale"]) specs.push_back(dispatched_scales(args));
  return specs;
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
ScaleRouting read_scales(const Call& call, const Array& scale, const Array& out) {
  const OutputSpec spec = dispatched_scales(call);
  const Shape shape = dispatched_shape(call, scale.shape[1]);
  ScaleRouting routing = route_scales(scale, spec, layout_of_scales(call), out.data);
  const bool adds = stored_rows(spec) > shape[-2] || spec.shape[-1] > shape[-1];
  if (out.data && (call.flag("zero_padding") || adds))
    routing.cleared_bytes = routing.to.expert_stride * (shape.rank() == 3 ? shape[0] : 1);
  return routing;
}

template <bool kLabelsRows>
void run_dispatch(Call& call) {
  DispatchParams params = read_sorted_dispatch(call);
  const Array& scale = call.view("x_scale");
  call.require(scale || !call.has("scale_layout"), "scale_layout needs x_scale");
  call.require<TypeError>(
      layout_of_scales(call) != ScaleLayout::kSwizzled || size_of(scale.dtype) == 1,
      "x_scale must be uint8 or FP8 to be swizzled, got ", scale.dtype);

  const std::vector<Array> outputs = call.allocate_outputs();
  point_dispatch_at(outputs, params);
  if (call.flag("zero_padding"))
    params.cleared_bytes = params.placement.num_rows * params.row_bytes;
  if (kLabelsRows) params.placement.of_rows.experts = mutable_integers(outputs[5]);
  if (scale) params.scales = read_scales(call, scale, outputs.back());
  launch_dispatch(call, params);
}

OutputSpecs infer_sort(const Arguments& args) { return describe_sort(args, dropless_rows(args)); }

void run_sort(Call& call) { launch_sort(call, read_aligned_placement(call, call["expert_ids"])); }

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

Placement read_aligned_placement(const Call& call, const Array& ids) {
  Placement placement = read_placement(call, ids, call.integer("num_experts"));
  placement.first_expert = call.integer("first_expert");
  call.require(placement.first_expert >= 0, "first_expert must not be negative, got ",
               placement.first_expert);
  placement.align = SmallDivisor(read_align(call));
  placement.num_rows = row_count(call, dropless_rows(call));
  return placement;
}

Shape dispatched_shape(const Arguments& args, int64_t width) {
  const int64_t capacity = read_capacity(args);
  if (capacity >= 0) return {args.integer("num_experts"), capacity, width};
  return {dropless_rows(args), width};
}

OutputSpecs describe_dispatch(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts);
  return {{dispatched_shape(args, args["x"].shape[-1]), args["x"].dtype},
          {args["expert_ids"].shape, DType::kInt32},
          {{experts}, DType::kInt32},
          {{experts + 1}, DType::kInt32},
          {{1}, DType::kInt32}};
}

DispatchParams read_sorted_dispatch(const Call& call) {
  const Array &x = call["x"], &scale = call.view("x_scale");
  require_rank(call, x, 2);
  DispatchParams params = read_dispatch(call, x, read_aligned_placement(call, call["expert_ids"]));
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

PD_BUILD_STATIC_OP(pf_sort_by_expert)
    .Inputs({"expert_ids", pf::kOptionTensors})
    .Outputs({"sorted_choices", "block_experts", "num_rows"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sort)
    .SetInferShapeFn(pf::infer_sort)
    .SetInferDtypeFn(pf::infer_sort);
