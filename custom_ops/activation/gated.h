// The parameters of the gated kernel: forward or backward. quant/ extends them.
#pragma once

#include "activation/gate.h"
#include "common/views.h"

namespace pf {

// In the masked layout, each expert has `capacity` rows of its own. In the contiguous one, they all
// share so many, and each starts at its offset. Without counts there is one expert, and all is
// live.
struct Rows {
  int64_t num_experts = 1, capacity = 0;
  Integers counts;
  const int32_t* offsets = nullptr;
  int64_t stride = 0;  // from one expert's rows to the next one's, unless they share them

  // Dead rows get zeros from the kernel, or else the whole output does before it.
  bool zero_padding = false, clears_first = false;

  PF_HD int64_t first_live(int64_t expert) const {
    return offsets ? clamp<int64_t>(offsets[expert], 0, capacity) : 0;
  }

  PF_HD int64_t num_live(int64_t expert) const {
    return counts ? clamp<int64_t>(counts[expert], 0, capacity - first_live(expert)) : capacity;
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
