#include "common/cpu.h"

#include <omp.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>

namespace pf::cpu {
namespace {

constexpr int64_t kValuesPerThread = 1 << 15;
constexpr int kDefaultThreadLimit = 16;  // these ops saturate memory well before that

int environment_number(const char* name) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : 0;
}

// Paddle sets OMP_NUM_THREADS to 1 on import, so that variable cannot carry the user's wish.
int thread_limit() {
  static const int asked = environment_number("PADDLE_FUSED_NUM_THREADS");
  static const int limit = asked > 0 ? asked : min(omp_get_num_procs(), kDefaultThreadLimit);

  // A forked child inherits OpenMP's record of the pool but not its threads, and would hang.
  static const pid_t pool_owner = getpid();
  return getpid() == pool_owner ? limit : 1;
}

}  // namespace

void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  if (count == 0) return;
  const int64_t useful = min(count, count * cost / kValuesPerThread);
  const int threads = useful > 1 ? min<int64_t>(useful, thread_limit()) : 1;
  if (threads == 1) return body(0, count);

  // An exception that left the parallel region would abort the process.
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads)
  for (int part = 0; part < threads; ++part) {
    try {
      body(count * part / threads, count * (part + 1) / threads);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

bool has_avx2() {
#if defined(__x86_64__)
  static const bool answer =
      __builtin_cpu_supports("avx2") && !environment_number("PADDLE_FUSED_NO_AVX2");
  return answer;
#else
  return false;
#endif
}

}  // namespace pf::cpu
