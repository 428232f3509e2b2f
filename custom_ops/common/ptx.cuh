// All inline assembly. Each caller tests PF_PTX and has a portable form beside the call.
#pragma once

#include <cstdint>

namespace pf::ptx {

__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float from_half(uint16_t bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

__device__ __forceinline__ uint16_t to_half(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ __forceinline__ void store(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

// Marks the line as the first to leave the caches.
__device__ __forceinline__ void load_once(const void* from, uint32_t (&words)[4]) {
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

__device__ __forceinline__ void load_once(const void* from, uint32_t (&words)[2]) {
  asm volatile("ld.global.cs.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

__device__ __forceinline__ void load_once(const void* from, uint32_t (&words)[1]) {
  asm volatile("ld.global.cs.b32 %0, [%1];" : "=r"(words[0]) : "l"(from));
}

// Left to itself, nvcc passes a row of such loads through one register, each waiting for the last.
__device__ __forceinline__ void load_if(uint32_t condition, const float* from, float& value) {
  asm volatile("{.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p ld.global.f32 %0, [%2];}"
               : "+f"(value)
               : "r"(condition), "l"(from));
}

// The compiler cannot reuse an earlier read.
__device__ __forceinline__ uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

// Stops the compiler from putting off a computation until its first use.
__device__ __forceinline__ void compute_now(int64_t& value) { asm volatile("" : "+l"(value)); }
__device__ __forceinline__ void compute_now(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <class T>
__device__ __forceinline__ void compute_now(const T*& global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
}

// A branch on `value` that does no harm either way. ptxas moves the wait for the previous kernel
// ahead of all that it can, but not across a branch.
__device__ __forceinline__ void branch_on(uint32_t value) {
  asm volatile("{.reg .pred p;\nsetp.eq.u32 p, %0, 0x9e3779b9;\n@p nanosleep.u32 0;}" ::"r"(value)
               : "memory");
}

// sm_80
__device__ __forceinline__ uint32_t to_half_pair(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// sm_80
__device__ __forceinline__ uint32_t to_bfloat16_pair(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// sm_86. The larger magnitude in each half, with either sign.
template <bool kIsHalf, bool kOverlooksNan>
__device__ __forceinline__ uint32_t larger_pair(uint32_t a, uint32_t b) {
  if (kIsHalf && kOverlooksNan) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (kIsHalf && !kOverlooksNan) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (!kIsHalf && kOverlooksNan) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (!kIsHalf && !kOverlooksNan) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// sm_86. The smaller magnitude, or NaN, with the sign of their product.
__device__ __forceinline__ float smaller_magnitude(float a, float b) {
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// sm_89, where PF_PTX_FP8 is set
__device__ __forceinline__ uint32_t to_fp8_pair(float low, float high) {
  uint16_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// sm_90
__device__ __forceinline__ void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// sm_90
__device__ __forceinline__ void announce_start() {
  asm volatile("barrier.cluster.arrive.relaxed;");
}
__device__ __forceinline__ void await_starts() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// sm_90
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// sm_90
__device__ __forceinline__ void* in_block(const void* shared, int rank) {
  void* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(rank));
  return mapped;
}

}  // namespace pf::ptx
