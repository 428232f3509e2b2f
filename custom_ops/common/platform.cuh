// The only place that tells CUDA, HIP, the test emulator and plain host code apart.
//
// Every compiler gets PF_HD, PF_UNROLL, PF_PTX and PF_AMDGCN. A kernel compiler also gets
// kWarpSize, the lane primitives and `runtime`. Lane primitives need the whole warp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/environment.h"

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#endif

#if defined(__HIP__) || defined(__CUDACC__)
#define PF_HD __host__ __device__ __forceinline__
#define PF_DEVICE __device__ __forceinline__
#define PF_OUT_OF_LINE __device__ __noinline__
#define PF_PRAGMA(text) _Pragma(#text)
#define PF_UNROLL PF_PRAGMA(unroll)
#define PF_UNROLL_BY(count) PF_PRAGMA(unroll count)
#else
#define PF_HD inline
#define PF_DEVICE inline
#define PF_OUT_OF_LINE
#define PF_UNROLL
#define PF_UNROLL_BY(count)
#endif

// The NVIDIA architecture being compiled for, such as 900. Portable code runs where it is 0.
#if defined(__CUDA_ARCH__) && !defined(__HIP__)
#define PF_PTX __CUDA_ARCH__
#include "common/ptx.cuh"
#else
#define PF_PTX 0
#endif

// CUDA 11.8 and 12.0 allow the FP8 conversion only from sm_90, though sm_89 has it.
#if PF_PTX >= 900 || (PF_PTX == 890 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201)
#define PF_PTX_FP8 1
#else
#define PF_PTX_FP8 0
#endif

#if defined(__HIP_DEVICE_COMPILE__)
#define PF_AMDGCN 1
#else
#define PF_AMDGCN 0
#endif

namespace pf {

using Stream = void*;

struct LaunchShape {
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster =
      1;  // so many blocks in a row run together, and can reach each other's shared memory
};

}  // namespace pf

#if defined(PF_EMULATED_LANES)
#include "emulator/emulator.h"

#elif defined(__HIP__) || defined(__CUDACC__)

#if defined(__HIP__)
#define PF_API(name) hip##name
#define PF_KERNEL(max_threads, min_blocks) __global__ void __launch_bounds__(max_threads)
#else
#define PF_API(name) cuda##name
// An sm_75 SM holds only 1,024 threads, so it gets no wish for a number of blocks.
#define PF_KERNEL(max_threads, min_blocks) \
  __global__ void __launch_bounds__(max_threads, PF_PTX == 750 ? 1 : (min_blocks))
#endif

namespace pf {

#if defined(__HIP__)
// AMD's compilers give no constant for this, so `launch` checks the card.
constexpr int kWarpSize = 64;
using LaneMask = uint64_t;

PF_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl(word, lane); }
PF_DEVICE uint32_t shuffle_xor_word(uint32_t word, int mask) { return __shfl_xor(word, mask); }
PF_DEVICE LaneMask ballot(bool vote) { return __ballot(vote); }
PF_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#else
constexpr int kWarpSize = 32;
using LaneMask = uint32_t;

PF_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl_sync(~0u, word, lane); }
PF_DEVICE uint32_t shuffle_xor_word(uint32_t word, int mask) {
  return __shfl_xor_sync(~0u, word, mask);
}
PF_DEVICE LaneMask ballot(bool vote) { return __ballot_sync(~0u, vote); }
PF_DEVICE void sync_warp() { __syncwarp(); }
#endif

// Also a barrier.
PF_DEVICE bool any_in_block(bool vote) { return __syncthreads_or(vote); }

// Kernels use dynamic shared memory only, so the emulator can bound and poison all of it.
PF_DEVICE char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

// On sm_90 a kernel starts while the one before it still runs. Every kernel calls this before it
// touches what that one may write; it then lets its own successor start.
PF_DEVICE void await_previous_kernel() {
#if PF_PTX >= 900
  ptx::await_previous_kernel();
#endif
}

// Reads each cache line of a kernel's parameters while the previous kernel still runs. Later, those
// misses would add up to a quarter of a microsecond.
template <class... Params>
PF_DEVICE void warm_up([[maybe_unused]] const Params&... params) {
#if PF_PTX >= 900
  uint32_t mixed = 0;
  const auto touch = [&](const auto& one) {
    PF_UNROLL
    for (int i = sizeof one / 4 - 1; i >= 0; i -= 16)
      mixed ^= reinterpret_cast<const uint32_t*>(&one)[i];
  };
  (touch(params), ...);
  ptx::branch_on(mixed);
#endif
}

// Clusters, which common/cluster.cuh wraps. No launch asks for one where there are none.
#if PF_PTX >= 900
constexpr bool kHasClusters = true;
using ptx::announce_start, ptx::await_starts, ptx::in_block, ptx::sync_cluster;
#else
constexpr bool kHasClusters = false;
PF_DEVICE void announce_start() {}
PF_DEVICE void await_starts() {}
PF_DEVICE void sync_cluster() {}
PF_DEVICE void* in_block(const void*, int) { return nullptr; }
#endif

