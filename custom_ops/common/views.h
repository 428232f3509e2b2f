// Views whose element type is known only at run time. They let a kernel read small inputs of any
// width, so that no wrapper has to launch a cast.
#pragma once

#include <tuple>

#include "common/dtype.h"

namespace pf {

// int32 or int64. Null when the input is absent.
struct Integers {
  const void* data = nullptr;
  DType dtype = DType::kInt64;

  PF_HD explicit operator bool() const { return data; }

  PF_HD int64_t operator[](int64_t index) const {
    if (dtype == DType::kInt64) return static_cast<const int64_t*>(data)[index];
    return static_cast<const int32_t*>(data)[index];
  }

  // Two values, both in flight at once.
  PF_HD std::pair<int64_t, int64_t> both(uint32_t first, uint32_t second) const {
    if (dtype == DType::kInt64) return {(*this)[first], (*this)[second]};
    return {static_cast<const int32_t*>(data)[first], static_cast<const int32_t*>(data)[second]};
  }

  // N values, `step` apart, all in flight at once. Those past `count` are -1.
  template <int N>
  PF_HD void gather(int64_t first, int64_t step, int count, int64_t* values) const {
    const auto read = [&](auto* from) {
      PF_UNROLL
      for (int i = 0; i < N; ++i) values[i] = i < count ? from[first + i * step] : -1;
    };
    if (dtype == DType::kInt64) {
      read(static_cast<const int64_t*>(data));
    } else {
      read(static_cast<const int32_t*>(data));
    }
  }
};

// Integers of any width, as rollouts store expert ids, or bools.
struct NarrowIntegers : Integers {
  PF_HD int64_t operator[](int64_t index) const {
    if (dtype == DType::kInt64 || dtype == DType::kInt32) return Integers::operator[](index);
    if (dtype == DType::kInt16) return static_cast<const int16_t*>(data)[index];
    if (dtype == DType::kInt8) return static_cast<const int8_t*>(data)[index];
    return static_cast<const uint8_t*>(data)[index];
  }

  template <int N>
  PF_HD void gather(int64_t first, int64_t step, int count, int64_t* values) const {
    if (size_of(dtype) >= 4) return Integers::gather<N>(first, step, count, values);
    PF_UNROLL
    for (int i = 0; i < N; ++i) values[i] = i < count ? (*this)[first + i * step] : -1;
  }
};

// An int32 or int64 output.
struct MutableIntegers {
  void* data = nullptr;
  DType dtype = DType::kInt64;

  PF_HD explicit operator bool() const { return data; }

  PF_HD void set(int64_t index, int64_t value) const {
    if (dtype == DType::kInt64) {
      static_cast<int64_t*>(data)[index] = value;
    } else {
      static_cast<int32_t*>(data)[index] = value;
    }
  }
};

// Any floating-point width, read as fp32. Null when the input is absent.
struct Reals {
  const void* data = nullptr;
  DType dtype = DType::kFloat;

  PF_HD explicit operator bool() const { return data; }

  PF_HD float operator[](int64_t index) const {
    if (dtype == DType::kFloat) return static_cast<const float*>(data)[index];
    if (dtype == DType::kBFloat16) return to_float(static_cast<const BFloat16*>(data)[index]);
    if (dtype == DType::kHalf) return to_float(static_cast<const Half*>(data)[index]);
    return static_cast<float>(static_cast<const double*>(data)[index]);
  }

  // N values, `step` apart, all in flight at once. Those past `count` are 0.
  template <int N>
  PF_HD void gather(int64_t first, int step, int count, float* values) const {
    const auto read = [&](auto type) {
      const auto* from = static_cast<const decltype(type)*>(data) + first;
      PF_UNROLL
      for (int i = 0; i < N; ++i) values[i] = to_float(i < count ? from[i * step] : type);
    };
    if (dtype == DType::kDouble) {
      read(double{});
    } else {
      dispatch_float(dtype, read);
    }
  }
};

// An fp32, fp16 or bf16 output.
struct MutableReals {
  void* data = nullptr;
  DType dtype = DType::kFloat;

  PF_HD explicit operator bool() const { return data; }

  PF_HD void set(int64_t index, float value) const {
    dispatch_float(dtype, [&](auto type) {
      static_cast<decltype(type)*>(data)[index] = from_float<decltype(type)>(value);
    });
  }
};

// An option given as a tensor with one value a row, or else as a scalar.
template <class View, class Scalar>
struct PerRow {
  View rows;
  Scalar scalar{};

  PF_HD Scalar operator[](int64_t row) const { return rows ? rows[row] : scalar; }

  PF_HD bool holds_scalars() const { return !rows || rows.dtype == View{}.dtype; }
  PF_HD Scalar scalar_at(int64_t row) const {
    return rows ? static_cast<const Scalar*>(rows.data)[row] : scalar;
  }
};

// One row's value of each option. Behind a branch on its type, each load would wait for the last,
// so the usual types have a way with none.
template <class... Options>
PF_HD auto values_at(int64_t row, const Options&... options) {
  if ((int{options.holds_scalars()} & ...)) return std::make_tuple(options.scalar_at(row)...);
  return std::make_tuple(options[row]...);
}

using RealOption = PerRow<Reals, float>;
using IntegerOption = PerRow<Integers, int64_t>;

// The CPU form of write_each.cuh, for params that know their count.
template <class Params>
void write_each_on_cpu(const Params& params) {
  for (int64_t index = 0, count = params.count(); index < count; ++index) params.write(index);
}

constexpr int kVectorBytes = 16;

PF_HD bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace pf
