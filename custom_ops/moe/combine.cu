// Each token gathers its own rows, so there are no atomics and the sum is in slot order.
#include <tuple>

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "moe/combine.h"

namespace pf {
namespace {

constexpr int kThreads = 256;

// Each option and each type costs registers. With the plain call's as constants, an SM holds five
// blocks that all have four loads in flight, which is 5% faster.
PF_HD CombineParams as_plain(CombineParams params) {
  params.slots.dtype = DType::kInt32;
  params.weights.dtype = DType::kFloat;
  params.slots_by_choice = params.normalizes = false;
  params.lengths = nullptr;
  params.factor = 1;
  return params;
}

bool is_plain(const CombineParams& params) {
  const auto constants = [](const CombineParams& p) {
    return std::make_tuple(p.slots.dtype, p.weights ? p.weights.dtype : DType::kFloat,
                           p.slots_by_choice, p.normalizes, p.lengths, p.factor);
  };
  return constants(params) == constants(as_plain(params));
}

// Only with kBatch of 1 may rows be unaligned, or have a bias.
template <class T, int kBatch, bool kIsPlain>
PF_KERNEL(kThreads, kIsPlain ? 5 : 4)
combine_kernel(const CombineParams given, const IndexDivisor items_per_row) {
  const CombineParams& params = kIsPlain ? as_plain(given) : given;
  constexpr int kLength = kVectorLength<T>;
  constexpr bool kAligned = kBatch > 1;
  await_previous_kernel();
  const auto [token, item] = items_per_row.divide(grid_thread_idx());
  if (token >= params.num_tokens) return;
  const int64_t column = item * kLength, left = params.width - column;
  const T* x = static_cast<const T*>(params.x) + column;
  const int count = params.num_choices(token);

  float sums[kLength] = {}, total = 0;
  for (int first = 0; first < count; first += kBatch) {
    int64_t rows[kBatch];
    float weights[kBatch];
    params.slots.gather<kBatch>(params.slot_index(token, first), params.slot_step(), count - first,
                                rows);
    if (params.weights)
      params.weights.gather<kBatch>(token * params.top_k + first, 1, count - first, weights);

    Vector<T> values[kBatch] = {};
    PF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if (!params.holds(rows[k])) continue;
      const T* from = x + rows[k] * params.width;
      values[k] = kAligned ? Vector<T>::load(from) : Vector<T>::load_some(from, left);
    }
    PF_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      // A skipped slot adds 0 * 0, whatever its weight.
      weights[k] = !params.holds(rows[k]) ? 0.0f : params.weights ? weights[k] : 1.0f;
      total += weights[k];
      PF_UNROLL
      for (int i = 0; i < kLength; ++i) sums[i] += weights[k] * values[k][i];
    }

    if (kAligned || !params.holds(rows[0])) continue;
    if (const int64_t row = params.bias.row_for(token * params.top_k + first); row >= 0) {
      const auto bias = Vector<T>::load_some(
          static_cast<const T*>(params.bias.rows) + row * params.width + column, left);
      PF_UNROLL
      for (int i = 0; i < kLength; ++i)
        sums[i] += (params.bias.is_weighted ? weights[0] : 1.0f) * bias[i];
    }
  }
  const float gain = params.gain(total);
  PF_UNROLL
  for (float& sum : sums) sum *= gain;
  Vector<T>::round(sums).store_some(static_cast<T*>(params.out) + token * params.width + column,
                                    left);
}

}  // namespace

void run_gpu(const CombineParams& params, Stream stream) {
  const auto launch_for = [&](auto type) {
    using T = decltype(type);
    const int64_t items_per_row = ceil_div(params.width, kVectorLength<T>);
    const bool aligned = params.width % kVectorLength<T> == 0 && is_aligned(params.x, kVectorBytes);
    launch(!aligned || params.bias.rows ? combine_kernel<T, 1, false>
           : is_plain(params)           ? combine_kernel<T, 4, true>
                                        : combine_kernel<T, 4, false>,
           {ceil_div(params.num_tokens * items_per_row, kThreads), kThreads}, stream, params,
           IndexDivisor(items_per_row));
  };
  if (params.dtype == DType::kFp8) {
    launch_for(Fp8{});
  } else {
    dispatch_float_on_host(params.dtype, launch_for);
  }
}

}  // namespace pf
