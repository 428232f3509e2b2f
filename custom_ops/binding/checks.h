// Argument checks that several ops share. Each accepts an absent optional input.
#pragma once

#include "binding/call.h"

namespace pf {

inline bool is_float(DType dtype) {
  return dtype == DType::kFloat || dtype == DType::kHalf || dtype == DType::kBFloat16;
}

inline void require_float(const Call& call, const Array& x) {
  call.require<TypeError>(!x || is_float(x.dtype), x.name,
                          " must be float32, float16 or bfloat16, got ", x.dtype);
}

inline void require_dtype(const Call& call, const Array& x, DType dtype) {
  call.require<TypeError>(!x || x.dtype == dtype, x.name, " must be ", dtype, ", got ", x.dtype);
}

inline void require_rank(const Call& call, const Array& x, int rank) {
  call.require(!x || x.shape.rank() == rank, x.name, " must have ", rank, " axes, got shape ",
               x.shape);
}

inline void require_shape(const Call& call, const Array& x, const Shape& shape) {
  call.require(!x || x.shape == shape, x.name, " must have shape ", shape, ", got ", x.shape);
}

inline bool is_column(const Shape& shape) {
  return shape.rank() == 1 || (shape.rank() == 2 && shape[1] == 1);
}

inline Integers integers(const Call& call, const Array& x) {
  call.require<TypeError>(!x || x.dtype == DType::kInt32 || x.dtype == DType::kInt64, x.name,
                          " must be int32 or int64, got ", x.dtype);
  return {x.data, x.dtype};
}

inline NarrowIntegers expert_ids(const Call& call, const Array& x) {
  const bool is_narrow =
      x.dtype == DType::kInt16 || x.dtype == DType::kInt8 || x.dtype == DType::kUint8;
  call.require<TypeError>(!x || is_narrow || x.dtype == DType::kInt32 || x.dtype == DType::kInt64,
                          x.name, " must be int32 or int64, or else int16, int8 or uint8, got ",
                          x.dtype);
  return {{x.data, x.dtype}};
}

inline Reals reals(const Call& call, const Array& x) {
  call.require<TypeError>(!x || is_float(x.dtype) || x.dtype == DType::kDouble, x.name,
                          " must be floating point, got ", x.dtype);
  return {x.data, x.dtype};
}

inline MutableIntegers mutable_integers(const Array& output) { return {output.data, output.dtype}; }
inline MutableReals mutable_reals(const Array& output) { return {output.data, output.dtype}; }

}  // namespace pf
