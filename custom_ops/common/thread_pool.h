// The threads of the CPU kernels. OpenMP's would not do: its pool is shared with other libraries,
// and hangs in the child if any of them used it before a fork.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

namespace pf::cpu {

// Workers start when first needed and never end, so a pool must not be destroyed.
class ThreadPool {
 public:
  ~ThreadPool() = delete;

  // Calls `run_part` for 0 to `parts` - 1, on the caller and up to `parts` - 1 workers. Rethrows
  // an exception once all parts have ended. Several threads may call this at once.
  void run(int parts, const std::function<void(int)>& run_part);

 private:
  struct Job;
  using Lock = std::unique_lock<std::mutex>;

  void start_workers(int wanted);
  void work();
  void run_next_part(Job& job, Lock& lock);

  std::mutex mutex_;  // guards all below, and each Job
  std::condition_variable job_opened_;
  std::list<Job*> open_jobs_;               // those with a part that nobody has started
  std::atomic<bool> has_open_jobs_{false};  // may be read without the lock
  int workers_ = 0;
};

}  // namespace pf::cpu
