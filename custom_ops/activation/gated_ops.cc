// The gated activation ops and FP8 quantisation.
#include "activation/gated.h"
#include "binding/checks.h"
#include "binding/register.h"

namespace pf {
namespace {

struct NamedActivation {
  std::string_view name;
  const char* function;  // as the user knows it
  Activation activation;
  bool has_up = true;
};

constexpr NamedActivation kActivations[] = {
    {"swiglu", "swiglu", Activation::kSwiglu},
    {"swiglu_clamped_logit", "swigluoai", Activation::kSwigluClampedLogit},
    {"geglu", "geglu", Activation::kGeglu},
    {"geglu_tanh", "geglu", Activation::kGegluTanh},
    {"glu", "glu", Activation::kGlu},
    {"gelu_tanh", "gelu_tanh", Activation::kGegluTanh, false},
    {"identity", "quantize_fp8", Activation::kIdentity, false},
};

const NamedActivation* find_activation(const Arguments& args) {
  for (const NamedActivation& entry : kActivations) {
    if (entry.name == args.text("activation")) return &entry;
  }
  return nullptr;
}

// Whether x holds both g and u.
bool splits_x(const Arguments& args) {
  return !args["y"] && find_activation(args) && find_activation(args)->has_up;
}

Shape activated_shape(const Arguments& args) {
  const Shape& shape = args["x"].shape;
  if (!splits_x(args)) return shape;
  const int64_t axis = args.integer("axis");
  return shape.with(axis, if_known(shape[axis], [](int64_t size) { return size / 2; }));
}

Gate read_gate(Call& call, Pass pass) {
  const NamedActivation* named = find_activation(call);
  call.require(named, "unknown activation ", call.text("activation"));
  Gate gate{named->activation, call.real("beta"), call.real("limit"), call.real("up_bias")};
  const bool is_swiglu = gate.activation == Activation::kSwiglu,
             is_identity = gate.activation == Activation::kIdentity;

  call.report_as(!is_swiglu                ? named->function
                 : pass == Pass::kQuantize ? "swiglu_fp8"
                 : call["counts"]          ? "group_swiglu_with_masked"
                                           : "swiglu");
  call.require(pass == Pass::kQuantize ? is_swiglu || is_identity : !is_identity,
               "this op has no activation ", named->name);
  call.require(isfinite(gate.beta) && isfinite(gate.up_bias),
               "beta and up_bias must be finite, got ", gate.beta, " and ", gate.up_bias);
  call.require(gate.limit >= 0, "limit must not be negative, got ", gate.limit);

  // Saved programs cannot hold an infinity, so the largest float stands for no limit.
  if (gate.limit == kLargestFloat) gate.limit = kInfinity;
  if (is_swiglu && (gate.limit < kInfinity || gate.up_bias != 0))
    gate.activation = Activation::kSwigluClamped;
  return gate;
}

// Describes x as rows of g and u. What follows the split axis joins the row, so any axis is a
// pair of contiguous halves.
GatedParams read_gated(Call& call, Pass pass) {
  const Array &x = call["x"], &y = call["y"], &counts = call["counts"];
  GatedParams params{pass, x.dtype, read_gate(call, pass)};
  require_float(call, x);
  require_dtype(call, y, x.dtype);
  require_shape(call, y, x.shape);

  const bool splits = splits_x(call);
  const int64_t axis = call.integer("axis");
  params.interleaved = call.flag("interleaved");
  if (splits || pass == Pass::kQuantize) {
    call.require(x.shape.has_axis(axis), "x has no axis ", axis, ", got shape ", x.shape);
  }
  const int split = max(x.shape.index_of(splits ? axis : -1), 0);
  const bool splits_last = split == x.shape.rank() - 1;
  call.require(!splits || x.shape[split] % 2 == 0, "axis ", split,
               " of x must have even length, got shape ", x.shape);
  call.require(!params.interleaved || (splits && splits_last),
               "interleaved needs one input, split on its last axis");
  call.require(splits_last || !(counts || pass == Pass::kQuantize),
               "only the last axis can be split here");

  params.row_stride = x.shape.slice(split, x.shape.rank()).numel();
  params.width = splits ? params.row_stride / 2 : params.row_stride;
  params.rows.capacity = x.shape.slice(0, split).numel();
  if (counts) {
    require_rank(call, x, 3);
    call.require(is_column(counts.shape) && counts.shape[0] == x.shape[0],
                 "counts must have shape [", x.shape[0], "] or [", x.shape[0], ", 1], got ",
                 counts.shape);
    params.rows = {x.shape[0], x.shape[1], integers(call, counts),
                   call.flag("zero_padding") || pass == Pass::kBackward};
  } else if (pass != Pass::kQuantize && (!splits || params.interleaved || params.width == 1)) {
    // Row boundaries mean nothing here, and one long row takes vector loads at any width.
    params.interleaved = splits;
    params.width *= params.rows.capacity;
    params.row_stride *= params.rows.capacity;
    params.rows.capacity = 1;
  }
  return params;
}

// Finds g and u in x and y, or their gradients in the gradients of x and y.
template <class Pointer>
void locate_halves(const Call& call, const GatedParams& params, const Array& x, const Array& y,
                   Pointer& g, Pointer& u) {
  g = x.data;
  u = y.data;
  if (splits_x(call) && x.data)
    u = x.as<char>() + (params.interleaved ? 1 : params.width) * size_of(x.dtype);
}

GatedParams read_inputs(Call& call, Pass pass) {
  GatedParams params = read_gated(call, pass);
  locate_halves(call, params, call["x"], call["y"], params.g, params.u);
  return params;
}

OutputSpecs infer_gated(const Arguments& args) {
  return {{activated_shape(args), args["x"].dtype}};
}

void run_gated(Call& call) {
  GatedParams params = read_inputs(call, Pass::kForward);
  params.out = call.allocate_outputs()[0].data;
  call.launch(params);
}

OutputSpecs infer_gated_gradient(const Arguments& args) {
  return OutputSpecs(args["y"] ? 2 : 1, {args["x"].shape, args["x"].dtype});
}

void run_gated_gradient(Call& call) {
  GatedParams params = read_inputs(call, Pass::kBackward);
  const Array& d_out = call["out@GRAD"];
  require_dtype(call, d_out, params.dtype);
  require_shape(call, d_out, activated_shape(call));
  params.d_out = d_out.data;

  const std::vector<Array> gradients = call.allocate_outputs();
  locate_halves(call, params, gradients[0], call["y"] ? gradients[1] : Array{}, params.d_g,
                params.d_u);
  call.launch(params);
}

// The layouts that DeepGEMM reads: rows are the fastest axis, padded to 16 bytes.
OutputSpec scale_spec(const Arguments& args, const Shape& shape) {
  const bool ue8m0 = args.flag("ue8m0");
  const DType dtype = ue8m0 ? DType::kInt32 : DType::kFloat;
  const auto padded = [](int64_t rows) { return round_up(rows, 4); };
  const int64_t words = if_known(shape[-1], [=](int64_t width) {
    return ceil_div(width, kQuantBlock * (ue8m0 ? kScalesPerWord : 1));
  });

  if (args["counts"]) {
    const int64_t column = ue8m0 ? padded(shape[1]) : shape[1];
    return {{shape[0], shape[1], words}, dtype, {words * column, 1, column}};
  }
  const int64_t rows = shape.leading().numel();
  if (args.flag("row_major_scales")) return {{rows, words}, dtype, {words, 1}};
  return {{if_known(rows, padded), words}, dtype, {1, padded(rows)}};
}

OutputSpecs infer_quantize(const Arguments& args) {
  const Shape shape = activated_shape(args);
  return {{shape, DType::kFp8}, scale_spec(args, shape)};
}

void run_quantize(Call& call) {
  GatedParams params = read_inputs(call, Pass::kQuantize);
  const std::vector<Array> outputs = call.allocate_outputs();
  params.out = outputs[0].data;

  const Shape strides = scale_spec(call, outputs[0].shape).strides;
  const bool has_columns = outputs[1].data && (call["counts"] || !call.flag("row_major_scales"));
  params.quantizer = {call.flag("ue8m0"),
                      call.real("range_factor"),
                      call.real("ue8m0_offset"),
                      outputs[1].as<uint32_t>(),
                      ceil_div(params.width, kQuantBlock),
                      call["counts"] ? strides[0] : 0,
                      strides[-2],
                      strides[-1],
                      has_columns ? static_cast<int>(strides[-1] - params.rows.capacity) : 0};
  call.launch(params);
}

const std::vector<std::string> kGateAttributes = {
    "activation: std::string", "axis: int64_t",     "beta: float",       "limit: float",
    "up_bias: float",          "interleaved: bool", "zero_padding: bool"};

std::vector<std::string> quantize_attributes() {
  std::vector<std::string> attributes = kGateAttributes;
  attributes.insert(attributes.end(), {"ue8m0: bool", "row_major_scales: bool",
                                       "range_factor: float", "ue8m0_offset: float"});
  return attributes;
}

// For errors that arise before the activation is known.
constexpr char kGatedName[] = "gated activation";

const Op kGated{kGatedName, {"x", "counts@OPTIONAL"}, kGateAttributes, {"out"}, infer_gated,
                run_gated};

const Op kGatedGradient{kGatedName,           {"x", "counts@OPTIONAL", "out@GRAD"},
                        kGateAttributes,      {"x@GRAD"},
                        infer_gated_gradient, run_gated_gradient};

const Op kGatedPair{
    kGatedName, {"x", "y", "counts@OPTIONAL"}, kGateAttributes, {"out"}, infer_gated, run_gated};

const Op kGatedPairGradient{kGatedName,           {"x", "y", "counts@OPTIONAL", "out@GRAD"},
                            kGateAttributes,      {"x@GRAD", "y@GRAD"},
                            infer_gated_gradient, run_gated_gradient};

const Op kQuantize{"quantize_fp8", {"x", "counts@OPTIONAL"}, quantize_attributes(),
                   {"q", "scale"}, infer_quantize,           run_quantize};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(gated, pf::kGated);
PF_REGISTER_GRADIENT(gated, pf::kGatedGradient);
PF_REGISTER_OP(gated_pair, pf::kGatedPair);
PF_REGISTER_GRADIENT(gated_pair, pf::kGatedPairGradient);
PF_REGISTER_OP(quantize_fp8, pf::kQuantize);
