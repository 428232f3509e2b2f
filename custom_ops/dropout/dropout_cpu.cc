#include "common/cpu_convert.h"
#include "dropout/dropout.h"

namespace pf {

void run_cpu(const ApplyMaskParams& params) {
  constexpr int kChunk = 512;
  cpu::parallel_for(
      ceil_div(params.numel, kChunk), kChunk, [&](int64_t first_chunk, int64_t last_chunk) {
        float values[kChunk] = {};
        for (int64_t first = first_chunk * kChunk; first < last_chunk * kChunk; first += kChunk) {
          const int count = min<int64_t>(kChunk, params.numel - first);
          cpu::widen(params.x, params.dtype, first, count, values);
          cpu::vectorized([&] {
            for (int group = 0; group < count; group += 8) {
              const uint32_t keep = params.keep_bits(first + group, min(8, count - group));
#pragma omp simd
              for (int i = 0; i < 8; ++i)
                values[group + i] = params.apply(values[group + i], keep >> i & 1);
            }
          });
          cpu::narrow(values, count, params.out, params.dtype, first);
        }
      });
}

void run_cpu(const MakeMaskParams& params) {
  cpu::parallel_for(ceil_div(params.numel, 8), 8, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) params.bytes[index] = params.byte(index);
  });
}

}  // namespace pf
