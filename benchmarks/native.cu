// The benchmarks' own kernels, behind a C interface: the streaming limit, and a launcher for
// FastDeploy's masked SwiGLU when its source is given.
#include <cuda_bf16.h>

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

#ifdef FASTDEPLOY_KERNEL
// What that kernel expects of FastDeploy's helper.h.
template <class T, int N>
struct alignas(sizeof(T) * N) AlignedVector {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
};

template <class T, int N>
__device__ void Load(const T* from, AlignedVector<T, N>* to) {
  *to = *reinterpret_cast<const AlignedVector<T, N>*>(from);
}

template <class T, int N>
__device__ void Store(const AlignedVector<T, N>& from, T* to) {
  *reinterpret_cast<AlignedVector<T, N>*>(to) = from;
}

#include FASTDEPLOY_KERNEL

// FastDeploy always launches 256 blocks of 512 threads.
extern "C" void fastdeploy_swiglu(__nv_bfloat16* out, const __nv_bfloat16* x, const int* counts,
                                  int64_t experts, int64_t capacity, int64_t width,
                                  cudaStream_t queue) {
  group_swiglu_with_masked_kernel<int, __nv_bfloat16, 8>
      <<<256, 512, 0, queue>>>(out, x, counts, experts, capacity, width);
}
#endif
