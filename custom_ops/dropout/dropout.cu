// x is read as a flat run of vectors whatever its rows are; only the mask look-up follows the
// window.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "dropout/dropout.h"

namespace pf {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;

template <class T>
PF_KERNEL(kThreads, 6)
apply_mask_kernel(const ApplyMaskParams params) {
  constexpr int kLength = kVectorLength<T>, kStep = kThreads * kLength;
  await_previous_kernel();
  const int64_t start = int64_t{blockIdx.x} * kVectorsPerThread * kStep + thread_idx() * kLength;

  const Ratio boost(1.0f, params.keep_prob);
  Vector<T> x[kVectorsPerThread];
  uint32_t keep[kVectorsPerThread];
  PF_UNROLL
  for (int part = 0; part < kVectorsPerThread; ++part) {
    const int64_t first = start + part * kStep;
    x[part] = Vector<T>::load_some(static_cast<const T*>(params.x) + first, params.numel - first);
  }
  PF_UNROLL
  for (int part = 0; part < kVectorsPerThread; ++part) {
    const int64_t first = start + part * kStep, left = params.numel - first;
    keep[part] = left > 0 ? params.keep_bits(first, min<int64_t>(left, kLength)) : 0;
  }

  PF_UNROLL
  for (int part = 0; part < kVectorsPerThread; ++part) {
    const int64_t first = start + part * kStep;
    float out[kLength];
    PF_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const bool kept = keep[part] >> i & 1;
      out[i] = sizeof(T) == 2 ? (kept ? x[part][i] * boost : 0.0f) : params.apply(x[part][i], kept);
    }
    Vector<T>::round(out).store_some(static_cast<T*>(params.out) + first, params.numel - first);
  }
}

PF_KERNEL(kThreads, 1)
make_mask_kernel(const MakeMaskParams params) {
  await_previous_kernel();
  for (int64_t index = grid_thread_idx(); 8 * index < params.numel; index += num_grid_threads()) {
    params.bytes[index] = params.byte(index);
  }
}

}  // namespace

void run_gpu(const ApplyMaskParams& params, Stream stream) {
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t blocks = ceil_div(params.numel, kThreads * kVectorsPerThread * kVectorLength<T>);
    launch(apply_mask_kernel<T>, {blocks, kThreads}, stream, params);
  });
}

void run_gpu(const MakeMaskParams& params, Stream stream) {
  launch(make_mask_kernel, {blocks_for(ceil_div(params.numel, 8), kThreads), kThreads}, stream,
         params);
}

}  // namespace pf
