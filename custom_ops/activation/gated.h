// The parameters of the gated kernel: forward or backward. quant/ extends them.
#pragma once

#include "activation/gate.h"
#include "common/views.h"

namespace pf {

// `capacity` rows for each expert. Without counts there is one expert and every row is live.
struct Rows {
  int64_t num_experts = 1, capacity = 0;
  Integers counts;
  bool zero_padding = false;

  PF_HD int64_t num_live(int64_t expert) const {
    return counts ? clamp<int64_t>(counts[expert], 0, capacity) : capacity;
  }
};

enum class Pass : int { kForward, kBackward, kQuantize, kRoundEachStep };

struct GatedParams {
  Pass pass = Pass::kForward;
  DType dtype = DType::kFloat;
  Gate gate;
  Rows rows;
  int64_t width = 0;  // of the output

  // Column j of a row is at row * row_stride + j, or + 2j if interleaved. Without u, it is 1.
  const void *g = nullptr, *u = nullptr;
  int64_t row_stride = 0;
  bool interleaved = false;

  // Under kRoundEachStep: what is added to a row of g, and then to one of u.
  const void* bias = nullptr;
  IndexDivisor bias_width{1};

  void* out = nullptr;

  // The gradients of g and u are laid out as g and u are.
  const void* d_out = nullptr;
  void *d_g = nullptr, *d_u = nullptr;

  bool is_empty() const { return width == 0 || rows.capacity == 0 || rows.num_experts == 0; }
};

void run_gpu(const GatedParams& params, Stream stream);
void run_cpu(const GatedParams& params);

}  // namespace pf
