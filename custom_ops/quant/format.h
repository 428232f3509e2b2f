// The quantised formats: how many values share a scale, how they are coded, and the scale's rule.
#pragma once

#include "common/dtype.h"

namespace pf {

enum class FormatId : int {
  kFp8Block,
  kFp8BlockUe8m0,
  kFp8Token,
  kInt8Token,
  kMxfp8,
  kMxfp4,
  kNvfp4,
  kPaddleBlock,
  kPaddleBlockUe8m0
};

enum class Code { kE4m3, kInt8, kE2m1 };

// Each scale is about a block's largest magnitude over the largest code.
enum class Scaling {
  kFlooredFloat,  // the same with a floor, and it overlooks NaN
  kFlooredPower,  // the same, rounded up to an exponent byte
  kFloat,
  kPower,         // rounded up to an exponent byte, E8M0
  kE4m3,          // times a global scale, rounded to nearest
  kInverseFloat,  // Paddle's, the reciprocal of what multiplies the values; overlooks NaN
  kInversePower,
};

constexpr int kWholeRow = 0;
constexpr int kRunLength = 16;  // divides every block

struct Format {
  int block;
  Code code;
  Scaling scaling;

  PF_HD constexpr int codes_per_byte() const { return code == Code::kE2m1 ? 2 : 1; }

  PF_HD constexpr float largest_code() const {
    return code == Code::kE4m3 ? kLargestFp8 : code == Code::kInt8 ? 127 : 6;
  }

  PF_HD constexpr int scale_bytes() const {
    return scaling == Scaling::kFlooredFloat || scaling == Scaling::kFloat ||
                   scaling == Scaling::kInverseFloat
               ? 4
               : 1;
  }

  PF_HD constexpr bool is_inverse() const {
    return scaling == Scaling::kInverseFloat || scaling == Scaling::kInversePower;
  }

  PF_HD constexpr bool overlooks_nan() const {
    return scaling == Scaling::kFlooredFloat || scaling == Scaling::kFlooredPower || is_inverse();
  }
};

PF_HD constexpr Format format_of(FormatId id) {
  switch (id) {
      // clang-format off
    case FormatId::kFp8Block:         return {128,       Code::kE4m3, Scaling::kFlooredFloat};
    case FormatId::kFp8BlockUe8m0:    return {128,       Code::kE4m3, Scaling::kFlooredPower};
    case FormatId::kFp8Token:         return {kWholeRow, Code::kE4m3, Scaling::kFloat};
    case FormatId::kInt8Token:        return {kWholeRow, Code::kInt8, Scaling::kFloat};
    case FormatId::kMxfp8:            return {32,        Code::kE4m3, Scaling::kPower};
    case FormatId::kMxfp4:            return {32,        Code::kE2m1, Scaling::kPower};
    case FormatId::kNvfp4:            return {16,        Code::kE2m1, Scaling::kE4m3};
    case FormatId::kPaddleBlock:      return {128,       Code::kE4m3, Scaling::kInverseFloat};
    default:                          return {128,       Code::kE4m3, Scaling::kInversePower};
      // clang-format on
  }
}

template <class Visit>
PF_HD void dispatch_block_format(FormatId id, Visit visit) {
  dispatch_among<FormatId::kFp8Block, FormatId::kFp8BlockUe8m0, FormatId::kMxfp8, FormatId::kMxfp4,
                 FormatId::kNvfp4, FormatId::kPaddleBlock, FormatId::kPaddleBlockUe8m0>(id, visit);
}

template <class Visit>
PF_HD void dispatch_row_format(FormatId id, Visit visit) {
  dispatch_among<FormatId::kFp8Token, FormatId::kInt8Token>(id, visit);
}

// For |x| < 127.5.
PF_HD uint32_t to_int8(float x) { return bit_cast<uint32_t>(x + detail::kRounder) & 0xff; }

// Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6: one line up to 2, one up to 4 and one
// beyond. Only one sum is not exact, so ties go to the even code. The result is shifted into
// `word`.
PF_HD uint32_t append_e2m1(uint32_t word, float x) {
  constexpr float kZero = detail::kRounder;
  const float size = fabsf(x), beyond_4 = saturate(0.5f * size - 2) + (kZero + 2);
  const float code = min(2 * size + kZero, 4 * saturate(0.25f * size) + beyond_4);
  const uint32_t with_sign = (uint64_t{word} << 32 | bit_cast<uint32_t>(x)) >> 31;
  return with_sign * 8 + bit_cast<uint32_t>(code) - bit_cast<uint32_t>(kZero);
}

// The codes of four values, or of eight in E2M1, the first lowest.
template <Code kCode>
PF_HD uint32_t encode_word(const float* x) {
  uint32_t word = 0;
  PF_UNROLL
  for (int i = kCode == Code::kE2m1 ? 7 : 3; i >= 0; --i)
    word = kCode == Code::kE2m1 ? append_e2m1(word, x[i]) : word << 8 | to_int8(x[i]);
  return word;
}

}  // namespace pf
