// FastDeploy's speculative step packs each request's rows, and has said in two ways whose they are.
#pragma once

#include "common/views.h"
#include "sampling/core/slots.h"

namespace pf {

// A new entry is the row's request. An old one is the padding before the row, had every request
// `max_length` rows.
struct RowMap {
  Integers entries;
  int64_t least_old = 0, max_length = 1, num_requests = 0;

  PF_HD bool is_old(int64_t row) const { return entries[row] >= least_old; }

  // -1 if it has none.
  PF_HD int64_t request_of(int64_t row) const {
    const int64_t entry = clamp<int64_t>(entries[row], -1, INT64_MAX - row);
    const int64_t request = is_old(row) ? (row + entry) / max_length : entry;
    return request < num_requests ? request : -1;
  }
};

// Fills the table behind `Slots::of_rows`.
struct RowSlotsParams {
  static constexpr uint32_t kPerRequest = 1 << 12;

  int64_t num_rows = 0;
  RowMap map;
  Integers starts;  // each request's first row; in the old layout, the padding before that
  uint32_t* slots = nullptr;

  PF_HD void write(int64_t row) const {
    const int64_t request = map.request_of(row);
    if (request < 0) {
      slots[row] = kNoSlot;
      return;
    }
    const int64_t start = clamp<int64_t>(starts[request], INT32_MIN, INT32_MAX);
    const int64_t first = map.is_old(row) ? request * map.max_length - start : start;
    slots[row] = request * kPerRequest + clamp<int64_t>(row - first, 0, kPerRequest - 1);
  }
};

// Gives each request's emitted tokens the next rows of a table, as far as it has any.
struct TableStartsParams {
  int num_requests = 0;
  uint32_t num_rows = 0;
  Integers lengths;
  int32_t* starts = nullptr;  // one more than the requests

  PF_HD uint32_t length_of(int request) const {
    return request < num_requests ? lengths[request] : 0;
  }
  PF_HD void write(int request, uint32_t start) const {
    if (request <= num_requests) starts[request] = min(start, num_rows);
  }
};

// Cuts each row's best tokens, which are in order, after the one that reaches its top-p. A row of
// no request has none.
struct CandidateCutParams {
  int64_t num_rows = 0;
  int width = 0;
  RowMap map;
  Reals top_p;
  MutableReals scores;
  int64_t* ids = nullptr;
  int32_t* lengths = nullptr;

  PF_HD void write(int64_t row) const {
    const int64_t request = map.request_of(row);
    const float wanted = request < 0 ? 0.0f : top_p[request];
    float sum = 0;
    int length = 0;
    for_each_spread(0, width, 1, [&](int i) {
      const int64_t at = row * width + i;
      const float score = Reals{scores.data, scores.dtype}[at];
      const bool exists = score > kSmallestNormal;
      const bool is_past = length || request < 0;
      if (is_past || !exists) {
        scores.set(at, 0);
        ids[at] = is_past ? 0 : -1;
      }
      if (!is_past && (sum += exists ? score : 0) >= wanted) length = i + 1;
    });
    lengths[row] = !length && wanted == 1 ? width : length;
  }
};

void run_gpu(const RowSlotsParams& params, Stream stream);
void run_cpu(const RowSlotsParams& params);
void run_gpu(const TableStartsParams& params, Stream stream);
void run_cpu(const TableStartsParams& params);
void run_gpu(const CandidateCutParams& params, Stream stream);
void run_cpu(const CandidateCutParams& params);

}  // namespace pf
