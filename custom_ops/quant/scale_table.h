// Where scales lie in memory: by row, by column, or in tiles of 128 rows and 4 bytes.
#pragma once

#include "common/math.h"

namespace pf {

enum class ScaleLayout { kRowMajor, kColumnMajor, kSwizzled };

constexpr int kTileRows = 128, kScalesPerWord = 4;

// Strides are in bytes. A cell is one element of the tensor, or a word of four one-byte scales.
struct ScaleTable {
  uint8_t* data = nullptr;
  int64_t expert_stride = 0, row_stride = 0, cell_stride = 0;
  bool swizzled = false;

  PF_HD uint8_t* cell(uint32_t expert, uint32_t row, uint32_t index) const {
    const uint32_t within = swizzled ? row % kTileRows : 0;
    return data + expert * expert_stride + (row - within) * row_stride + index * cell_stride +
           (within % 32 * 16 + within / 32 * 4);
  }

  PF_HD uint32_t& word(uint32_t expert, uint32_t row, uint32_t index) const {
    return *reinterpret_cast<uint32_t*>(cell(expert, row, index));
  }

  PF_HD uint8_t* byte(uint32_t expert, uint32_t row, uint32_t index) const {
    return cell(expert, row, index / kScalesPerWord) + index % kScalesPerWord;
  }
};

}  // namespace pf
