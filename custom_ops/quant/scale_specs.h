// The scale tensor of each layout, as an op describes and allocates it.
#pragma once

#include "binding/arguments.h"
#include "quant/scale_table.h"

namespace pf {

inline ScaleLayout read_scale_layout(const Arguments& args, ScaleLayout fallback) {
  if (!args.has("scale_layout")) return fallback;
  return args.choice<ScaleLayout>("scale_layout", {{"row_major", ScaleLayout::kRowMajor},
                                                   {"column_major", ScaleLayout::kColumnMajor},
                                                   {"swizzled", ScaleLayout::kSwizzled}});
}

// `shape` is [T, C] or [E, M, C]. A column is padded to a multiple of `column_step` rows.
inline OutputSpec scale_spec(const Shape& shape, DType dtype, ScaleLayout layout,
                             int column_step = 4) {
  const auto padded = [&](int axis, int step) {
    return if_known(shape[axis], [=](int64_t size) { return round_up(size, step); });
  };
  if (layout == ScaleLayout::kRowMajor) return {shape, dtype};
  if (layout == ScaleLayout::kSwizzled)
    return {
        shape.with(-2, padded(-2, kTileRows)).with(-1, padded(-1, kScalesPerWord / size_of(dtype))),
        dtype};
  const int64_t column = padded(-2, column_step);
  return {shape, dtype, shape.rank() == 2 ? Shape{1, column} : Shape{shape[2] * column, 1, column}};
}

// The rows that each expert has room for.
inline int64_t stored_rows(const OutputSpec& spec) {
  return spec.strides.rank() ? spec.strides[-1] : spec.shape[-2];
}

inline ScaleTable scale_table(const OutputSpec& spec, ScaleLayout layout, void* data) {
  const int64_t bytes = size_of(spec.dtype), row_bytes = spec.shape[-1] * bytes;
  const bool by_column = layout == ScaleLayout::kColumnMajor,
             swizzled = layout == ScaleLayout::kSwizzled;
  return {.data = static_cast<uint8_t*>(data),
          .expert_stride = stored_rows(spec) * row_bytes,
          .row_stride = by_column ? bytes : row_bytes,
          .cell_stride =
              by_column ? stored_rows(spec) * bytes : kScalesPerWord * (swizzled ? kTileRows : 1),
          .swizzled = swizzled};
}

}  // namespace pf
