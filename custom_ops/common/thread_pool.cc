#include "common/thread_pool.h"

#include <chrono>
#include <exception>
#include <system_error>
#include <thread>

namespace pf::cpu {
namespace {

// Waking a thread can take as long as a small op, so one that has just worked polls for a while.
constexpr std::chrono::microseconds kPollingTime{200};

// Like `signal.wait(lock, ready)`, but it also calls `ready` without the lock.
template <class Ready>
void poll_then_wait(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
                    Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPollingTime;
  while (!ready() && std::chrono::steady_clock::now() < deadline) {
    lock.unlock();
    while (!(ready() && lock.try_lock()) && std::chrono::steady_clock::now() < deadline) continue;
    if (!lock.owns_lock()) lock.lock();
  }
  signal.wait(lock, ready);
}

}  // namespace

struct ThreadPool::Job {
  const std::function<void(int)>& run_part;
  const int parts;
  int started = 0;
  std::atomic<int> ended{0};
  std::exception_ptr failure;
  std::condition_variable all_ended;
};

void ThreadPool::run(int parts, const std::function<void(int)>& run_part) {
  Job job{run_part, parts};
  Lock lock(mutex_);
  start_workers(parts - 1);
  open_jobs_.push_back(&job);
  has_open_jobs_ = true;
  for (int helper = 1; helper < parts; ++helper) job_opened_.notify_one();

  // The caller takes whatever no worker has, so it never waits for one that is busy or asleep.
  while (job.started < parts) run_next_part(job, lock);
  poll_then_wait(job.all_ended, lock, [&] { return job.ended == parts; });
  if (job.failure) std::rethrow_exception(job.failure);
}

void ThreadPool::start_workers(int wanted) {
  try {
    for (; workers_ < wanted; ++workers_) std::thread([this] { work(); }).detach();
  } catch (const std::system_error&) {
    // The process is at its limit of threads. Those that exist do the work.
  }
}

void ThreadPool::work() {
  Lock lock(mutex_);
  while (true) {
    poll_then_wait(job_opened_, lock, [&] { return has_open_jobs_.load(); });
    run_next_part(*open_jobs_.front(), lock);
  }
}

void ThreadPool::run_next_part(Job& job, Lock& lock) {
  const int part = job.started++;
  if (job.started == job.parts) open_jobs_.remove(&job);
  has_open_jobs_ = !open_jobs_.empty();

  lock.unlock();
  std::exception_ptr failure;
  try {
    job.run_part(part);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();

  if (failure) job.failure = failure;
  if (++job.ended == job.parts) job.all_ended.notify_one();
}

}  // namespace pf::cpu
