// The dispatch and combine ops.
#include "binding/checks.h"
#include "binding/register.h"
#include "moe/permute.h"
#include "moe/route.h"

namespace pf {
namespace {

constexpr int64_t kMaxRowBytes = 1 << 24;  // so that a batch of rows counts its units in 32 bits

// A masked layout has rows [E, capacity]; the dropless one has T * K.
Shape dispatched(const Arguments& args, int64_t width) {
  const int64_t capacity = args.integer("capacity");
  if (capacity >= 0) return {args.integer("num_experts"), capacity, width};
  return {args["expert_ids"].shape.numel(), width};
}

// Scales are column-major within each expert, as DeepGEMM reads them.
OutputSpec scale_spec(const Arguments& args) {
  const Array& scale = args["x_scale"];
  const Shape shape = dispatched(args, scale.shape[-1]);
  const std::string& layout = args.text("layout");
  if (shape.rank() == 2) return {shape, scale.dtype, {1, round_up(shape[0], 4)}};
  const int64_t column =
      layout == "native" && scale.dtype == DType::kInt32 ? round_up(shape[1], 4) : shape[1];
  if (layout == "fastdeploy_interleaved")
    return {shape, scale.dtype, {shape[2] * column, shape[2], 1}};
  return {shape, scale.dtype, {shape[2] * column, 1, column}};
}

template <bool kScales>
OutputSpecs infer_dispatch(const Arguments& args) {
  const int64_t experts = clamp<int64_t>(args.integer("num_experts"), 0, kMaxExperts);
  const bool native = !kScales || args.text("layout") == "native";
  OutputSpecs specs = {{dispatched(args, args["x"].shape[-1]), args["x"].dtype},
                       {args["expert_ids"].shape, DType::kInt32},
                       {native ? Shape{experts} : Shape{experts, 1}, DType::kInt32},
                       {{experts + 1}, DType::kInt32},
                       {{1}, DType::kInt32}};
  if (kScales) specs.push_back(scale_spec(args));
  return specs;
}

DispatchParams read_dispatch(const Call& call) {
  const Array &x = call["x"], &ids = call["expert_ids"];
  const int64_t experts = call.integer("num_experts"), capacity = call.integer("capacity");
  call.require<TypeError>(is_float(x.dtype) || x.dtype == DType::kFp8 || x.dtype == DType::kUint8,
                          "x must be float32, 16-bit, FP8 or uint8, got ", x.dtype);
  require_rank(call, x, 2);
  call.require(ids.shape.rank() == 2 && ids.shape[0] == x.shape[0] && ids.shape[1] > 0,
               "expert_ids must have shape [", x.shape[0], ", K], got ", ids.shape);
  call.require(0 < experts && experts <= kMaxExperts, "num_experts must be in [1, ", kMaxExperts,
               "], got ", experts);
  call.require(capacity <= INT32_MAX / experts && ids.shape.numel() <= INT32_MAX &&
                   ids.shape[1] <= INT32_MAX,
               "rows and slots must number under 2^31");
  call.require(call.integer("first_expert") >= 0, "first_expert must not be negative");

  const int64_t row_bytes = x.shape[1] * size_of(x.dtype);
  call.require(row_bytes <= kMaxRowBytes, "a row of x may hold ", kMaxRowBytes,
               " bytes, got shape ", x.shape);
  return {x.data,
          integers(call, ids),
          row_bytes,
          call.integer("first_expert"),
          static_cast<int>(x.shape[0]),
          static_cast<int>(ids.shape[1]),
          static_cast<int>(experts),
          static_cast<int>(max<int64_t>(capacity, -1)),
          call.flag("zero_padding")};
}

void check_scales(const Call& call, const DispatchParams& params) {
  const Array& scale = call["x_scale"];
  call.require<TypeError>(
      scale.dtype == DType::kFloat || scale.dtype == DType::kInt32 || scale.dtype == DType::kUint8,
      "x_scale must be float32, int32 or uint8, got ", scale.dtype);
  call.require(scale.shape.rank() == 2 && scale.shape[0] >= params.num_tokens &&
                   scale.shape[1] <= kMaxRowBytes / 4,
               "x_scale must have shape [N, S] with N >= ", params.num_tokens, ", got ",
               scale.shape);
  call.require(
      call.text("layout") != "fastdeploy_interleaved" ||
          (call["x"].dtype == DType::kUint8 && scale.dtype == DType::kFloat &&
           params.capacity % 128 == 0),
      "interleaved scales need uint8 x, float32 scales and a capacity that is a multiple of 128");
}

ScaleRouting route_scales(const Call& call, const Array& out) {
  const Array& scale = call["x_scale"];
  const Shape strides = scale_spec(call).strides;
  const int64_t storage = !out.data               ? 0
                          : out.shape.rank() == 2 ? out.shape[1] * strides[1]
                                                  : out.shape[0] * strides[0];
  return {scale.data,
          out.data,
          static_cast<int>(scale.shape[1]),
          size_of(scale.dtype),
          strides[0],
          strides[-1],
          storage * size_of(scale.dtype),
          call.text("layout") == "fastdeploy_interleaved"};
}

void run_dispatch(Call& call) {
  DispatchParams params = read_dispatch(call);
  if (call["x_scale"]) check_scales(call, params);
  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  params.slots = outputs[1].as<int32_t>();
  params.counts = outputs[2].as<int32_t>();
  params.offsets = outputs[3].as<int32_t>();
  params.dropped = outputs[4].as<int32_t>();
  if (call["x_scale"]) params.scales = route_scales(call, outputs[5]);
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
  require_rank(call, slots, 2);
  call.require(slots.shape[1] <= kMaxExperts && x.shape[-1] <= kMaxRowBytes,
               "slots or x is too wide: ", slots.shape, " and ", x.shape);
  require_float(call, weights);
  require_shape(call, weights, slots.shape);
  return {is_fp8 ? DType::kFp8 : x.dtype,
          x.data,
          integers(call, slots),
          reals(call, weights),
          x.shape.leading().numel(),
          slots.shape[0],
          x.shape[-1],
          static_cast<int>(slots.shape[1])};
}

// The gradient of dispatch is combine without weights.
const Array& rows_of(const Arguments& args) { return args["x"] ? args["x"] : args["rows@GRAD"]; }

OutputSpecs infer_combine(const Arguments& args) {
  return {{{args["slots"].shape[0], rows_of(args).shape[-1]}, rows_of(args).dtype}};
}

void run_combine(Call& call) {
  CombineParams params = read_combine(call, rows_of(call));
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
  call.launch(CombineGradientParams{
      forward, d_out.data, outputs[0].data, {outputs[1].data, outputs[1].dtype}});
}

// Paddle hands a gradient op as many attributes as its forward op has, so both declare them.
const std::vector<std::string> kDispatchAttributes = {
    "num_experts: int64_t", "capacity: int64_t", "first_expert: int64_t", "zero_padding: bool"};

const Op kDispatch{"dispatch",
                   {"x", "expert_ids"},
                   kDispatchAttributes,
                   {"rows", "slots", "counts", "offsets", "dropped"},
                   infer_dispatch<false>,
                   run_dispatch};

const Op kDispatchGradient{"dispatch", {"rows@GRAD", "slots"}, kDispatchAttributes,
                           {"x@GRAD"}, infer_combine,          run_combine};

const Op kDispatchScaled{"dispatch",
                         {"x", "expert_ids", "x_scale"},
                         {"num_experts: int64_t", "capacity: int64_t", "first_expert: int64_t",
                          "zero_padding: bool", "layout: std::string"},
                         {"rows", "slots", "counts", "offsets", "dropped", "rows_scale"},
                         infer_dispatch<true>,
                         run_dispatch};

const Op kCombine{"combine", {"x", "slots", "weights"}, {}, {"out"}, infer_combine, run_combine};

const Op kCombineGradient{"combine",
                          {"x", "slots", "weights", "out@GRAD"},
                          {},
                          {"x@GRAD", "weights@GRAD"},
                          infer_combine_gradient,
                          run_combine_gradient};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(dispatch, pf::kDispatch);
PF_REGISTER_GRADIENT(dispatch, pf::kDispatchGradient);
PF_REGISTER_OP(dispatch_scaled, pf::kDispatchScaled);
PF_REGISTER_OP(combine, pf::kCombine);
PF_REGISTER_GRADIENT(combine, pf::kCombineGradient);
