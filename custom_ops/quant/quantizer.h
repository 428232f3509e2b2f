// FP8 block scales: their arithmetic and their place in memory.
#pragma once

#include "common/dtype.h"

namespace pf {

constexpr int kQuantBlock = 128;
constexpr int kScalesPerWord = 4;  // UE8M0

// The scale of one block, and the map from its values to FP8's range.
struct BlockScale {
  uint32_t bits;  // of the fp32 scale; a UE8M0 scale is their exponent field
  float gain, range;

  PF_HD float apply(float value) const { return value * gain / FloatDivisor(range); }
};

struct BlockPlace {
  int64_t expert, row, block;
};

struct Quantizer {
  bool ue8m0 = false;
  float range_factor = 1.0f, ue8m0_offset = 0.0f;  // for FastDeploy's variants

  // Scales are 32-bit words: one float, or four UE8M0 bytes.
  uint32_t* words = nullptr;
  int64_t num_blocks = 0, expert_stride = 0, row_stride = 0, word_stride = 0;
  int spare_rows = 0;  // that pad each column of scales

  PF_HD int64_t num_words() const {
    return ue8m0 ? ceil_div(num_blocks, kScalesPerWord) : num_blocks;
  }

  PF_HD BlockScale scale_for(float largest_magnitude) const {
    const float range = max(largest_magnitude, 1e-10f) * range_factor;
    const float scale = range / FloatDivisor(kLargestFp8);
    const float shift = range > 0x1p100f ? 0x1p-32f : 1.0f;  // exact; keeps 448 * value finite
    if (!ue8m0) return {bit_cast<uint32_t>(scale), kLargestFp8 * shift, range * shift};

    const uint32_t power =
        (bit_cast<uint32_t>(max(scale, 1e-10f) + ue8m0_offset) + 0x7fffff) & 0x7f800000;
    return {power, 1.0f, bit_cast<float>(power)};
  }

  PF_HD void store(BlockPlace place, uint32_t scale_bits) const {
    const auto [expert, row, block] = place;
    uint32_t* row_words = words + expert * expert_stride + row * row_stride;
    if (!ue8m0) {
      row_words[block * word_stride] = scale_bits;
      return;
    }
    auto* bytes = reinterpret_cast<uint8_t*>(row_words + (block >> 2) * word_stride);
    bytes[block & 3] = scale_bits >> 23;
    if (block == num_blocks - 1) {
      for (int spare = (block & 3) + 1; spare < kScalesPerWord; ++spare) bytes[spare] = 0;
    }
  }

  // DeepGEMM checks the whole scale tensor. A column is one word index of one expert.
  PF_HD void clear_spare_rows(int64_t column, int64_t capacity) const {
    for (int row = 0; row < spare_rows; ++row) words[column * word_stride + capacity + row] = 0;
  }
};

}  // namespace pf
