// Lets a current clang read the headers of HIP 5.2, which rely on what older ones declared.
#pragma once

extern "C" {
__attribute__((device)) double __ocml_ceil_f64(double);
__attribute__((device)) double __ocml_floor_f64(double);
__attribute__((device)) double __ocml_rint_f64(double);
}

#define __AMDGCN_WAVEFRONT_SIZE 64
#include_next <hip/hip_runtime.h>
#undef __AMDGCN_WAVEFRONT_SIZE  // our own code must do without it
