// One kernel for every gated activation and every quantised format. Template parameters say which
// chunks there are, and what a thread block does with one.
#pragma once

#include "activation/chunks.cuh"
#include "common/pack.cuh"

namespace pf {

template <class Step, class Chunks>
PF_KERNEL(Step::kMaxThreads, Step::kThreadsPerSm / Step::kMaxThreads)
gated_kernel(const typename Step::Params given, const Chunking chunking,
             const typename Step::Layout layout) {
  const typename Step::Params& params = Step::with_constants(given);
  if (std::is_same_v<Chunks, LiveChunks>) warm_up(given, chunking, layout);

  // A barrier between chunks guards a quantiser's shared memory, and makes it 2% faster too.
  constexpr bool kInStep = Step::kQuantizes;

  // Without counts, a step works out its addresses first, and waits only before its loads.
  Chunks chunks(params.rows, chunking, shared_memory() + Step::kSharedBytes);
  Chunk chunk = chunks.first();
  PF_UNROLL_BY(1)
  do {
    if (chunk.num_written > 0) Step::run(params, layout, chunk);
  } while (chunks.next(chunk, kInStep));
  Step::finish(params);
}

// A lane loads `length` values at a time.
template <class Step>
void launch_gated(typename Step::Params params, int length, Stream stream) {
  const Rows& rows = params.rows;
  const typename Step::Layout layout(params);
  const int64_t units_per_row = layout.units_per_row();
  const bool skips = Step::kSkipsPadding &&
                     LiveChunks::suits(rows, units_per_row, kMaxSharedBytes - Step::kSharedBytes);

  // Many experts want more threads to read their counts.
  const ChunkShape shape = layout.chunk_shape(skips && rows.num_experts > 128 ? 256 : 128);
  const int64_t chunks_per_expert = ceil_div(rows.capacity * units_per_row, shape.units);
  const int64_t num_chunks = rows.num_experts * chunks_per_expert;
  if (num_chunks > INT32_MAX) throw std::length_error("the input is too large for one launch");

  // Only the device knows how many rows are live, so nearly two waves of blocks share them. More
  // would cost small calls their launch time. A quantiser needs no second wave where the first has
  // room for the 128 rows that an expert may get in a decode step. A block costs about 1 ns to
  // launch. On an H100, neither prefetching nor a guess of the counts makes the masked quantiser
  // faster.
  const int64_t wave = runtime::sm_count() * (Step::kThreadsPerSm / shape.threads);
  const int64_t for_decoding = rows.num_experts * ceil_div(128 * units_per_row, shape.units);
  const int64_t blocks =
      Step::kQuantizes && for_decoding <= wave ? wave : wave * 7 / 4 + rows.num_experts / 2;
  const int64_t owned = clamp<int64_t>(blocks / rows.num_experts, 1, chunks_per_expert);
  const Chunking chunking{.units_per_row = units_per_row,
                          .units_each = static_cast<uint32_t>(shape.units),
                          .chunks_per_expert = static_cast<uint32_t>(chunks_per_expert),
                          .num_experts = SmallDivisor(rows.num_experts),
                          .owned = static_cast<uint32_t>(owned),
                          .first_wave = static_cast<uint32_t>(min(wave, owned * rows.num_experts))};

  // The second load of an interleaved pair starts where the first ends.
  if (params.interleaved) {
    const int bytes = length * size_of(params.dtype);
    params.u = static_cast<const char*>(params.g) + bytes;
    if (params.d_g) params.d_u = static_cast<char*>(params.d_g) + bytes;
  }

  if constexpr (Step::kSkipsPadding) {
    if (skips) {
      return launch(gated_kernel<Step, LiveChunks>,
                    {chunking.owned * rows.num_experts, shape.threads,
                     Step::kSharedBytes + LiveChunks::shared_bytes(rows)},
                    stream, params, chunking, layout);
    }
  }

  // A few dense rows can have far more scales to clear than values.
  const int64_t threads =
      max(num_chunks * shape.threads, rows.counts ? 0 : Step::threads_to_finish(params));
  launch(gated_kernel<Step, AllChunks>,
         {blocks_for(threads, shape.threads), shape.threads, Step::kSharedBytes}, stream, params,
         chunking, layout);
}

// Both halves, every row and every tensor must start on a vector boundary.
inline bool allows_vectors(const GatedParams& params) {
  const auto aligned = [](const void* pointer) { return is_aligned(pointer, kVectorBytes); };
  return params.width * size_of(params.dtype) % kVectorBytes == 0 && aligned(params.g) &&
         aligned(params.out) && aligned(params.d_out) && aligned(params.d_g) &&
         (params.interleaved || (aligned(params.u) && aligned(params.d_u)));
}

void round_each_step_on_gpu(const GatedParams& params, Stream stream);

}  // namespace pf
