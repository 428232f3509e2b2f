// The streaming limit of the benchmarks, behind a C interface.
#include <cstdint>

constexpr int kThreads = 256, kLoads = 4;

// Each block reads its share of the input and writes its share of the output, and does nothing
// else.
__global__ void stream_kernel(const uint4* in, int64_t num_in, int in_each, uint4* out,
                              int64_t num_out, int out_each) {
  uint4 sum{};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int own = i * kThreads + threadIdx.x;
    const int64_t at = int64_t{blockIdx.x} * in_each + own;
    const uint4 value = own < in_each && at < num_in ? in[at] : uint4{};
    sum = {sum.x ^ value.x, sum.y ^ value.y, sum.z ^ value.z, sum.w ^ value.w};
  }
  for (int own = threadIdx.x; own < out_each; own += kThreads) {
    const int64_t at = int64_t{blockIdx.x} * out_each + own;
    if (at < num_out) out[at] = sum;
  }
  if ((sum.x ^ sum.y ^ sum.z ^ sum.w) == 0x12345678) out[0] = sum;  // keeps every load alive
}

extern "C" void stream(const uint4* in, int64_t in_bytes, uint4* out, int64_t out_bytes,
                       int64_t vectors_per_thread, cudaStream_t queue) {
  const int64_t num_in = (in_bytes + 15) / 16, num_out = (out_bytes + 15) / 16,
                each = kThreads * vectors_per_thread;
  const int64_t blocks = ((num_in > num_out ? num_in : num_out) + each - 1) / each;
  const auto share = [=](int64_t count) {
    return static_cast<int>(((count + blocks - 1) / blocks + 7) / 8 * 8);
  };
  stream_kernel<<<blocks, kThreads, 0, queue>>>(in, num_in, share(num_in), out, num_out,
                                                share(num_out));
}
