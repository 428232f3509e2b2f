// The quantising store on the CPU.
#pragma once

#include "common/cpu_convert.h"
#include "quant/quantizer.h"

namespace pf {

// Writes `count` values as FP8, and the scales of their blocks from `place` on. `values` is
// overwritten, and must be padded with zeros to whole blocks.
inline void store_blocks(const Quantizer& quantizer, BlockPlace place, bool live, float* values,
                         int count, Fp8* to) {
  cpu::vectorized([&] {
    for (float* block = values; block < values + count; block += kQuantBlock) {
      const float largest = cpu::max_of(kQuantBlock, [&](int i) { return fabsf(block[i]); });
      const BlockScale scale = quantizer.scale_for(largest);
      for (int i = 0; i < kQuantBlock; ++i) block[i] = scale.apply(block[i]);
      quantizer.store(place, live ? scale.bits : 0);
      ++place.block;
    }
  });
  cpu::narrow(values, count, to, DType::kFp8, 0);
}

}  // namespace pf