namespace runtime {

#if defined(__HIP__)
constexpr const char* kName = "hip";
constexpr auto kSmCountAttribute = hipDeviceAttributeMultiprocessorCount;
#else
constexpr const char* kName = "cuda";
constexpr auto kSmCountAttribute = cudaDevAttrMultiProcessorCount;
#endif
constexpr bool kRunsOnHostMemory = false;

inline void check(PF_API(Error_t) status) {
  if (status == PF_API(Success)) return;
  (void)PF_API(GetLastError)();  // or the next library to launch would report it
  throw std::runtime_error(std::string(kName) + " error: " + PF_API(GetErrorString)(status));
}

inline int device() {
  int id;
  check(PF_API(GetDevice)(&id));
  return id;
}

inline void set_device(int id) { check(PF_API(SetDevice)(id)); }

inline int sm_count() {
  int count;
  check(PF_API(DeviceGetAttribute)(&count, kSmCountAttribute, device()));
  return count;
}

inline bool is_capturing(Stream stream) {
  PF_API(StreamCaptureStatus) status;
  check(PF_API(StreamIsCapturing)(static_cast<PF_API(Stream_t)>(stream), &status));
  return status != PF_API(StreamCaptureStatusNone);
}

inline void fill_zeros(void* data, size_t bytes, Stream stream) {
  check(PF_API(MemsetAsync)(data, 0, bytes, static_cast<PF_API(Stream_t)>(stream)));
}

// The source may be freed on return.
inline void upload(void* to, const void* from, size_t bytes, Stream stream) {
  check(PF_API(MemcpyAsync)(to, from, bytes, PF_API(MemcpyHostToDevice),
                            static_cast<PF_API(Stream_t)>(stream)));
}

#if defined(__HIP__)
inline void require_wide_wavefronts() {
  thread_local int accepted_device = -1;
  const int current = device();
  if (current == accepted_device) return;
  int lanes;
  check(hipDeviceGetAttribute(&lanes, hipDeviceAttributeWarpSize, current));
  if (lanes != kWarpSize) {
    throw std::runtime_error("GPU " + std::to_string(current) + " has wavefronts of " +
                             std::to_string(lanes) + " lanes, and paddle_fused's kernels need 64");
  }
  accepted_device = current;
}

inline int resident_clusters(const void*, LaunchShape) { return 0; }

inline void launch(const void* kernel, LaunchShape shape, Stream stream, void** arguments) {
  require_wide_wavefronts();
  check(hipLaunchKernel(kernel, dim3(shape.blocks), dim3(shape.threads), arguments,
                        shape.shared_bytes, static_cast<hipStream_t>(stream)));
}
#else
inline bool dependent_launch_is_on() {
  static const bool answer =
      environment_number("PADDLE_FUSED_PDL", 1) && environment_number("FD_ENABLE_PDL", 1);
  return answer;
}

// Asks the code rather than the card: PTX for an older card runs on sm_90, without its features.
inline bool is_built_for_sm90(const void* kernel) {
  thread_local int known_device = -1;
  thread_local bool answer = false;
  if (const int current = device(); current != known_device) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    answer = attributes.ptxVersion >= 90;
    known_device = current;
  }
  return answer;
}

struct LaunchConfig : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2] = {};

  explicit LaunchConfig(LaunchShape shape) : cudaLaunchConfig_t{} {
    gridDim = dim3(shape.blocks);
    blockDim = dim3(shape.threads);
    dynamicSmemBytes = shape.shared_bytes;
    attrs = attributes;
    if (shape.cluster > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(shape.cluster),
                                                             1, 1};
  }

  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes[numAttrs].id = id;
    return attributes[numAttrs++].val;
  }
};

// How many such clusters the card runs at once. Registers decide that for our kernels, and not
// shared memory. The answer takes the driver longer than a launch, so it is kept.
inline int resident_clusters(const void* kernel, LaunchShape shape) {
  struct Answer {
    int device;
    const void* kernel;
    int threads, cluster, count;
  };
  thread_local std::vector<Answer> answers;
  const int current = device();
  for (const Answer& known : answers) {
    if (known.device == current && known.kernel == kernel && known.threads == shape.threads &&
        known.cluster == shape.cluster)
      return known.count;
  }

  int count = 0;
  shape.blocks = shape.cluster;
  const LaunchConfig config(shape);
  if (is_built_for_sm90(kernel) &&
      (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ||
       cudaOccupancyMaxActiveClusters(&count, kernel, &config))) {
    (void)cudaGetLastError();  // this card, or this part of one, has no cluster so large
  }
  answers.push_back({current, kernel, shape.threads, shape.cluster, count});
  return count;
}

inline void launch(const void* kernel, LaunchShape shape, Stream stream, void** arguments) {
  LaunchConfig config(shape);
  config.stream = static_cast<cudaStream_t>(stream);
  if (dependent_launch_is_on() && is_built_for_sm90(kernel)) {
    config.add(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}
#endif

template <class... Args>
void launch(void (*kernel)(Args...), LaunchShape shape, Stream stream, Args... args) {
  void* arguments[] = {&args...};
  launch(reinterpret_cast<const void*>(kernel), shape, stream, arguments);
}

}  // namespace runtime
}  // namespace pf

#undef PF_API
#endif
