// The small kernels around FastDeploy's ops.
#include "common/write_each.cuh"
#include "fastdeploy/logprob_options.h"
#include "fastdeploy/packed_rows.h"
#include "fastdeploy/rooms.h"
#include "fastdeploy/server_buffers.h"
#include "sampling/gpu/emit.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;

// One block, since a request's rows start where those of all earlier ones end.
PF_KERNEL(kThreads, 1)
logprob_options_kernel(const LogprobOptionsParams params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  await_previous_kernel();
  uint64_t end = 0;
  for (int64_t first = 0; first < params.num_requests; first += kThreads) {
    const int64_t request = first + thread_idx();
    const uint64_t count = params.rows_of(request);
    const Prefix<uint64_t> rows = block.scan(count);
    params.write(request, end + rows.before, count);
    end += rows.total;
  }
  for (int64_t row = end + thread_idx(); row < params.num_rows; row += kThreads)
    params.write(params.num_requests, row, 1);
}

PF_KERNEL(kThreads, 1)
table_starts_kernel(const TableStartsParams params) {
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  await_previous_kernel();
  uint32_t end = 0;
  for_each_spread(0, params.num_requests + 1, kThreads, [&](int first) {
    const Prefix<uint32_t> rows = block.scan(params.length_of(first + thread_idx()));
    params.write(first + thread_idx(), end + rows.before);
    end += rows.total;
  });
}

}  // namespace

void run_gpu(const TableStartsParams& params, Stream stream) {
  launch(table_starts_kernel, {1, kThreads, sizeof(Block::Mailbox)}, stream, params);
}

void run_gpu(const LogprobOptionsParams& params, Stream stream) {
  launch(logprob_options_kernel, {params.num_rows > 0, kThreads, sizeof(Block::Mailbox)}, stream,
         params);
}

void run_gpu(const RowSlotsParams& params, Stream stream) {
  write_each(params, params.num_rows, stream);
}

void run_gpu(const CandidateCutParams& params, Stream stream) {
  write_each(params, params.num_rows, stream);
}

void run_gpu(const RoomsFromHost& rooms, Stream stream) { write_each(rooms, rooms.count, stream); }

template void run_gpu(const EmitParams<ServerBuffers>& params, Stream stream);

}  // namespace pf
