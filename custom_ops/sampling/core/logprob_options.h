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

  PF_HD void write(int64_t row) const {
    const int64_t request = request_of(row);
    const bool owned = request < num_requests;
    const bool scaled = owned && temperature_on && temperature_on[request];
    const bool cut = owned && top_p_on && top_p_on[request] && is_busy(request);
    row_temperature[row] = scaled ? temperature[request] : 1.0f;
    row_top_p[row] = cut ? top_p[request] : 1.0f;
  }

 private:
  PF_HD int64_t request_of(int64_t row) const {
    if (!rows_per_request) return row;
    int64_t request = 0;
    for (; request < num_requests; ++request) {
      row -= max<int64_t>(rows_per_request[request], 0);
      if (row < 0) break;
    }
    return request;
  }

  PF_HD bool is_busy(int64_t request) const {
    uint64_t total = 0;
    for (const Integers& length : lengths) total += length ? length[request] : 0;
    return static_cast<int64_t>(total) > 0;
  }
};

void run_gpu(const LogprobOptionsParams& params, Stream stream);
void run_cpu(const LogprobOptionsParams& params);

}  // namespace pf
