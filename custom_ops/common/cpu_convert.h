// Moves runs of values between a tensor's type and fp32 buffers, for the CPU kernels.
#pragma once

#include "common/cpu.h"
#include "common/dtype.h"

namespace pf::cpu {

// values[i] = from[first + i * step], for a step of 1 or 2.
void widen(const void* from, DType dtype, int64_t first, int64_t count, float* values,
           int step = 1);

// to[first + i * step] = values[i], rounded.
void narrow(const float* values, int64_t count, void* to, DType dtype, int64_t first, int step = 1);

}  // namespace pf::cpu
