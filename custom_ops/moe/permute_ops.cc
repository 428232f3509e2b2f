// The dispatch and combine ops.
#include "binding/checks.h"
#include "binding/register.h"
#include "moe/permute.h"
#include "moe/route.h"

namespace pf {
namespace {

constexpr int64_t kMaxRowBytes = 1 << 24;  // so that a batch of rows counts its units in 32 bits
constexpr int64_t kMaxChoices = 1 << 30;   // for one token

// FastDeploy's permute op pads no scales and returns its counts as a column.
enum class Layout { kNative, kFastDeploy, kFastDeployInterleaved };

Layout read_layout(const Arguments& args) {
  if (!args.flag("as_fastdeploy")) return Layout::kNative;
  return args.flag("make_scale_interleaved") ? Layout::kFastDeployInterleaved : Layout::kFastDeploy;
}

// -1 for the dropless layout.
int64_t read_capacity(const Arguments& args) {
  if (!args.has("capacity")) return -1;
  const int64_t capacity = args.integer("capacity");
  args.require(capacity >= 0, "capacity must not be negative, got ", capacity);
  return capacity;
}

// A masked layout has rows [E, capacity]; the dropless one has T * K.
Shape dispatched(const Arguments& args, int64_t width) {
  const int64_t capacity = read_capacity(args);
  if (capacity >= 0) return {args.integer("num_experts"), capacity, width};
  return {args["expert_ids"].shape.numel(), width};
}

// Scales are column-major within each expert, as DeepGEMM reads them.
OutputSpec scale_spec(const Arguments& args) {
  const Array& scale = args["x_scale"];
  const Shape shape = dispatched(args, scale.shape[-1]);
  const Layout layout = read_layout(args);
  if (shape.rank() == 2) return {shape, scale.dtype, {1, round_up(shape[0], 4)}};
  const int64_t column =
      layout == Layout::kNative && scale.dtype == DType::kInt32 ? round_up(shape[1], 4) : shape[1];
  if (layout == Layout::kFastDeployInterleaved)
    return {shape, scale.dtype, {shape[2] * column, shape[2], 1}};
  return {shape, scale.dtype, {shape[2] * column, 1, column}};
}

OutputSpecs infer_dispatch(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts);
  const bool native = read_layout(args) == Layout::kNative;
  OutputSpecs specs = {{dispatched(args, args["x"].shape[-1]), args["x"].dtype},
                       {args["expert_ids"].shape, DType::kInt32},
                       {native ? Shape{experts} : Shape{experts, 1}, DType::kInt32},
                       {{experts + 1}, DType::kInt32},
                       {{1}, DType::kInt32}};
  if (args["x_scale"]) specs.push_back(scale_spec(args));
  return specs;
}

void require_few_choices(const Call& call, const Array& choices) {
  call.require(choices.shape[1] <= kMaxChoices, choices.name, " may hold ", kMaxChoices,
               " choices a token, got shape ", choices.shape);
}

DispatchParams read_dispatch(const Call& call) {
  const Array &x = call["x"], &ids = call["expert_ids"];
  const int64_t experts = call.integer("num_experts"), capacity = read_capacity(call);
  const int64_t first_expert = call.integer("first_expert");
  call.require<TypeError>(is_float(x.dtype) || x.dtype == DType::kFp8 || x.dtype == DType::kUint8,
                          "x must be float32, 16-bit, FP8 or uint8, got ", x.dtype);
  require_rank(call, x, 2);
  call.require(ids.shape.rank() == 2 && ids.shape[0] == x.shape[0] && ids.shape[1] > 0,
               "expert_ids must have shape [", x.shape[0], ", K], got ", ids.shape);
  require_few_choices(call, ids);
  call.require(0 < experts && experts <= kMaxExperts, "num_experts must be in [1, ", kMaxExperts,
               "], got ", experts);
  call.require(capacity <= INT32_MAX / experts, "num_experts * capacity must be under 2^31, got ",
               experts, " * ", capacity);
  call.require(ids.shape.numel() <= INT32_MAX, "expert_ids must hold under 2^31 ids, got shape ",
               ids.shape);
  call.require(first_expert >= 0, "first_expert must not be negative, got ", first_expert);

  const int64_t row_bytes = x.shape[1] * size_of(x.dtype);
  call.require(row_bytes <= kMaxRowBytes, "a row of x may hold ", kMaxRowBytes,
               " bytes, got shape ", x.shape);
  return {.x = x.data,
          .expert_ids = expert_ids(call, ids),
          .row_bytes = row_bytes,
          .first_expert = first_expert,
          .num_tokens = static_cast<int>(x.shape[0]),
          .top_k = static_cast<int>(ids.shape[1]),
          .num_experts = static_cast<int>(experts),
          .capacity = static_cast<int>(capacity),
          .zero_padding = call.flag("zero_padding")};
}

void check_scales(const Call& call, const Array& scale, const DispatchParams& params) {
  call.require<TypeError>(
      scale.dtype == DType::kFloat || scale.dtype == DType::kInt32 || scale.dtype == DType::kUint8,
      "x_scale must be float32, int32 or uint8, got ", scale.dtype);
  call.require(scale.shape.rank() == 2 && scale.shape[0] >= params.num_tokens &&
                   scale.shape[1] <= kMaxRowBytes / 4,
               "x_scale must have shape [N, S] with N >= ", params.num_tokens,
               " and S <= ", kMaxRowBytes / 4, ", got ", scale.shape);
  call.require(
      read_layout(call) != Layout::kFastDeployInterleaved ||
          (call["x"].dtype == DType::kUint8 && scale.dtype == DType::kFloat &&
           params.capacity % 128 == 0),
      "interleaved scales need x as uint8, x_scale as float32 and capacity as a multiple of 128");
}

ScaleRouting route_scales(const Call& call, const Array& scale, const Array& out) {
  const Shape strides = scale_spec(call).strides;
  const int64_t storage = !out.data               ? 0
                          : out.shape.rank() == 2 ? out.shape[1] * strides[1]
                                                  : out.shape[0] * strides[0];
  return {.from = scale.data,
          .from_row_stride = scale.row_stride,
          .from_column_stride = scale.column_stride,
          .to = out.data,
          .count = static_cast<int>(scale.shape[1]),
          .bytes_each = size_of(scale.dtype),
          .expert_stride = strides[0],
          .column_stride = strides[-1],
          .storage_bytes = storage * size_of(scale.dtype),
          .interleaved = read_layout(call) == Layout::kFastDeployInterleaved};
}

void run_dispatch(Call& call) {
  DispatchParams params = read_dispatch(call);
  const Array& scale = call.view("x_scale");
  if (scale) check_scales(call, scale, params);
  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  params.slots = outputs[1].as<int32_t>();
  params.counts = outputs[2].as<int32_t>();
  params.offsets = outputs[3].as<int32_t>();
  params.dropped = outputs[4].as<int32_t>();
  if (scale) params.scales = route_scales(call, scale, outputs[5]);
  if (call.runs_kernels() && params.num_chunks() > 1)
    params.chunk_counts = call.scratch<uint32_t>(params.num_chunks() * params.num_experts);
  call.launch(params);
}

CombineParams read_combine(const Call& call, const Array& x) {
  const Array &slots = call["slots"], &weights = call["weights"];
  // Paddle 2.6 has no FP8 type, and holds those bytes as uint8.
  const bool is_fp8 = x.dtype == DType::kFp8 || (PF_PADDLE_MAJOR < 3 && x.dtype == DType::kUint8);
  call.require<TypeError>(is_fp8 || is_float(x.dtype), "x must be float32, 16-bit or FP8, got ",
                          x.dtype);
  call.require(x.shape.rank() == 2 || x.shape.rank() == 3,
               "x must have shape [R, H] or [E, capacity, H], got ", x.shape);
  call.require(x.shape[-1] <= kMaxRowBytes, "a row of x may hold ", kMaxRowBytes,
               " values, got shape ", x.shape);
  require_rank(call, slots, 2);
  require_few_choices(call, slots);
  require_float(call, weights);
  require_shape(call, weights, slots.shape);
  return {.dtype = is_fp8 ? DType::kFp8 : x.dtype,
          .x = x.data,
          .slots = integers(call, slots),
          .weights = reals(call, weights),
          .num_rows = x.shape.leading().numel(),
          .num_tokens = slots.shape[0],
          .width = x.shape[-1],
          .top_k = static_cast<int>(slots.shape[1])};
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
    .SetKernelFn(pf::run_dispatch)
    .SetInferShapeFn(pf::infer_dispatch)
    .SetInferDtypeFn(pf::infer_dispatch);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch_v2)
    .Inputs({paddle::Grad("rows"), "slots", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_combine)
    .SetInferShapeFn(pf::infer_combine)
    .SetInferDtypeFn(pf::infer_combine);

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
