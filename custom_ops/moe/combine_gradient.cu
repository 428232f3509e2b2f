// The gradient of combine. Each row has one writer, so there are no float atomics: the slot that
// reads it, or else the first of those that do, which follows links through the others.
#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "moe/combine.h"

namespace pf {
namespace {

constexpr int kThreads = 256;

PF_KERNEL(kThreads, 4)
find_readers_kernel(const CombineGradientParams params) {
  const CombineParams& forward = params.forward;
  await_previous_kernel();
  const int64_t slot = grid_thread_idx();
  if (slot >= forward.num_tokens * forward.top_k || !forward.holds(forward.slots[slot])) return;
  RowReaders& readers = params.readers[forward.slots[slot]];
  atomicMax(&readers.not_first, ~static_cast<uint32_t>(slot));
  atomicMax(&readers.after_last, static_cast<uint32_t>(slot) + 1);
}

// A slot after `slot` that reads `row` must exist, and `last` is the last of them.
PF_DEVICE int32_t next_reader(const Integers& slots, int64_t row, int64_t slot, int64_t last) {
  for (int64_t first = slot + 1;; first += kWarpSize) {
    const int64_t own = first + lane_idx();
    const bool reads = own <= last && slots[own] == row;
    if (ballot(reads)) return warp_reduce(reads ? static_cast<uint32_t>(own) : ~0u, Min{});
  }
}

// A warp takes a slot: it sums the weight's gradient, and writes the row's if it is the one reader.
template <class T>
PF_KERNEL(kThreads, 4)
combine_gradient_kernel(const CombineGradientParams params) {
  constexpr int kLength = kVectorLength<T>;
  const CombineParams& forward = params.forward;
  await_previous_kernel();
  const int64_t slot = grid_thread_idx() / kWarpSize;
  if (slot >= forward.num_tokens * forward.top_k) return;

  const int64_t row = forward.slots[slot], token = slot / forward.top_k;
  const bool reads = forward.holds(row) && params.readers;
  const RowReaders readers = reads ? params.readers[row] : RowReaders{};
  const float weight = forward.weights[slot];
  float dot = 0;
  for (int64_t column = lane_idx() * kLength; reads && column < forward.width;
       column += kWarpSize * kLength) {
    const int64_t left = forward.width - column, at = row * forward.width + column;
    const auto x = Vector<T>::load_some(static_cast<const T*>(forward.x) + at, left);
    const auto d_out = Vector<T>::load_some(
        static_cast<const T*>(params.d_out) + token * forward.width + column, left);
    float d_x[kLength];
    PF_UNROLL
    for (int i = 0; i < kLength; ++i) {
      dot += x[i] * d_out[i];
      d_x[i] = weight * d_out[i];
    }
    if (readers.first() == readers.last())
      Vector<T>::round(d_x).store_some(static_cast<T*>(params.d_x) + at, left);
  }
  dot = warp_reduce(dot, Sum{});
  if (lane_idx() == 0) params.d_weights.set(slot, dot);

  if (!reads || slot == readers.last()) return;
  const int32_t next = next_reader(forward.slots, row, slot, readers.last());
  if (lane_idx() == 0) params.next_slots[slot] = next;
}

// A warp takes a row, and writes its gradient if it has several readers.
template <class T>
PF_KERNEL(kThreads, 4)
sum_readers_kernel(const CombineGradientParams params) {
  constexpr int kLength = kVectorLength<T>;
  const CombineParams& forward = params.forward;
  await_previous_kernel();
  const int64_t row = grid_thread_idx() / kWarpSize;
  if (row >= forward.num_rows) return;
  const RowReaders readers = params.readers[row];
  if (readers.first() == readers.last()) return;

  for (int64_t column = lane_idx() * kLength; column < forward.width;
       column += kWarpSize * kLength) {
    const int64_t left = forward.width - column;
    float sums[kLength] = {};
    for (uint32_t slot = readers.first();; slot = params.next_slots[slot]) {
      const auto d_out = Vector<T>::load_some(
          static_cast<const T*>(params.d_out) + slot / forward.top_k * forward.width + column,
          left);
      const float weight = forward.weights[slot];
      PF_UNROLL
      for (int i = 0; i < kLength; ++i) sums[i] += weight * d_out[i];
      if (slot == readers.last()) break;
    }
    Vector<T>::round(sums).store_some(static_cast<T*>(params.d_x) + row * forward.width + column,
                                      left);
  }
}

}  // namespace

void run_gpu(const CombineGradientParams& params, Stream stream) {
  const CombineParams& forward = params.forward;
  const int64_t num_slots = forward.num_tokens * forward.top_k;
  const auto warps = [](int64_t count) {
    return LaunchShape{ceil_div(count, kThreads / kWarpSize), kThreads};
  };
  if (params.readers) {
    fill_zeros(params.d_x, forward.num_rows * forward.width * size_of(forward.dtype), stream);
    fill_zeros(params.readers, forward.num_rows * sizeof(RowReaders), stream);
    launch(find_readers_kernel, {ceil_div(num_slots, kThreads), kThreads}, stream, params);
  }
  dispatch_float_on_host(forward.dtype, [&](auto type) {
    using T = decltype(type);
    launch(combine_gradient_kernel<T>, warps(num_slots), stream, params);
    if (params.readers) launch(sum_readers_kernel<T>, warps(forward.num_rows), stream, params);
  });
}

}  // namespace pf
