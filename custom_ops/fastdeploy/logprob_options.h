// Turns the switches of FastDeploy's compute_logprobs into a temperature and a top-p for each row.
#pragma once

#include "common/views.h"

namespace pf {

struct LogprobOptionsParams {
  int64_t num_rows = 0, num_requests = 0;
  Integers rows_per_request;  // one each, if absent

  // By request. Top-p applies only to one whose lengths do not sum to 0.
  NarrowIntegers temperature_on, top_p_on;
  Reals temperature, top_p;
  Integers lengths[3];

  float *row_temperature = nullptr, *row_top_p = nullptr;

  PF_HD uint64_t rows_of(int64_t request) const {
    if (request >= num_requests) return 0;
    return rows_per_request ? clamp<int64_t>(rows_per_request[request], 0, num_rows) : 1;
  }

  // Writes `count` rows from `first` on, as far as they exist. A request past the last has no
  // options.
  PF_HD void write(int64_t request, uint64_t first, uint64_t count) const {
    const bool exists = request < num_requests;
    const bool scaled = exists && temperature_on && temperature_on[request];
    const bool cut = exists && top_p_on && top_p_on[request] && is_busy(request);
    for (uint64_t row = first; row < min<uint64_t>(first + count, num_rows); ++row) {
      row_temperature[row] = scaled ? temperature[request] : 1.0f;
      row_top_p[row] = cut ? top_p[request] : 1.0f;
    }
  }

 private:
  PF_HD bool is_busy(int64_t request) const {
    uint64_t total = 0;
    for (const Integers& length : lengths) total += length ? length[request] : 0;
    return static_cast<int64_t>(total) > 0;
  }
};

void run_gpu(const LogprobOptionsParams& params, Stream stream);
void run_cpu(const LogprobOptionsParams& params);

}  // namespace pf
