#include "common/thread_pool.h"

#include <exception>
#include <system_error>
#include <thread>

namespace pf::cpu {

struct ThreadPool::Job {
  const std::function<void(int)>& run_part;
  const int parts;
  int started = 0, ended = 0;
  std::exception_ptr failure;
  std::condition_variable all_ended;
};

void ThreadPool::run(int parts, const std::function<void(int)>& run_part) {
  Job job{run_part, parts};
  Lock lock(mutex_);
  start_workers(parts - 1);
  open_jobs_.push_back(&job);
  for (int helper = 1; helper < parts; ++helper) job_opened_.notify_one();

  // The caller takes whatever no worker has, so it never waits for one that is busy or asleep.
  while (job.started < parts) run_next_part(job, lock);
  job.all_ended.wait(lock, [&] { return job.ended == parts; });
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
    job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
    run_next_part(*open_jobs_.front(), lock);
  }
}

void ThreadPool::run_next_part(Job& job, Lock& lock) {
  const int part = job.started++;
  if (job.started == job.parts) open_jobs_.remove(&job);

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
