// The kernel of every small job that needs one thread for each of its items.
#pragma once

#include "common/collectives.cuh"
#include "common/launch.cuh"

namespace pf {

constexpr int kWriteThreads = 128;

template <class Params>
PF_KERNEL(kWriteThreads, 1)
write_each_kernel(const Params params, const int64_t count) {
  await_previous_kernel();
  if (grid_thread_idx() < count) params.write(grid_thread_idx());
}

// Calls `params.write(index)` for each index under `count`.
template <class Params>
void write_each(const Params& params, int64_t count, Stream stream) {
  launch(write_each_kernel<Params>, {ceil_div(count, kWriteThreads), kWriteThreads}, stream, params,
         count);
}

}  // namespace pf
