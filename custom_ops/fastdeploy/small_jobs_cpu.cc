// The small jobs around FastDeploy's ops, on the CPU.
#include <algorithm>

#include "fastdeploy/list_rows.h"
#include "fastdeploy/logprob_options.h"
#include "fastdeploy/packed_rows.h"
#include "fastdeploy/rooms.h"

namespace pf {

void run_cpu(const LogprobOptionsParams& params) {
  uint64_t end = 0;
  for (int64_t request = 0; request < params.num_requests; ++request) {
    params.write(request, end, params.rows_of(request));
    end += params.rows_of(request);
  }
  params.write(params.num_requests, end, params.num_rows);
}

void run_cpu(const TableStartsParams& params) {
  uint32_t end = 0;
  for (int request = 0; request <= params.num_requests; end += params.length_of(request++))
    params.write(request, end);
}

void run_cpu(const RowSlotsParams& params) {
  for (int64_t row = 0; row < params.num_rows; ++row) params.write(row);
}

void run_cpu(const CandidateCutParams& params) {
  for (int64_t row = 0; row < params.num_rows; ++row) params.write(row);
}

void run_cpu(const RoomsFromHost& rooms) { std::copy_n(rooms.values, rooms.count, rooms.to); }

void run_cpu(const ListRowsParams& params) {
  const CombineParams& mapped = params.mapped;
  std::fill_n(params.lengths, mapped.num_tokens, 0);
  for (int expert = 0; expert < mapped.top_k; ++expert) {
    for (int64_t token = 0; token < mapped.num_tokens; ++token) {
      const int64_t row = mapped.slots[expert * mapped.num_tokens + token];
      if (mapped.holds(row)) params.list(token, params.lengths[token]++, expert, row);
    }
  }
}

}  // namespace pf
