// Clears an array, wherever it lies.
#pragma once

#include <algorithm>

#include "common/platform.cuh"

namespace pf {

struct ZerosParams {
  void* data = nullptr;
  int64_t bytes = 0;
};

void run_gpu(const ZerosParams& params, Stream stream);

inline void run_cpu(const ZerosParams& params) {
  std::fill_n(static_cast<char*>(params.data), params.bytes, 0);
}

}  // namespace pf
