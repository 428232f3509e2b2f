// Quantisation, alone or after SwiGLU. Both are the gated kernel with a quantising store.
#include "activation/gating.h"
#include "binding/register.h"
#include "quant/scale_specs.h"
#include "quant/token_quantizer.h"

namespace pf {
namespace {

Gating read_identity(const Arguments&) {
  return {.gate = {Activation::kIdentity}, .has_up = false};
}

struct Scheme {
  FormatId id;
  ScaleLayout layout;
  int column_step = 4;            // DeepGEMM wants each column to start on 16 bytes
  bool shows_spare_rows = false;  // in the shape
  bool is_transposed = false;     // columns come as the rows of a contiguous tensor

  Format format() const { return format_of(id); }

  // DeepGEMM takes exponent bytes four to an int32.
  bool packs_words() const {
    return (format().block == 128 && format().scale_bytes() == 1) ||
           (format().scaling == Scaling::kPower && layout == ScaleLayout::kColumnMajor);
  }
};

using SchemeReader = Scheme (*)(const Arguments&);

// Of `quantize_fp8` and FastDeploy's ops.
Scheme read_fp8_scheme(const Arguments& args) {
  const bool ue8m0 = args.flag("ue8m0"), row_major = args.flag("row_major_scales"),
             masked = args.has("counts");
  return {.id = ue8m0 ? FormatId::kFp8BlockUe8m0 : FormatId::kFp8Block,
          .layout = row_major && !masked ? ScaleLayout::kRowMajor : ScaleLayout::kColumnMajor,
          .column_step = masked && !ue8m0 ? 1 : 4,
          .shows_spare_rows = !masked && !row_major};
}

Scheme read_paddles_scheme(const Arguments& args) {
  const bool transposes = args.flag("output_scale_transpose");
  return {
      .id = args.flag("using_ue8m0_scale") ? FormatId::kPaddleBlockUe8m0 : FormatId::kPaddleBlock,
      .layout = transposes ? ScaleLayout::kColumnMajor : ScaleLayout::kRowMajor,
      .shows_spare_rows = true,
      .is_transposed = transposes};
}

Scheme read_scheme(const Arguments& args) {
  const Scheme scheme{
      .id = args.choice<FormatId>("format", {{"fp8_block", FormatId::kFp8Block},
                                             {"fp8_block_ue8m0", FormatId::kFp8BlockUe8m0},
                                             {"fp8_token", FormatId::kFp8Token},
                                             {"int8_token", FormatId::kInt8Token},
                                             {"mxfp8", FormatId::kMxfp8},
                                             {"mxfp4", FormatId::kMxfp4},
                                             {"nvfp4", FormatId::kNvfp4}}),
      .layout = read_scale_layout(args, ScaleLayout::kRowMajor)};
  const auto refuse_layout = [&](const char* reason) {
    args.refuse("scale_layout cannot be '", args.text("scale_layout"), "' for ",
                args.text("format"), ": ", reason);
  };
  if (scheme.format().block == kWholeRow && scheme.layout != ScaleLayout::kRowMajor)
    refuse_layout("a row has one scale");
  if (scheme.format().block == 128 && scheme.layout == ScaleLayout::kSwizzled)
    refuse_layout("the GEMMs that read such tiles take blocks of 16 or 32");
  if (scheme.id == FormatId::kNvfp4 && scheme.layout == ScaleLayout::kColumnMajor)
    refuse_layout("that is DeepGEMM's layout, which has no e4m3 scales");
  return scheme;
}

int64_t blocks_in(const Format& format, int64_t width) {
  return format.block == kWholeRow ? 1 : ceil_div(width, format.block);
}

// `shape` is that of the values.
OutputSpec scales_for(const Arguments& args, const Scheme& scheme, const Shape& shape) {
  const Format format = scheme.format();
  const DType dtype = format.scale_bytes() == 4          ? DType::kFloat
                      : scheme.packs_words()             ? DType::kInt32
                      : format.scaling == Scaling::kE4m3 ? DType::kFp8
                                                         : DType::kUint8;
  const int64_t columns = if_known(shape[-1], [&](int64_t width) {
    return ceil_div(blocks_in(format, width), scheme.packs_words() ? kScalesPerWord : 1);
  });
  const int64_t tokens = if_known(shape.leading().numel(), [&](int64_t count) {
    return round_up(count, scheme.shows_spare_rows ? scheme.column_step : 1);
  });
  const Shape rows = args["counts"] ? Shape{shape[0], shape[1]} : Shape{tokens};
  return scale_spec(rows.followed_by(columns), dtype, scheme.layout, scheme.column_step);
}

template <GatingReader kReadGating, SchemeReader kReadScheme>
OutputSpecs infer_quantize(const Arguments& args) {
  const Shape shape = kReadGating(args).output_shape(args);
  const Scheme scheme = kReadScheme(args);
  const Code code = scheme.format().code;
  const int64_t bytes =
      if_known(shape[-1], [&](int64_t width) { return width / scheme.format().codes_per_byte(); });
  const OutputSpec scales = scales_for(args, scheme, shape);
  return {
      {shape.with(-1, bytes), code == Code::kE4m3   ? DType::kFp8
                              : code == Code::kInt8 ? DType::kInt8
                                                    : DType::kUint8},
      scheme.is_transposed ? OutputSpec{{scales.shape[1], scales.shape[0]}, scales.dtype} : scales};
}

void read_global_scale(const Call& call, const Rows& rows, Quantizer& quantizer) {
  if (!call.has("global_scale")) return;
  call.require(quantizer.format == FormatId::kNvfp4, "only nvfp4 has a global_scale, and not ",
               call.text("format"));
  if (!call.is_tensor("global_scale")) {
    const float scale = quantizer.global_scale.scalar = call.real("global_scale");
    return call.require(kSmallestNormal <= scale && scale <= kLargestFloat,
                        "global_scale must be positive and finite, got ", scale);
  }
  const Array& scale = call["global_scale"];
  require_dtype(call, scale, DType::kFloat);
  quantizer.global_scale.rows = reals(call, scale);
  quantizer.global_scale_is_shared = scale.shape.numel() == 1;
  call.require(quantizer.global_scale_is_shared ||
                   (call["counts"] && is_column(scale.shape) && scale.shape[0] == rows.num_experts),
               "global_scale must hold one value, or with counts one for each expert, got shape ",
               scale.shape);
}

void check_sizes(const Call& call, const Format& format, const GatedParams& params) {
  const int64_t runs_per_row = round_up(params.width, max(format.block, kRunLength)) / kRunLength;
  call.require(params.rows.capacity * runs_per_row <= kMaxSmallIndex,
               "x has too many blocks for one call, got shape ", call["x"].shape);
  if (format.block == kWholeRow) {
    call.require(params.width > 0, call.text("format"), " needs a value in each row, got shape ",
                 call["x"].shape);
  } else if (format.block < 128) {
    call.require(params.width % format.block == 0, call.text("format"),
                 " needs rows of whole blocks of ", format.block, " values, as its GEMMs do, got ",
                 params.width);
  }
}

void place_scales(const Scheme& scheme, const OutputSpec& spec, void* data, GatedParams& params) {
  Quantizer& quantizer = params.quantizer;
  const int64_t row_bytes = spec.shape[-1] * size_of(spec.dtype),
                spare_rows = stored_rows(spec) - params.rows.capacity;
  quantizer.scales = scale_table(spec, scheme.layout, data);
  quantizer.num_blocks = blocks_in(scheme.format(), params.width);
  quantizer.spare_bytes = row_bytes - quantizer.num_blocks * scheme.format().scale_bytes();
  quantizer.words_per_row = IndexDivisor(row_bytes / 4);
  quantizer.spare_rows = IndexDivisor(spare_rows);
  quantizer.num_spare_words = params.rows.num_experts * spare_rows * (row_bytes / 4);
}

template <GatingReader kReadGating, SchemeReader kReadScheme>
void run_quantize(Call& call) {
  const Gating gating = kReadGating(call);
  const Scheme scheme = kReadScheme(call);
  GatedParams params = read_gated(call, gating, Pass::kQuantize);
  params.quantizer.format = scheme.id;
  params.quantizer.range_factor = call.real("range_factor", 1);
  params.quantizer.ue8m0_offset = call.real("ue8m0_offset");
  if (scheme.format().is_inverse()) {
    require_rank(call, call["x"], 2);
    params.quantizer.least_range = call.real("epsilon");
    params.quantizer.gain_is_power = call.flag("using_pow2_scale") || scheme.packs_words();
  }
  check_sizes(call, scheme.format(), params);
  read_global_scale(call, params.rows, params.quantizer);

  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  place_scales(scheme, scales_for(call, scheme, gating.output_shape(call)), outputs[1].data,
               params);
  call.launch(params);
}

// As upstream, it takes the leading axes for rows, and the buffers for flat memory.
void run_into_buffers(Call& call) {
  const Array &out = call["out"], &input = call["input"], &scales = call.updated("scales");
  require_dtype(call, out, PF_PADDLE_MAJOR < 3 ? DType::kUint8 : DType::kFp8);
  require_dtype(call, scales, DType::kFloat);
  call.require(out.shape[-1] == input.shape[-1] && out.shape.numel() >= input.shape.numel() &&
                   scales.shape.numel() >= input.shape.leading().numel(),
               "out and scales must have a row for each of input, got shapes ", out.shape, " and ",
               scales.shape);
  GatedParams params = read_token_quantizer(call, "input", out.data, scales.data);
  if (const float most = call.real("scale_ub"); most > 0) params.quantizer.most_range = most;
  call.launch(params);
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_quantize)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_identity, pf::read_scheme>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_identity, pf::read_scheme>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_identity, pf::read_scheme>);

PD_BUILD_STATIC_OP(pf_swiglu_quantize)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_swiglu, pf::read_scheme>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_swiglu, pf::read_scheme>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_swiglu, pf::read_scheme>);

PD_BUILD_STATIC_OP(pf_quantize_fp8_v2)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_identity, pf::read_fp8_scheme>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_identity, pf::read_fp8_scheme>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_identity, pf::read_fp8_scheme>);

PD_BUILD_STATIC_OP(pf_swiglu_fp8)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_swiglu, pf::read_fp8_scheme>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_swiglu, pf::read_fp8_scheme>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_swiglu, pf::read_fp8_scheme>);

PD_BUILD_STATIC_OP(pf_fp8_quant_blockwise)
    .Inputs({"x", pf::kOptionTensors})
    .Outputs({"q", "scale"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_quantize<pf::read_identity, pf::read_paddles_scheme>)
    .SetInferShapeFn(pf::infer_quantize<pf::read_identity, pf::read_paddles_scheme>)
    .SetInferDtypeFn(pf::infer_quantize<pf::read_identity, pf::read_paddles_scheme>);

PD_BUILD_STATIC_OP(pf_dynamic_per_token_scaled_fp8_quant)
    .Inputs({"out", "input", "scales", pf::kOptionTensors})
    .Outputs({"out_q"})
    .Attrs({pf::kOptions})
    .SetInplaceMap({{"out", "out_q"}})
    .SetKernelFn(pf::run_into_buffers);
