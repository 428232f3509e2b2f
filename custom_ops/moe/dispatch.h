// The parameters of dispatch: a placement, and the rows and scales that follow it.
#pragma once

#include "moe/placement.h"
#include "quant/format.h"
#include "quant/scale_table.h"

namespace pf {

// Where the scales of a dispatched row go.
struct ScaleRouting {
  enum class Unit { kWord, kByte, kByteInCell };  // the last has a cell of the table to itself

  const uint8_t* from = nullptr;
  int64_t from_row_stride = 0, from_column_stride = 0;  // in bytes
  Unit unit = Unit::kWord;
  int count = 0;  // of units in a row
  ScaleTable to;
  ScaleLayout layout = ScaleLayout::kRowMajor;
  int64_t cleared_bytes = 0;  // before any is copied

  PF_HD uint32_t read(int64_t token, uint32_t column) const {
    const uint8_t* source = from + token * from_row_stride + column * from_column_stride;
    return unit == Unit::kWord ? *reinterpret_cast<const uint32_t*>(source) : *source;
  }

  PF_HD void write(uint32_t expert, uint32_t row, uint32_t column, uint32_t scale) const {
    if (unit == Unit::kWord) {
      to.word(expert, row, column) = scale;
    } else {
      *(unit == Unit::kByte ? to.byte(expert, row, column) : to.cell(expert, row, column)) = scale;
    }
  }
};

// Quantises a row on its way, with a fixed scale for each expert, as W4A8 layers do.
struct ExpertScaling {
  const float* scales = nullptr;
  DType dtype = DType::kBFloat16;  // of the input
  bool to_int8 = false;            // or else to FP8

  PF_HD float factor(int expert) const { return (to_int8 ? 127 : kLargestFp8) * scales[expert]; }

  // Ties go away from zero. An odd last bit moves them that way, and no other value past one.
  PF_HD static uint32_t int8_code(float scaled) {
    const float bounded = scaled == scaled ? clamp(scaled, -127.0f, 127.0f) : 0.0f;
    return pf::to_int8(bit_cast<float>(bit_cast<uint32_t>(bounded) | 1));
  }

  PF_HD uint8_t code(float x, int expert) const {
    const float scaled = rounded_product(factor(expert), x);
    return to_int8 ? int8_code(scaled) : from_float<Fp8>(scaled).bits;
  }
};

struct DispatchParams {
  Placement placement;
  const void* x = nullptr;
  int64_t row_bytes = 0;  // of the input
  ExpertScaling scaling;

  void* out = nullptr;
  int64_t cleared_bytes = 0;  // before any row is copied
  ScaleRouting scales;

  // In these layouts, rows that are written at different times share their cache lines.
  bool scatters_many_scales() const {
    return scales.count > 1 && scales.layout != ScaleLayout::kRowMajor &&
           placement.num_slots() >= max(2048, placement.num_rows / 64);
  }

  // With a capacity, each expert has a table of scales.
  struct ScaleRow {
    uint32_t table, row;
  };

  PF_HD ScaleRow scale_row(uint32_t expert, uint32_t row) const {
    if (!placement.has_capacity()) return {0, row};
    return {expert, row - expert * placement.capacity};
  }

  PF_HD void write_scale(int expert, int row, int column, uint32_t scale) const {
    const ScaleRow to = scale_row(expert, row);
    scales.write(to.table, to.row, column, scale);
  }
};

void run_gpu(const DispatchParams& params, Stream stream);
void run_cpu(const DispatchParams& params);

}  // namespace pf
