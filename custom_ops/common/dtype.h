// Element types, their conversions (round to nearest even), and dispatch on them.
#pragma once

#include <type_traits>

#include "common/math.h"

namespace pf {

enum class DType : int {
  kOther,
  kBool,
  kUint8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFp8,
  kHalf,
  kBFloat16,
  kFloat,
  kDouble
};

PF_HD int size_of(DType dtype) {
  if (dtype == DType::kInt64 || dtype == DType::kDouble) return 8;
  if (dtype == DType::kInt32 || dtype == DType::kFloat) return 4;
  return dtype == DType::kHalf || dtype == DType::kBFloat16 || dtype == DType::kInt16 ? 2 : 1;
}

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// e4m3fn on every back end: no infinity, and conversion saturates.
struct Fp8 {
  uint8_t bits;
};

constexpr float kLargestFp8 = 448.0f;

PF_HD float to_float(float x) { return x; }
PF_HD float to_float(double x) { return static_cast<float>(x); }

PF_HD float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

PF_HD float to_float(Half x) {
#if PF_PTX
  return ptx::from_half(x.bits);
#elif PF_AMDGCN
  return bit_cast<_Float16>(x.bits);
#else
  const uint32_t magnitude = x.bits & 0x7fffu, rebias = magnitude >= 0x7c00 ? 224 : 112;
  const float subnormal = static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  return bit_cast<float>((magnitude < 0x400 ? bit_cast<uint32_t>(subnormal) : normal) |
                         (x.bits & 0x8000u) << 16);
#endif
}

PF_HD float to_float(Fp8 x) {
  // An FP8 value is the half with the same exponent and mantissa fields, times 2^8.
  const uint32_t magnitude = x.bits & 0x7fu;
  const uint32_t half = magnitude == 0x7f ? 0x7e00 : magnitude << 7 | (x.bits & 0x80u) << 8;
  return to_float(Half{static_cast<uint16_t>(half)}) * 256.0f;
}

namespace detail {

// Exponent and mantissa fields of a narrower format, for a magnitude that the format can reach.
template <int kMantissaBits, int kBias>
PF_HD uint32_t narrow_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  const uint32_t nudge = (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const uint32_t normal = (bits - ((127u - kBias) << 23) + nudge) >> kDropped;

  // The float whose last bit is one subnormal step: adding it does the rounding.
  constexpr uint32_t kAligner = (128u - kBias + kDropped) << 23;
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + bit_cast<float>(kAligner)) - kAligner;
  return bits < (128u - kBias) << 23 ? subnormal : normal;
}

}  // namespace detail

template <class T>
PF_HD T from_float(float x);

template <>
PF_HD float from_float<float>(float x) {
  return x;
}

template <>
PF_HD BFloat16 from_float<BFloat16>(float x) {
#if PF_PTX >= 800
  return {static_cast<uint16_t>(ptx::to_bfloat16_pair(x, 0))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
PF_HD Half from_float<Half>(float x) {
#if PF_PTX
  return {ptx::to_half(x)};
#elif PF_AMDGCN
  return {bit_cast<uint16_t>(static_cast<_Float16>(x))};
#else
  const uint32_t magnitude = detail::narrow_magnitude<10, 15>(min(fabsf(x), 65536.0f));
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  return {static_cast<uint16_t>(x != x ? 0x7fff : sign | magnitude)};
#endif
}

template <>
PF_HD Fp8 from_float<Fp8>(float x) {
#if PF_PTX_FP8
  return {static_cast<uint8_t>(ptx::to_fp8_pair(x, 0))};
#else
  const uint32_t magnitude = detail::narrow_magnitude<3, 7>(min(fabsf(x), +kLargestFp8));
  const uint32_t sign = bit_cast<uint32_t>(x) >> 24 & 0x80;
  return {static_cast<uint8_t>(x != x ? 0x7f : sign | magnitude)};
#endif
}

// Calls `visit(constant)` with `value` as a constant, provided it is one of those listed.
template <auto kFirst, auto... kOthers, class Visit>
PF_HD void dispatch_among(decltype(kFirst) value, Visit visit) {
  if (value == kFirst) {
    visit(std::integral_constant<decltype(kFirst), kFirst>{});
  } else if constexpr (sizeof...(kOthers) > 0) {
    dispatch_among<kOthers...>(value, visit);
  }
}

// Calls `visit(T{})` for fp32, fp16 or bf16.
template <class Visit>
PF_HD void dispatch_float(DType dtype, Visit visit) {
  if (dtype == DType::kFloat) {
    visit(float{});
  } else if (dtype == DType::kBFloat16) {
    visit(BFloat16{});
  } else {
    visit(Half{});
  }
}

}  // namespace pf
