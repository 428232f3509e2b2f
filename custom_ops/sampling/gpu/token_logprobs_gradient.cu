// The gradient of token_logprobs: one stream from the logits to their gradient, between two small
// kernels.
#include "common/pack.cuh"
#include "common/write_each.cuh"
#include "sampling/core/token_logprobs.h"

namespace pf {
namespace {

using Params = TokenLogprobsGradientParams;

constexpr int kThreads = 256, kLoads = 2;

struct PrepareRows {
  Params params;
  PF_DEVICE void write(int64_t row) const { params.prepare(row); }
};

struct RewriteTokens {
  Params params;
  PF_DEVICE void write(int64_t index) const { params.rewrite(index); }
};

// Vectors are aligned to memory and not to the row, so an odd vocabulary moves as fast as any.
template <class T>
PF_KERNEL(kThreads, 6)
softmax_gradient_kernel(const Params params, const uint32_t blocks_per_row) {
  constexpr int kLength = kVectorLength<T>;
  const Scores& logits = params.given.logits;
  const uint32_t row = blockIdx.x / blocks_per_row;
  const T* from = static_cast<const T*>(logits.data) + row * logits.row_stride;
  T* to = static_cast<T*>(params.d_logits.data) + int64_t{row} * logits.width;
  const int lead = int64_t{row} * logits.width % kLength;
  const auto start_of = [&](int i) {
    const int vector = ((blockIdx.x - row * blocks_per_row) * kLoads + i) * kThreads + thread_idx();
    return vector * kLength - lead;
  };

  // The kernel that prepares the rows has itself waited for the inputs.
  Vector<T> loaded[kLoads];
  PF_UNROLL
  for (int i = 0; i < kLoads; ++i) {
    const int first = max(start_of(i), 0), count = min(start_of(i) + kLength, logits.vocab) - first;
    loaded[i] = count == kLength && is_aligned(from + first, kVectorBytes)
                    ? Vector<T>::load_once(from + first)
                    : Vector<T>::gather(from + first, count, from_float<T>(-kInfinity));
  }
  await_previous_kernel();

  const RowGradient gradient = params.rows[row];
  PF_UNROLL
  for (int i = 0; i < kLoads; ++i) {
    float values[kLength];
    PF_UNROLL
    for (int j = 0; j < kLength; ++j) values[j] = gradient(loaded[i][j]);
    const int first = max(start_of(i), 0);
    Vector<T>::round(values).store_some(to + first,
                                        min(start_of(i) + kLength, logits.width) - first);
  }
}

}  // namespace

void run_gpu(const Params& params, Stream stream) {
  const Scores& logits = params.given.logits;
  if (params.kept().width)
    fill_zeros(params.d_logits.data, logits.num_rows * logits.width * size_of(logits.dtype),
               stream);
  write_each(PrepareRows{params}, logits.num_rows, stream);
  if (!params.kept().width) {
    dispatch_float_on_host(logits.dtype, [&](auto type) {
      constexpr int kLength = kVectorLength<decltype(type)>;
      const uint32_t blocks_per_row = ceil_div(
          logits.width + (logits.width % kLength ? kLength : 0), kLoads * kThreads * kLength);
      launch(softmax_gradient_kernel<decltype(type)>, {logits.num_rows * blocks_per_row, kThreads},
             stream, params, blocks_per_row);
    });
  }
  write_each(RewriteTokens{params}, logits.num_rows * params.rewritten_per_row(), stream);
}

}  // namespace pf
