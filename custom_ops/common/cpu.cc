#include "common/cpu.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>

#include "common/cpu_quota.h"
#include "common/environment.h"
#include "common/thread_pool.h"

namespace pf::cpu {
namespace {

constexpr int64_t kValuesPerThread = 1 << 15;
constexpr int kDefaultThreadLimit = 16;  // these ops saturate memory well before that

int cores_in_affinity() {
  cpu_set_t cores;  // the call fails only on a machine with more cores than this holds
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

// Paddle sets OMP_NUM_THREADS to 1 on import, so that variable cannot carry the user's wish.
int choose_thread_limit() {
  if (const int asked = environment_number("PADDLE_FUSED_NUM_THREADS"); asked > 0) return asked;
  return min(min(cores_in_affinity(), cores_in_quota()), kDefaultThreadLimit);
}

ThreadPool* pool = new ThreadPool;
std::atomic<int> chosen_thread_limit{0};

// A forked child has none of the workers, and may inherit the pool's lock while it is held.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  pool = new ThreadPool;
  chosen_thread_limit = 0;
});

int thread_limit() {
  if (chosen_thread_limit == 0) chosen_thread_limit = choose_thread_limit();
  return chosen_thread_limit;
}

}  // namespace

void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  if (count == 0) return;
  const int64_t useful = min(count, count * cost / kValuesPerThread);
  const int parts = useful > 1 ? min<int64_t>(useful, thread_limit()) : 1;
  const auto run_part = [&](int part) {
    const DefaultFloatMode float_mode;
    body(count * part / parts, count * (part + 1) / parts);
  };
  if (parts == 1) return run_part(0);
  pool->run(parts, run_part);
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
