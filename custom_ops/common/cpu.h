// Threads, floating-point mode and vector instructions for the CPU kernels.
#pragma once

#include <fenv.h>

#include <functional>

#include "common/math.h"

namespace pf::cpu {

// While it lives, this thread rounds to nearest, keeps denormals and traps nothing. Callers may
// have set otherwise: Paddle's Predictor flushes denormals. Far cheaper than saving the whole
// `fenv_t`.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    fegetmode(&callers_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultFloatMode() { fesetmode(&callers_); }

  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  femode_t callers_;
};

// Splits [0, count) into ranges and runs them on the thread pool. `cost` is the number of values
// that one index stands for; small jobs stay on the calling thread. `body` runs in the default
// floating-point mode.
void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

bool has_avx2();

#if defined(__x86_64__)
template <class Body>
__attribute__((target("avx2"), flatten)) void run_with_avx2(Body& body) {
  body();
}
#endif

template <class Body>
__attribute__((flatten, noinline)) void run_portably(Body& body) {
  body();
}

// Compiles `body` and all it calls twice, and runs the form that the processor supports.
// Neither form fuses multiplies with adds, so they give the same bits.
template <class Body>
void vectorized(Body body) {
#if defined(__x86_64__)
  if (has_avx2()) return run_with_avx2(body);
#endif
  run_portably(body);
}

// Folds `value(i)` over a multiple of 8 indices. Eight running results let the loop vectorise.
template <class Value, class Op>
float fold(int count, float start, Value value, Op op) {
  float lanes[8] = {start, start, start, start, start, start, start, start};
  for (int first = 0; first < count; first += 8) {
#pragma omp simd
    for (int i = 0; i < 8; ++i) lanes[i] = op(lanes[i], value(first + i));
  }
  for (int i = 1; i < 8; ++i) lanes[0] = op(lanes[0], lanes[i]);
  return lanes[0];
}

template <class Value>
float sum_of(int count, Value value) {
  return fold(count, 0.0f, value, [](float sum, float x) { return sum + x; });
}

// Ignores NaN.
template <class Value>
float max_of(int count, Value value) {
  return fold(count, -kInfinity, value, [](float best, float x) { return max(x, best); });
}

}  // namespace pf::cpu
