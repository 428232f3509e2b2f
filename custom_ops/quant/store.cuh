// The quantising store on a GPU: eight lanes hold a block of values, and write it as FP8.
#pragma once

#include "common/collectives.cuh"
#include "common/pack.cuh"
#include "quant/quantizer.h"

namespace pf {

// One lane's part of a block. Unless kRagged, its vectors are whole and aligned.
template <class T, bool kRagged>
struct BlockStore {
  static constexpr int kLanes = 8, kLength = kVectorLength<T>;
  static constexpr int kParts = kQuantBlock / kLanes / kLength;
  static constexpr int kStride = kLanes * kLength;  // between a lane's vectors

  BlockPlace place;
  Fp8* to;             // this lane's first value
  int left;            // values from there to the end of the row
  bool live, written;  // a block that is written but not live gets zeros

  // The whole warp calls this. Values past the end of the row must be 0.
  PF_DEVICE void operator()(const Quantizer& quantizer, const Vector<T>* values) const {
    float largest = 0.0f;
    PF_UNROLL
    for (int i = 0; i < kParts * kLength; ++i)
      largest = max(fabsf(values[i / kLength][i % kLength]), largest);
    const BlockScale scale = quantizer.scale_for(group_reduce(largest, kLanes, Max{}));
    if (!written) return;

    const Ratio ratio(scale.gain, scale.range);
    PF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      float scaled[kLength];
      PF_UNROLL
      for (int i = 0; i < kLength; ++i)
        scaled[i] = sizeof(T) == 2 ? values[part][i] * ratio : scale.apply(values[part][i]);
      const auto bytes = Pack<Fp8, kLength>::round(scaled).or_zeros(live);
      if (part * kStride >= left) continue;
      if constexpr (kRagged) {
        bytes.store_some(to + part * kStride, left - part * kStride);
      } else {
        bytes.store(to + part * kStride);
      }
    }
    if (lane_idx() % kLanes == 0) quantizer.store(place, live ? scale.bits : 0);
  }
};

}  // namespace pf
