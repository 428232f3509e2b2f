// The quantising store on a GPU. Each lane holds a run of values, and a block is a few lanes.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "quant/quantizer.h"

namespace pf {

template <class T>
using Run = Pack<T, kRunLength>;

struct RunPlace {
  int64_t input, output;  // of the run's first value
  int left;               // its values that are written
};

template <FormatId kId>
using Codes = Pack<Fp8, kRunLength / format_of(kId).codes_per_byte()>;

template <FormatId kId, class T>
PF_DEVICE Codes<kId> encode(const Run<T>& values, const BlockScale& scale, bool live) {
  constexpr Format kFormat = format_of(kId);
  constexpr int kPerByte = kFormat.codes_per_byte();
  const Ratio ratio(scale.gain, scale.range);
  float scaled[kRunLength];
  PF_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    scaled[i] = kFormat.scaling != Scaling::kFlooredFloat ? rounded_product(values[i], scale.gain)
                : sizeof(T) == 2 ? values[i] * ratio
                                 : values[i] * scale.gain / FloatDivisor(scale.range);
  }

  Codes<kId> codes;
  if constexpr (kFormat.code == Code::kE4m3) {
    codes = codes.round(scaled);
  } else {
    PF_UNROLL
    for (int i = 0; i < codes.kWords; ++i)
      codes.words[i] = encode_word<kFormat.code>(scaled + 4 * kPerByte * i);
  }

  return codes.or_zeros(live && scale.has_codes);
}

// Unless kRagged, the run is whole and its codes are aligned.
template <FormatId kId, bool kRagged, class T>
PF_DEVICE void store_codes(const Run<T>& values, const BlockScale& scale, bool live, void* out,
                           RunPlace place) {
  constexpr int kPerByte = format_of(kId).codes_per_byte();
  const Codes<kId> codes = encode<kId>(values, scale, live);
  Fp8* to = static_cast<Fp8*>(out) + static_cast<uint64_t>(place.output) / kPerByte;
  if constexpr (kRagged && kPerByte == 1) {
    codes.store_some(to, place.left);
  } else if (place.left > 0) {
    codes.store(to);
  }
}

}  // namespace pf
