#include "quant/scheme.h"

#include "binding/call.h"

namespace pf {
namespace {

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
  const Shape rows = args["counts"] && !args["offsets"] ? Shape{shape[0], shape[1]} : Shape{tokens};
  return scale_spec(rows.followed_by(columns), dtype, scheme.layout, scheme.column_step);
}

void check_sizes(const Call& call, const Format& format, const GatedParams& params) {
  const int64_t runs_per_row = round_up(params.width, max(format.block, kRunLength)) / kRunLength;
  call.require(params.rows.capacity * runs_per_row <= kMaxSmallIndex, Name("x"),
               " has too many blocks for one call, got shape ", call["x"].shape);
  if (format.block == kWholeRow) {
    call.require(params.width > 0, call.text("format"), " needs a value in each row, got shape ",
                 call["x"].shape);
  } else if (format.block < 128) {
    call.require(params.width % format.block == 0, call.text("format"),
                 " needs rows of whole blocks of ", format.block, " values, as its GEMMs do, got ",
                 params.width);
  }
}

}  // namespace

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

  // With a scale of 1, the block scales of small values would underflow, and they would all be 0.
  args.require_since(3, scheme.id != FormatId::kNvfp4 || args.has("global_scale"),
                     "nvfp4 needs a global_scale, such as 448 * 6 / max(abs(x))");
  return scheme;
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

Gating read_identity(const Arguments&) {
  return {.gate = {Activation::kIdentity}, .has_up = false};
}

OutputSpecs describe_quantized(const Arguments& args, const Gating& gating, const Scheme& scheme) {
  const Shape shape = gating.output_shape(args);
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

QuantizeParams read_quantize(const Call& call, const Gating& gating, const Scheme& scheme) {
  const QuantizeParams params{read_gated(call, gating, Pass::kQuantize), {.format = scheme.id}};
  check_sizes(call, scheme.format(), params);
  return params;
}

void place_scales(const Scheme& scheme, const OutputSpec& spec, void* data,
                  QuantizeParams& params) {
  Quantizer& quantizer = params.quantizer;
  const int64_t row_bytes = spec.shape[-1] * size_of(spec.dtype),
                spare_rows = stored_rows(spec) - params.rows.capacity;
  quantizer.scales = scale_table(spec, scheme.layout, data);
  if (params.rows.offsets) quantizer.scales.expert_stride = 0;
  quantizer.num_blocks = blocks_in(scheme.format(), params.width);
  quantizer.spare_bytes = row_bytes - quantizer.num_blocks * scheme.format().scale_bytes();
  quantizer.words_per_row = IndexDivisor(row_bytes / 4);
  quantizer.spare_rows = IndexDivisor(spare_rows);
  quantizer.num_spare_words =
      (spec.shape.rank() == 3 ? spec.shape[0] : 1) * spare_rows * (row_bytes / 4);
}

void launch_quantize(Call& call, const Gating& gating, const Scheme& scheme,
                     QuantizeParams params) {
  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;
  const OutputSpec scales = scales_for(call, scheme, gating.output_shape(call));
  place_scales(scheme, scales, outputs[1].data, params);
  clear_contiguous(call, params.rows, outputs[0]);
  clear_contiguous(call, params.rows, outputs[1].data,
                   stored_rows(scales) * scales.shape[-1] * size_of(scales.dtype));
  call.launch(params);
}

}  // namespace pf
