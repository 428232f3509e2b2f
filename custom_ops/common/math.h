// Scalar arithmetic for host and device. The host forms have no branches, so loops vectorise.
#pragma once

#include <math.h>

#include "common/platform.cuh"

namespace pf {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLargestFloat = 0x1.fffffep127f;
constexpr float kSmallestNormal = 0x1p-126f;
constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.693147181f;

template <class To, class From>
PF_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// For floats, min and max return `b` when `a` is NaN.
template <class T>
PF_HD constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PF_HD constexpr T max(T a, T b) {
  return a > b ? a : b;
}

#if PF_PTX || PF_AMDGCN
PF_DEVICE float min(float a, float b) { return fminf(a, b); }
PF_DEVICE float max(float a, float b) { return fmaxf(a, b); }
#endif

struct Sum {
  template <class T>
  PF_HD T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  PF_HD T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Min {
  template <class T>
  PF_HD T operator()(T a, T b) const {
    return min(a, b);
  }
};

// NaN becomes `low`.
template <class T>
PF_HD T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

// To [0, 1]. On NVIDIA it is free after a product or a sum.
PF_HD float saturate(float x) {
#if PF_PTX
  return __saturatef(x);
#else
  return clamp(x, 0.0f, 1.0f);
#endif
}

// A thread's share of a loop. It is a few turns long, so unrolling would only add set-up code.
template <class Visit>
PF_HD void for_each_spread(int first, int last, int step, Visit visit) {
  PF_UNROLL_BY(1)
  for (int index = first; index < last; index += step) visit(index);
}

template <class T>
PF_HD constexpr T ceil_div(T a, int64_t b) {
  return static_cast<T>((a + static_cast<T>(b - 1)) / static_cast<T>(b));
}

template <class T>
PF_HD constexpr T round_up(T a, int64_t b) {
  return ceil_div(a, b) * static_cast<T>(b);
}

PF_HD uint64_t multiply_high(uint64_t a, uint64_t b) {
#if PF_PTX
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>(static_cast<unsigned __int128>(a) * b >> 64);
#endif
}

// An unsigned integer that orders as the float does, with -0 equal to +0. Not for NaN.
PF_HD uint32_t to_ordered(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u);
}

PF_HD float from_ordered(uint32_t ordered) {
  return bit_cast<float>(ordered >> 31 ? ordered ^ 0x80000000u : ~ordered);
}

namespace detail {

// Adding this rounds a small float to an integer and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

// e^r * 2^n for |r| <= ln(2) / 2, where `rounded` is n + kRounder. n = -127 gives 0.
PF_HD float scaled_exp(float r, float rounded) {
  float tail = 1.0f / 5040;
  tail = tail * r + 1.0f / 720;
  tail = tail * r + 1.0f / 120;
  tail = tail * r + 1.0f / 24;
  tail = tail * r + 1.0f / 6;
  tail = tail * r + 0.5f;
  return (1.0f + (r + r * r * tail)) * bit_cast<float>((bit_cast<uint32_t>(rounded) + 127) << 23);
}

}  // namespace detail

// e^x to 2 ulp. The host form saturates to 0 and infinity within a factor of 2 of fp32's range.
PF_HD float exp(float x) {
#if PF_PTX || PF_AMDGCN
  return expf(x);
#else
  x = x < -88.0f ? -88.0f : x > 89.0f ? 89.0f : x;
  const float rounded = x * kLog2E + detail::kRounder, n = rounded - detail::kRounder;
  return detail::scaled_exp(x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, rounded);
#endif
}

// 2^x for x <= 0, exact at 0 and NaN for NaN, with results under 2^-126 free to be 0.
PF_HD float exp2_fast(float x) {
#if PF_PTX
  return ptx::exp2(x);
#elif PF_AMDGCN
  return exp2f(x);
#else
  x = x < -127.0f ? -127.0f : x;
  const float rounded = x + detail::kRounder;
  return detail::scaled_exp((x - (rounded - detail::kRounder)) * kLn2, rounded);
#endif
}

// e^x in two instructions on NVIDIA, where it loses about |x| ulp.
PF_HD float exp_fast(float x) {
#if PF_PTX
  return ptx::exp2(x * kLog2E);
#else
  return exp(x);
#endif
}

// 1 / x to 1 ulp, for a normal x under 2^126; anything larger counts as infinity.
PF_HD float reciprocal(float x) {
#if PF_PTX
  return ptx::reciprocal(x);
#else
  return 1 / x;
#endif
}

// Never fused with an addition that follows, which would round a tie differently.
PF_HD float rounded_product(float a, float b) {
#if PF_PTX
  return __fmul_rn(a, b);
#elif PF_AMDGCN
  float product = a * b;
  asm("" : "+v"(product));
  return product;
#else
  return a * b;
#endif
}

// Division by such a float, where no finite value overflows. On NVIDIA one correction step gives
// IEEE's quotient without its slow-path branch, and shares the reciprocal.
class FloatDivisor {
 public:
  PF_HD explicit FloatDivisor(float divisor) : divisor_(divisor) {}

