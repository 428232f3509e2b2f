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

// `shape` is that of a tile with at least one value, known to lie inside `full`.
TileMap map_tile(const Shape& shape, const Shape& full, const Shape& start, int64_t mask_offset) {
  TileMap tile;
  tile.origin = mask_offset;
  int64_t width = 1, stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; stride *= full[axis--]) {
    if (start.rank()) tile.origin += start[axis] * stride;
    if (shape[axis] == 1) continue;

    const int last = tile.num_axes - 1;
    if (last < 0 && stride == width) {
      width *= shape[axis];
    } else if (last >= 0 && stride == tile.strides[last] * tile.sizes[last].value()) {
      tile.sizes[last] = IndexDivisor(tile.sizes[last].value() * shape[axis]);
    } else {
      tile.sizes[tile.num_axes] = IndexDivisor(shape[axis]);
      tile.strides[tile.num_axes++] = stride;
    }
  }
  tile.width = IndexDivisor(width);
  return tile;
}

// The gradient is the same op applied to the output's gradient.
const Array& values_of(const Arguments& args) { return args["x"] ? args["x"] : args["out@GRAD"]; }

OutputSpecs infer_apply(const Arguments& args) {
  return {{values_of(args).shape, values_of(args).dtype}};
}

void run_apply(Call& call) {
  const Array &x = values_of(call), &mask = call["mask"];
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
  call.launch(ApplyMaskParams{x.dtype,
                              x.data,
                              out,
                              x.shape.numel(),
                              {mask.as<uint8_t>(), packed},
                              map_tile(x.shape, full, start, mask_offset),
                              keep_prob});
}

OutputSpecs infer_make(const Arguments& args) {
  return {{{if_known(args.integer("numel"),
                     [](int64_t numel) { return numel / 8 + (numel % 8 != 0); })},
           DType::kUint8}};
}

void run_make(Call& call) {
  const int64_t numel = call.integer("numel");
  const bool seeded = call.flag("seeded");
  call.require(numel >= 0, "the shape must not be negative");
  call.require(seeded || !call.is_capturing(),
               "a graph would replay one mask for ever; pass seed and offset, or make the mask "
               "outside the graph");

  const auto keep_below = static_cast<uint64_t>(read_keep_prob(call) * 0x1p32);
  const uint64_t seed = seeded ? call.integer("seed") : call.fresh_seed();
  const uint64_t offset = call.integer("offset");
  call.launch(
      MakeMaskParams{call.allocate_outputs()[0].as<uint8_t>(), numel, seed, offset, keep_below});
}

// Paddle 2.6 leaves list attributes out of shape inference, so they come last.
const std::vector<std::string> kApplyAttributes = {
    "keep_prob: float", "packed: bool", "mask_offset: int64_t", "full_shape: std::vector<int64_t>",
    "start: std::vector<int64_t>"};

const Op kApply{"apply_dropout_mask", {"x", "mask"}, kApplyAttributes, {"out"},
                infer_apply,          run_apply};

const Op kApplyGradient{"apply_dropout_mask", {"out@GRAD", "mask"}, kApplyAttributes,
                        {"x@GRAD"},           infer_apply,          run_apply};

// The nonce gives the op its place.
const Op kMake{
    "make_dropout_mask",
    {"nonce"},
    {"numel: int64_t", "keep_prob: float", "seeded: bool", "seed: int64_t", "offset: int64_t"},
    {"mask"},
    infer_make,
    run_make};

}  // namespace
}  // namespace pf

PF_REGISTER_OP(apply_dropout_mask, pf::kApply);
PF_REGISTER_GRADIENT(apply_dropout_mask, pf::kApplyGradient);
PF_REGISTER_OP(make_dropout_mask, pf::kMake);
