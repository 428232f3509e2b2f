// The scale of a block in each format, and the map from its values to the range of its codes.
#pragma once

#include "common/views.h"
#include "quant/format.h"
#include "quant/scale_table.h"

namespace pf {

struct BlockScale {
  uint32_t bits;    // of the float, or the byte
  float gain;       // multiplies the values
  bool has_codes;   // or else they are all 0
  float range = 1;  // then divides them, under Scaling::kFlooredFloat
};

struct BlockPlace {
  uint32_t expert, row, block;
};

struct Quantizer {
  FormatId format = FormatId::kFp8Block;

  // The first multiplies a block's range, and the second joins a scale before it is rounded up.
  float range_factor = 1.0f, ue8m0_offset = 0.0f;
  float least_range = 0.0f, most_range = kInfinity;
  float range_code = 0.0f;  // if set, a row's range gets this code, and is stored as its scale
  bool gain_is_power = false;

  PerRow<Reals, float> global_scale{{}, 1.0f};
  bool global_scale_is_shared = true;  // or else each expert has one

  ScaleTable scales;
  uint32_t num_blocks = 0;

  // A GEMM reads all that pads the scales, so it is written as 0.
  int spare_bytes = 0;  // after those of each row
  IndexDivisor words_per_row{1}, spare_rows{1};
  int64_t num_spare_words = 0;

  // `largest` is the block's largest magnitude, or NaN.
  template <FormatId kId>
  PF_HD BlockScale scale_for(float largest, uint32_t expert) const {
    constexpr Format kFormat = format_of(kId);
    constexpr float kTop = kFormat.largest_code();
    const bool is_finite = largest <= kLargestFloat;

    if constexpr (kFormat.is_inverse()) {
      const float range = max(largest, least_range),
                  exact = range == 0 ? 1.0f : min(kTop / range, +kLargestFloat);
      const float gain =
          gain_is_power ? bit_cast<float>(bit_cast<uint32_t>(exact) & 0x7f800000) : exact;
      return {bit_cast<uint32_t>(1 / gain) >> (kFormat.scale_bytes() == 4 ? 0 : 23), gain, true};
    } else if constexpr (kFormat.overlooks_nan()) {
      const float range = max(largest, 1e-10f) * range_factor, scale = range / FloatDivisor(kTop);
      const float shift = range > 0x1p100f ? 0x1p-32f : 1.0f;  // exact; keeps 448 * value finite
      if (kFormat.scaling == Scaling::kFlooredFloat)
        return {bit_cast<uint32_t>(scale), kTop * shift, true, range * shift};
      const uint32_t exponent =
          (bit_cast<uint32_t>(max(scale, 1e-10f) + ue8m0_offset) + 0x7fffff) >> 23;
      return {exponent, reciprocal(bit_cast<float>(exponent << 23)), true};
    } else if constexpr (kFormat.scaling == Scaling::kFloat) {
      // The scale stays normal, so that its reciprocal is finite.
      constexpr bool kIsInt8 = kFormat.code == Code::kInt8;
      const float range = max(kIsInt8 ? largest : min(largest, most_range), kTop * kSmallestNormal);
      const bool stores_range = !kIsInt8 && range_code;
      const float scale = stores_range ? range : range / kTop;
      const float stored = !is_finite ? __builtin_nanf("") : largest == 0 ? 0.0f : scale;
      const float gain = kIsInt8 ? kTop / range : (stores_range ? range_code : 1) / scale;
      return {bit_cast<uint32_t>(stored), gain, is_finite};
    } else if constexpr (kFormat.scaling == Scaling::kPower) {
      // Floats subtract as their logarithms do, and the borrow compares their fractions exactly.
      const int excess = bit_cast<int>(min(largest, +kLargestFloat)) - bit_cast<int>(kTop);
      const uint32_t exponent = max(127 + ((excess + 0x7fffff) >> 23), 0);
      return {is_finite ? exponent : 255, bit_cast<float>((254 - exponent) << 23), is_finite};
    } else {
      const float global = global_scale.scalar_at(global_scale_is_shared ? 0 : expert);
      const bool is_sound = is_finite && kSmallestNormal <= global && global <= kLargestFloat;
      const Fp8 byte = from_float<Fp8>(largest * (global * (1 / kTop)));
      const uint32_t bits = largest == 0 ? 0 : is_sound ? byte.bits : 0x7f;
      return {bits, min(1 / (to_float(byte) * (1 / global)), +kLargestFloat),
              is_sound && bits != 0};
    }
  }

  PF_HD void store_word(BlockPlace place, uint32_t bits) const {
    scales.word(place.expert, place.row, place.block) = bits;
  }

  PF_HD void store_byte(BlockPlace place, uint32_t bits) const {
    uint8_t* byte = scales.byte(place.expert, place.row, place.block);
    *byte = bits;
    if (place.block + 1 == num_blocks)
      for_each_spread(0, spare_bytes, 1, [=](int i) { byte[1 + i] = 0; });
  }

  template <FormatId kId>
  PF_HD void store(BlockPlace place, uint32_t bits) const {
    if constexpr (format_of(kId).scale_bytes() == 4) return store_word(place, bits);
    store_byte(place, bits);
  }

  PF_HD void clear_spare_word(int64_t index, int64_t capacity) const {
    const auto [column, row] = spare_rows.divide(index);
    const auto [expert, word] = words_per_row.divide(column);
    scales.word(expert, capacity + row, word) = 0;
  }
};

}  // namespace pf
