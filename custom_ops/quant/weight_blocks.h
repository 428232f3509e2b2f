// Quantises a grouped GEMM's weights to FP8, with a float scale for each square block. They come as
// [E, K, N], and go out as [E, N, K], which is how DeepGEMM reads them.
#pragma once

#include "quant/quantizer.h"

namespace pf {

struct WeightBlocksParams {
  static constexpr int kSide = 128;

  Reals weights;
  int64_t num_experts = 0, depth = 0, width = 0;  // K and N, in whole blocks
  Fp8* codes = nullptr;
  float* scales = nullptr;  // [E, N / kSide, K / kSide]

  PF_HD int64_t num_blocks() const { return num_experts * (depth / kSide) * (width / kSide); }

  // Of the first value of the block that has this scale.
  struct Corner {
    int64_t weight, code;
  };

  PF_HD Corner corner_of(int64_t block) const {
    const int64_t k = block % (depth / kSide) * kSide, row = block / (depth / kSide) * kSide;
    return {(row / width * depth + k) * width + row % width, row * depth + k};
  }

  // A block is scaled as a token is.
  Quantizer quantizer;
  PF_HD BlockScale scale_for(float largest) const {
    return quantizer.scale_for<FormatId::kFp8Token>(largest, 0);
  }
};

void run_gpu(const WeightBlocksParams& params, Stream stream);
void run_cpu(const WeightBlocksParams& params);

}  // namespace pf
