// The parameters of combine, and of its gradient.
#pragma once

#include "common/views.h"

namespace pf {

// A row for each expert, added to that expert's results.
struct ExpertBias {
  const void* rows = nullptr;
  int64_t num_rows = 0;
  Integers experts;  // [T, K]; if absent, choice k is expert k
  bool is_weighted = false;

  // -1 if there is none.
  PF_HD int64_t row_for(int64_t choice, int k) const {
    const int64_t expert = !rows ? -1 : experts ? experts[choice] : k;
    return expert < num_rows ? expert : -1;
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

  // Each is shaped as `out`, and joins the sum after the gain. The second needs the first.
  const void* addends[2] = {};

  bool slots_by_choice = false;      // [K, T]
  bool weights_by_row = false;       // [R]
  const int32_t* lengths = nullptr;  // how many of a token's choices count
  ExpertBias bias;
  bool normalizes = false;  // by the sum of the weights
  float factor = 1;
  bool zero_padding = true;  // or else a token with no row stays unwritten

  PF_HD bool holds(int64_t row) const { return 0 <= row && row < num_rows; }
  PF_HD int num_choices(int64_t token) const { return lengths ? lengths[token] : top_k; }

  PF_HD float weight(int64_t choice, int64_t row) const {
    return !weights ? 1.0f : !weights_by_row ? weights[choice] : holds(row) ? weights[row] : 0.0f;
  }

  // `total` is the sum of the weights that counted.
  PF_HD float gain(float total) const {
    return !normalizes ? factor : total == 0 ? 0.0f : factor / total;
  }

  PF_HD int64_t slot_step() const { return slots_by_choice ? num_tokens : 1; }
  PF_HD int64_t slot_index(int64_t token, int k) const {
    return (slots_by_choice ? token : token * top_k) + k * slot_step();
  }
};

// The first and the last of the slots that read a row. Both words only grow, from 0 for none.
struct RowReaders {
  uint32_t not_first, after_last;

  PF_HD uint32_t first() const { return ~not_first; }
  PF_HD uint32_t last() const { return after_last - 1; }
};

// The gradient of a row that several slots read is their sum, in slot order.
struct CombineGradientParams {
  CombineParams forward;
  const void* d_out = nullptr;
  void* d_x = nullptr;
  MutableReals d_weights;

  // Scratch. The first is null if the rows are empty.
  RowReaders* readers = nullptr;  // by row
  int32_t* next_slots = nullptr;  // by slot: the next that reads its row, unless it is the last
};

void run_gpu(const CombineParams& params, Stream stream);
void run_cpu(const CombineParams& params);
void run_gpu(const CombineGradientParams& params, Stream stream);
void run_cpu(const CombineGradientParams& params);

}  // namespace pf
