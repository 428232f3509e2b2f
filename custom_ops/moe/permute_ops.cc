// The ops that sort tokens by expert, and bring the experts' results back.
#include "binding/register.h"
#include "moe/readers.h"
#include "quant/scale_specs.h"

namespace pf {
namespace {

// FastDeploy's permute op pads no scales and returns its counts as a column.
bool is_fastdeploys(const Arguments& args) { return args.flag("as_fastdeploy"); }

bool interleaves(const Arguments& args) {
  return is_fastdeploys(args) && args.flag("make_scale_interleaved");
}

// -1 for the dropless layout.
int64_t read_capacity(const Arguments& args) {
  if (!args.has("capacity")) return -1;
  const int64_t capacity = args.integer("capacity");
  args.require(capacity >= 0, "capacity must not be negative, got ", capacity);
  return capacity;
}

int64_t read_align(const Arguments& args) {
  constexpr int64_t kMaxAlign = 1 << 16;
  const int64_t align = args.integer("align", 1);
  args.require(0 < align && align <= kMaxAlign, "align must be in [1, ", kMaxAlign, "], got ",
               align);
  return align;
}

int64_t dropless_rows(const Arguments& args) {
  return aligned_rows(args["expert_ids"].shape.numel(), args.integer("num_experts"),
                      read_align(args));
}

Shape dispatched(const Arguments& args, int64_t width) {
  const int64_t capacity = read_capacity(args);
  if (capacity >= 0) return {args.integer("num_experts"), capacity, width};
  return {dropless_rows(args), width};
}

ScaleLayout layout_of_scales(const Arguments& args) {
  return interleaves(args) ? ScaleLayout::kSwizzled
                           : read_scale_layout(args, ScaleLayout::kColumnMajor);
}

// Unless a layout is named, masked columns are padded only as `quantize_fp8` pads them.
OutputSpec dispatched_scales(const Arguments& args) {
  const Array& scale = args["x_scale"];
  if (interleaves(args)) return {dispatched(args, scale.shape[-1]), scale.dtype};
  const bool pads = args.has("scale_layout") || read_capacity(args) < 0 ||
                    (!is_fastdeploys(args) && scale.dtype == DType::kInt32);
  return scale_spec(dispatched(args, scale.shape[-1]), scale.dtype, layout_of_scales(args),
                    pads ? 4 : 1);
}

OutputSpecs infer_dispatch(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts);
  OutputSpecs specs = {{dispatched(args, args["x"].shape[-1]), args["x"].dtype},
                       {args["expert_ids"].shape, DType::kInt32},
                       {is_fastdeploys(args) ? Shape{experts, 1} : Shape{experts}, DType::kInt32},
                       {{experts + 1}, DType::kInt32},
                       {{1}, DType::kInt32}};
  if (args["x_scale"]) specs.push_back(dispatched_scales(args));
  return specs;
}

OutputSpecs infer_labelled_dispatch(const Arguments& args) {
  OutputSpecs specs = infer_dispatch(args);
  specs.insert(specs.begin() + 5, {specs[0].shape.leading(), DType::kInt32});
  return specs;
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

void read_room(const Call& call, Placement& placement) {
  const int64_t capacity = read_capacity(call);
  if (capacity < 0) return;
  call.require(capacity <= INT32_MAX / placement.num_experts,
               "num_experts * capacity must be under 2^31, got ", placement.num_experts, " * ",
               capacity);
  call.require(capacity % read_align(call) == 0, "capacity must be a multiple of align, got ",
               capacity, " and ", read_align(call));
  placement.capacity = capacity;
  placement.num_rows = placement.num_experts * capacity;
}

void check_scale_layout(const Call& call, const Array& scale) {
  if (interleaves(call)) {
    call.require(call["x"].dtype == DType::kUint8 && scale.dtype == DType::kFloat &&
                     read_capacity(call) % kTileRows == 0,
                 "interleaved scales need x as uint8, x_scale as float32 and capacity as a "
                 "multiple of 128");
  } else if (layout_of_scales(call) == ScaleLayout::kSwizzled) {
    call.require<TypeError>(size_of(scale.dtype) == 1,
                            "x_scale must be uint8 or FP8 to be swizzled, got ", scale.dtype);
  }
}

// A GEMM reads what a named layout adds to the rows and columns, so that is cleared.
ScaleRouting read_scales(const Call& call, const Array& scale, const Array& out) {
  const OutputSpec spec = dispatched_scales(call);
  const Shape shape = dispatched(call, scale.shape[1]);
  ScaleRouting routing = route_scales(scale, spec, layout_of_scales(call), out.data);
  const bool adds = stored_rows(spec) > shape[-2] || spec.shape[-1] > shape[-1];
  if (out.data && (call.flag("zero_padding") || (adds && call.has("scale_layout"))))
    routing.cleared_bytes = routing.to.expert_stride * (shape.rank() == 3 ? shape[0] : 1);
  return routing;
}

template <bool kLabelsRows>
void run_dispatch(Call& call) {
  const Array &x = call["x"], &scale = call.view("x_scale");
  require_rank(call, x, 2);
  DispatchParams params = read_dispatch(call, x, read_aligned_placement(call, call["expert_ids"]));
  Placement& placement = params.placement;
  read_room(call, placement);
  call.require(scale || !call.has("scale_layout"), "scale_layout needs x_scale");
  if (scale) {
    check_scales(call, scale, placement.num_tokens);
    check_scale_layout(call, scale);
  }

  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  if (call.flag("zero_padding")) params.cleared_bytes = placement.num_rows * params.row_bytes;
  placement.of_slots.rows = outputs[1].as<int32_t>();
  placement.of_experts = {.counts = outputs[2].as<int32_t>(),
                          .firsts = outputs[3].as<int32_t>(),
                          .end = outputs[3].as<int32_t>() + placement.num_experts,
                          .dropped = outputs[4].as<int32_t>()};
  if (kLabelsRows) placement.of_rows.experts = mutable_integers(outputs[5]);
  if (scale) params.scales = read_scales(call, scale, outputs.back());
  launch_dispatch(call, params);
}

// FastDeploy counts id -1 as an expert before the others, and allows for more padding.
int64_t sorted_rows(const Arguments& args) {
  if (!is_fastdeploys(args)) return dropless_rows(args);
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts),
                align = read_align(args);
  return if_known(args["expert_ids"].shape.numel(), [=](int64_t slots) {
    return slots <= experts ? slots * align : slots + (experts + 1) * (align - 1);
  });
}

OutputSpecs infer_sort(const Arguments& args) {
  const int64_t rows = sorted_rows(args);
  const int64_t blocks = if_known(rows, [&](int64_t) { return ceil_div(rows, read_align(args)); });
  return {{{rows}, DType::kInt32}, {{blocks}, DType::kInt32}, {{1}, DType::kInt32}};
}

void run_sort(Call& call) {
  Array ids = call["expert_ids"];
  if (is_fastdeploys(call) && ids.shape.rank() != 2) ids.shape = {ids.shape.numel(), 1};
  Placement placement = read_aligned_placement(call, ids);
  if (is_fastdeploys(call)) {
    placement.first_expert = placement.of_rows.first_label = -1;
    ++placement.num_experts;
    placement.num_rows = row_count(call, sorted_rows(call));
  }
  const std::vector<Array> outputs = call.allocate_outputs();
  placement.of_rows.slots = outputs[0].as<int32_t>();
  placement.of_rows.block_experts = outputs[1].as<int32_t>();
  placement.of_experts.end = outputs[2].as<int32_t>();
  launch_placement(call, placement);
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

// The gradient of dispatch is combine without weights.
std::string_view rows_name(const Arguments& args) { return args.has("x") ? "x" : "rows@GRAD"; }

OutputSpecs infer_combine(const Arguments& args) {
  const Array& rows = args[rows_name(args)];
  return {{{args["slots"].shape[0], rows.shape[-1]}, rows.dtype}};
}

void run_combine(Call& call) {
  CombineParams params = read_combine(call, call[rows_name(call)]);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

OutputSpecs infer_combine_gradient(const Arguments& args) {
  return {{args["x"].shape, args["x"].dtype}, {args["weights"].shape, args["weights"].dtype}};
}

void run_combine_gradient(Call& call) {
  const Array &x = call["x"], &d_out = call["out@GRAD"];
  require_float(call, x);
  require_dtype(call, d_out, x.dtype);
  require_shape(call, d_out, infer_combine(call)[0].shape);
  const CombineParams forward = read_combine(call, x);
  const std::vector<Array> outputs = call.allocate_outputs();
  call.launch(CombineGradientParams{.forward = forward,
                                    .d_out = d_out.data,
                                    .d_x = outputs[0].data,
                                    .d_weights = mutable_reals(outputs[1])});
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_dispatch_v2)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch<false>)
    .SetInferShapeFn(pf::infer_dispatch)
    .SetInferDtypeFn(pf::infer_dispatch);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_v2)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_OP(pf_dispatch_with_row_experts)
    .Inputs({"x", "expert_ids", pf::kOptionTensors})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "row_experts", "rows_scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_dispatch<true>)
    .SetInferShapeFn(pf::infer_labelled_dispatch)
    .SetInferDtypeFn(pf::infer_labelled_dispatch);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_with_row_experts)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_OP(pf_sort_by_expert)
    .Inputs({"expert_ids", pf::kOptionTensors})
    .Outputs({"sorted_choices", "block_experts", "num_rows"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_sort)
    .SetInferShapeFn(pf::infer_sort)
    .SetInferDtypeFn(pf::infer_sort);

PD_BUILD_STATIC_OP(pf_combine_v2)
    .Inputs({"x", "slots", "weights", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

PD_BUILD_STATIC_GRAD_OP(pf_combine_v2)
    .Inputs({"x", "slots", "weights", paddle::Grad("out"), pf::kOptionTensors})
    .Outputs({paddle::Grad("x"), paddle::Grad("weights")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine_gradient)
    .SetInferShapeFn(pf::infer_combine_gradient)
    .SetInferDtypeFn(pf::infer_combine_gradient);
