// The parameters of dispatch and combine. A slot is one (token, choice) pair; `slots` holds the row
// of the expert buffer that it went to, or -1.
#pragma once

#include "common/views.h"

namespace pf {

// Where the scales of a dispatched row go. Strides are in scales.
struct ScaleRouting {
  const void* from = nullptr;
  int64_t from_row_stride = 0, from_column_stride = 1;
  void* to = nullptr;
  int count = 0, bytes_each = 4;
  int64_t expert_stride = 0, column_stride = 0, storage_bytes = 0;
  bool interleaved = false;  // FP4's [M / 128, S, 32, 4] words

  PF_HD void copy(int64_t token, int64_t expert, int64_t row, int column) const {
    const int64_t within = interleaved
                               ? (row / 128 * count + column) * 128 + row % 32 * 4 + row % 128 / 32
                               : column * column_stride + row;
    const int64_t source = token * from_row_stride + column * from_column_stride;
    const int64_t target = expert * expert_stride + within;
    if (bytes_each == 4) {
      static_cast<uint32_t*>(to)[target] = static_cast<const uint32_t*>(from)[source];
    } else {
      static_cast<uint8_t*>(to)[target] = static_cast<const uint8_t*>(from)[source];
    }
  }
};

struct DispatchParams {
  const void* x = nullptr;
  NarrowIntegers expert_ids;
  int64_t row_bytes = 0, first_expert = 0;
  int num_tokens = 0, top_k = 0, num_experts = 0;
  int capacity = -1;  // negative for the dropless layout
  bool zero_padding = false;

  void* out = nullptr;
  ScaleRouting scales;
  int32_t *slots = nullptr, *counts = nullptr, *offsets = nullptr, *dropped = nullptr;

  // Device scratch, [num_chunks, E]: the counts of each run of `chunk_slots` slots.
  uint32_t* chunk_counts = nullptr;

  PF_HD bool dropless() const { return capacity < 0; }
  PF_HD int num_slots() const { return num_tokens * top_k; }
  PF_HD int64_t num_rows() const {
    return dropless() ? num_slots() : int64_t{num_experts} * capacity;
  }

  // Up to a few thousand slots, each block counts for itself and there is one launch.
  PF_HD int chunk_slots() const {
    return num_slots() <= 4096 ? 4096 : max(2048, num_slots() / 32 + 1);
  }
  PF_HD int num_chunks() const { return ceil_div<uint32_t>(num_slots(), chunk_slots()); }

  // -1 for another rank's expert, and for padding.
  PF_HD int local_expert(int64_t id) const {
    return id >= first_expert && id - first_expert < num_experts ? id - first_expert : -1;
  }

  PF_HD void copy_scale(int64_t token, int expert, int row, int column) const {
    dropless() ? scales.copy(token, 0, row, column)
               : scales.copy(token, expert, row - expert * capacity, column);
  }
};

struct CombineParams {
  DType dtype = DType::kFloat;
  const void* x = nullptr;
  Integers slots;
  Reals weights;  // 1 if absent
  int64_t num_rows = 0, num_tokens = 0, width = 0;
  int top_k = 0;
  void* out = nullptr;

  PF_HD bool holds(int64_t row) const { return 0 <= row && row < num_rows; }
};

struct CombineGradientParams {
  CombineParams forward;
  const void* d_out = nullptr;
  void* d_x = nullptr;
  MutableReals d_weights;
};

void run_gpu(const DispatchParams& params, Stream stream);
void run_cpu(const DispatchParams& params);
void run_gpu(const CombineParams& params, Stream stream);
void run_cpu(const CombineParams& params);
void run_gpu(const CombineGradientParams& params, Stream stream);
void run_cpu(const CombineGradientParams& params);

}  // namespace pf