  PF_HD friend float operator/(float x, FloatDivisor by) {
#if PF_PTX
    const float inverse = reciprocal(by.divisor_), rough = x * inverse;
    const float excess = min(fmaf(by.divisor_, rough, -x), kLargestFloat);  // infinities give NaN
    return fmaf(-excess, inverse, rough);
#else
    return x / by.divisor_;
#endif
  }

 private:
  float divisor_;
};

// Multiplies by a positive quotient held to 43 bits, in two instructions. For a 16-bit input the
// result, once narrowed, is that of a true division, ties included.
class Ratio {
 public:
  // The high part is rounded down, so that infinities and -0 pass through both parts alike.
  PF_HD Ratio(float numerator, float denominator)
      : high_(numerator * reciprocal(denominator) * (1 - 0x1p-21f)),
        low_(max(fmaf(-high_, denominator, numerator) * reciprocal(denominator), 0.0f)) {}

  PF_HD friend float operator*(float x, Ratio by) { return fmaf(x, by.high_, x * by.low_); }

 private:
  float high_, low_;
};

// Division of a non-negative 64-bit index by a size that the host knows.
class IndexDivisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  explicit IndexDivisor(int64_t divisor = 1)
      : divisor_(max<int64_t>(divisor, 1)), reciprocal_(~uint64_t{0} / divisor_) {}

  PF_HD int64_t value() const { return divisor_; }

  PF_HD Result divide(int64_t index) const {
    const int64_t quotient = multiply_high(index, reciprocal_);  // at most one short
    const int64_t remainder = index - quotient * divisor_;
    const bool short_by_one = remainder >= divisor_;
    return {quotient + short_by_one, short_by_one ? remainder - divisor_ : remainder};
  }

 private:
  int64_t divisor_;
  uint64_t reciprocal_;
};

constexpr int64_t kMaxSmallIndex = INT32_MAX - (1 << 20);  // leaves room for a chunk past the end

// The same in a quarter of the instructions, for indices under 2^31.
class SmallDivisor {
 public:
  struct Result {
    uint32_t quotient, remainder;
  };

  explicit SmallDivisor(int64_t divisor = 1) : divisor_(max<int64_t>(divisor, 1)) {
    while (uint64_t{1} << shift_ < divisor_) ++shift_;
    excess_ = (((uint64_t{1} << shift_) - divisor_) << 32) / divisor_ + 1;
  }

  PF_HD uint32_t value() const { return divisor_; }

  PF_HD Result divide(uint32_t index) const {
    const uint32_t quotient =
        (static_cast<uint32_t>(uint64_t{index} * excess_ >> 32) + index) >> shift_;
    return {quotient, index - quotient * divisor_};
  }

 private:
  uint32_t divisor_, shift_ = 0, excess_;  // 2^(32 + shift) / divisor is 2^32 + excess
};

}  // namespace pf
