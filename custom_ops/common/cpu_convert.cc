#include "common/cpu_convert.h"

namespace pf::cpu {
namespace {

// The step becomes a constant, so that the loops vectorise.
template <class Visit>
void dispatch(DType dtype, int step, Visit visit) {
  vectorized([&] {
    if (dtype == DType::kFp8) return visit(Fp8{}, 1);
    dispatch_float(dtype, [&](auto type) {
      if (step == 1) {
        visit(type, 1);
      } else {
        visit(type, 2);
      }
    });
  });
}

}  // namespace

void widen(const void* from, DType dtype, int64_t first, int64_t count, float* values, int step) {
  dispatch(dtype, step, [=](auto type, int stride) {
    const auto* source = static_cast<const decltype(type)*>(from) + first;
    float* const target = values;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) target[i] = to_float(source[i * stride]);
  });
}

void narrow(const float* values, int64_t count, void* to, DType dtype, int64_t first, int step) {
  dispatch(dtype, step, [=](auto type, int stride) {
    using T = decltype(type);
    const float* const source = values;
    T* target = static_cast<T*>(to) + first;
    for (int64_t i = 0, end = count; i < end; ++i) target[i * stride] = from_float<T>(source[i]);
  });
}

}  // namespace pf::cpu
