// The dropout mask ops.
#include "binding/checks.h"
#include "binding/register.h"
#include "dropout/dropout.h"

namespace pf {
namespace {

float read_keep_prob(const Call& call) {
  const float keep_prob = call.real("keep_prob");
  call.require(keep_prob == 0 || (keep_prob >= kSmallestNormal && keep_prob <= 1),
               "keep_prob must be in [0, 1], got ", keep_prob);
  return keep_prob;
}

// `shape` is that of a window with at least one value, known to lie inside `full`.
WindowMap map_window(const Shape& shape, const Shape& full, const Shape& start,
                     int64_t mask_offset) {
  WindowMap window;
  window.origin = mask_offset;
  int64_t width = 1, stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; stride *= full[axis--]) {
    if (start.rank()) window.origin += start[axis] * stride;
    if (shape[axis] == 1) continue;

    const int last = window.num_axes - 1;
    if (last < 0 && stride == width) {
      width *= shape[axis];
    } else if (last >= 0 && stride == window.strides[last] * window.sizes[last].value()) {
      window.sizes[last] = IndexDivisor(window.sizes[last].value() * shape[axis]);
    } else {
      window.sizes[window.num_axes] = IndexDivisor(shape[axis]);
      window.strides[window.num_axes++] = stride;
    }
  }
  window.width = IndexDivisor(width);
  return window;
}

// The gradient is the same op applied to the output's gradient.
std::string_view values_name(const Arguments& args) { return args.has("x") ? "x" : "out@GRAD"; }

OutputSpecs infer_apply(const Arguments& args) {
  const Array& x = args[values_name(args)];
  return {{x.shape, x.dtype}};
}

void run_apply(Call& call) {
  const Array &x = call[values_name(call)], &mask = call["mask"];
  const bool packed = call.flag("packed");
  require_float(call, x);
  call.require<TypeError>(mask.dtype == DType::kUint8 || (mask.dtype == DType::kBool && !packed),
                          "mask must be ", packed ? "uint8 when packed" : "bool or uint8", ", got ",
                          mask.dtype);

  const Shape start = call.dims("start");
  const Shape full = call.dims("full_shape").rank() ? call.dims("full_shape") : x.shape;
  bool fits = full.rank() == x.shape.rank() && (!start.rank() || start.rank() == full.rank()) &&
              full.numel() >= 0;
  for (int axis = 0; fits && axis < full.rank(); ++axis) {
    const int64_t first = start.rank() ? start[axis] : 0;
    fits = first >= 0 && first <= full[axis] - x.shape[axis];
  }
  call.require(fits, "x of shape ", x.shape, " at start ", start,
               " does not lie inside full_shape ", full);

  const int64_t mask_offset = call.integer("mask_offset"),
                entries = mask.shape.numel() * (packed ? 8 : 1);
  call.require(mask_offset >= 0, "mask_offset must not be negative, got ", mask_offset);
  call.require(full.numel() <= entries - mask_offset, "mask holds ", entries,
               " entries, too few for shape ", full, " at mask_offset ", mask_offset);

  const float keep_prob = read_keep_prob(call);
  void* out = call.allocate_outputs()[0].data;
  if (x.shape.numel() == 0) return;
  call.launch(ApplyMaskParams{.dtype = x.dtype,
                              .x = x.data,
                              .out = out,
                              .numel = x.shape.numel(),
                              .mask = {.bytes = mask.as<uint8_t>(), .packed = packed},
                              .window = map_window(x.shape, full, start, mask_offset),
                              .keep_prob = keep_prob});
}

OutputSpecs infer_make(const Arguments& args) {
  return {{{if_known(args.integer("numel"),
                     [](int64_t numel) { return numel / 8 + (numel % 8 != 0); })},
           DType::kUint8}};
}

void run_make(Call& call) {
  const int64_t numel = call.integer("numel");
  const bool seeded = call.has("seed");
  call.require(numel >= 0, "shape must not be negative");
  call.require(seeded || !call.is_capturing(),
               "a graph would replay one mask for ever; pass seed and offset, or make the mask "
               "outside the graph");

  const auto keep_below = static_cast<uint64_t>(read_keep_prob(call) * 0x1p32);
  const uint64_t offset = call.wrapped("offset");
  const uint64_t seed = seeded ? call.wrapped("seed") : call.fresh_seed();
  call.launch(MakeMaskParams{.bytes = call.allocate_outputs()[0].as<uint8_t>(),
                             .numel = numel,
                             .seed = seed,
                             .offset = offset,
                             .keep_below = keep_below});
}

}  // namespace
}  // namespace pf

PD_BUILD_STATIC_OP(pf_apply_dropout_mask_v2)
    .Inputs({"x", "mask", pf::kOptionTensors})
    .Outputs({"out"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_apply)
    .SetInferShapeFn(pf::infer_apply)
    .SetInferDtypeFn(pf::infer_apply);

PD_BUILD_STATIC_GRAD_OP(pf_apply_dropout_mask_v2)
    .Inputs({paddle::Grad("out"), "mask", pf::kOptionTensors})
    .Outputs({paddle::Grad("x")})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_apply)
    .SetInferShapeFn(pf::infer_apply)
    .SetInferDtypeFn(pf::infer_apply);

// The nonce gives the op its place.
PD_BUILD_STATIC_OP(pf_make_dropout_mask_v2)
    .Inputs({"nonce", pf::kOptionTensors})
    .Outputs({"mask"})
    .Attrs({pf::kOptions})
    .SetKernelFn(pf::run_make)
    .SetInferShapeFn(pf::infer_make)
    .SetInferDtypeFn(pf::infer_make);
