// One kernel for every gated activation. Template parameters say which chunks there are, and what
// a warp does with one.
#include "activation/steps.cuh"

namespace pf {
namespace {

constexpr int kThreads = 128;

template <class Step, class Chunks>
PF_KERNEL(2 * kThreads, Step::kThreadsPerSm / (2 * kThreads))
gated_kernel(const GatedParams params, const Chunking chunking,
             const typename Step::Layout layout) {
  // Without counts, a step works out its addresses first, and waits only before its loads.
  if (params.rows.counts) await_previous_kernel();
  const Chunks chunks(params.rows, chunking);
  for (uint32_t index = blockIdx.x * num_warps() + warp_idx(); index < chunks.size();
       index += gridDim.x * num_warps()) {
    Step(params, chunking, layout, chunks[index]).run();
  }

  if (params.quantizer.spare_rows) {
    await_previous_kernel();
    const int64_t num_columns = params.rows.num_experts * params.quantizer.num_words();
    for (int64_t column = grid_thread_idx(); column < num_columns; column += num_grid_threads()) {
      params.quantizer.clear_spare_rows(column, params.rows.capacity);
    }
  }
}

template <class Step>
void launch_gated(GatedParams params, int length, Stream stream) {
  using Live = LiveChunks<Step::kUnits>;
  const Rows& rows = params.rows;
  const int64_t units_per_row = Step::units_per_row(params.width);
  const int64_t chunks_per_expert = ceil_div(rows.capacity * units_per_row, Step::kUnits);
  const int64_t num_chunks = rows.num_experts * chunks_per_expert;
  if (num_chunks > INT32_MAX) throw std::length_error("the input is too large for one launch");
  const Chunking chunking{IndexDivisor(units_per_row), IndexDivisor(chunks_per_expert)};
  const typename Step::Layout layout(params);

  // The second load of an interleaved pair starts where the first ends.
  if (params.interleaved) {
    const int bytes = length * size_of(params.dtype);
    params.u = static_cast<const char*>(params.g) + bytes;
    if (params.d_g) params.d_u = static_cast<char*>(params.d_g) + bytes;
  }

  // Only the device knows how many rows are live, so two waves of blocks share them. More would
  // cost small calls their launch time. Many experts want more threads to sum their counts.
  if constexpr (Step::kSkipsPadding) {
    if (Live::suits(rows, chunking)) {
      const int threads = rows.num_experts > kThreads ? 2 * kThreads : kThreads;
      const int64_t blocks = min<int64_t>(blocks_for(num_chunks * kWarpSize, threads),
                                          2 * runtime::sm_count() * Step::kThreadsPerSm / threads);
      return launch(gated_kernel<Step, Live>, {blocks, threads, Live::shared_bytes(rows)}, stream,
                    params, chunking, layout);
    }
  }
  launch(gated_kernel<Step, AllChunks<Step::kUnits>>,
         {blocks_for(num_chunks * kWarpSize, kThreads), kThreads}, stream, params, chunking,
         layout);
}

// Both halves, every row and every tensor must start on a vector boundary.
bool allows_vectors(const GatedParams& params) {
  const auto aligned = [](const void* pointer) { return is_aligned(pointer, kVectorBytes); };
  return params.width * size_of(params.dtype) % kVectorBytes == 0 && aligned(params.g) &&
         aligned(params.out) && aligned(params.d_out) && aligned(params.d_g) &&
         (params.interleaved || (aligned(params.u) && aligned(params.d_u)));
}

template <class Values>
void launch_pass(const GatedParams& params, Stream stream) {
  using T = typename Values::Element;
  constexpr int kLength = Values::kLength;

  // A small input is done sooner with half the work for each of twice the threads.
  if constexpr (kLength > 1) {
    const int64_t vectors_per_sm =
        params.rows.capacity * params.width / kLength / runtime::sm_count();
    if (params.pass == Pass::kForward && !params.rows.counts && vectors_per_sm <= 2048)
      return launch_gated<Forward<Values, 1>>(params, kLength, stream);
  }
  if (params.pass == Pass::kForward) launch_gated<Forward<Values>>(params, kLength, stream);
  if (params.pass == Pass::kBackward) launch_gated<Backward<Values>>(params, kLength, stream);
  if (params.pass == Pass::kQuantize)
    launch_gated<Quantize<T, kLength == 1>>(params, kVectorLength<T>, stream);
}

}  // namespace

void run_gpu(const GatedParams& params, Stream stream) {
  if (params.width == 0 || params.rows.capacity == 0 || params.rows.num_experts == 0) return;
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (allows_vectors(params)) {
      launch_pass<Vector<T>>(params, stream);
    } else {
      launch_pass<Single<T>>(params, stream);
    }
  });
}

}  // namespace pf
