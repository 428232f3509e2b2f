// The parameters of combine, and of its gradient.
#pragma once

#include "common/views.h"

namespace pf {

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

void run_gpu(const CombineParams& params, Stream stream);
void run_cpu(const CombineParams& params);
void run_gpu(const CombineGradientParams& params, Stream stream);
void run_cpu(const CombineGradientParams& params);

}  // namespace pf
