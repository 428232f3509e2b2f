// The sampling ops on the CPU. Threads share out the rows.
#include <algorithm>

#include "common/cpu_convert.h"
#include "sampling/core/logprob_options.h"
#include "sampling/core/report_row.h"
#include "sampling/core/row_filter.h"
#include "sampling/core/sample_row.h"
#include "sampling/cpu/cpu_row.h"

namespace pf {
namespace {

template <class Visit>
void for_each_row(const Scores& scores, const Filters& filters, Visit visit) {
  cpu::parallel_for(scores.num_rows, scores.num_tiles() * kTile, [&](int64_t first, int64_t last) {
    CpuRow row(scores);
    for (int64_t row_idx = first; row_idx < last; ++row_idx) {
      row.move_to(row_idx);
      visit(row, row_idx, filters.request(scores, row_idx));
    }
  });
}

}  // namespace

void run_cpu(const DrawParams& params) {
  for_each_row(params.scores, params.filters,
               [&](CpuRow& row, int64_t row_idx, const Request& request) {
                 if (!params.given_tokens)
                   sample_row(row, params, row_idx, request, params.seeds.for_row(row_idx));
                 if (params.report == Report::kFilteredLogprobs)
                   return report_row<true>(row, params, row_idx, [] {});
                 if (params.report != Report::kNothing)
                   report_row<false>(row, params, row_idx, [] {});
               });
}

void run_cpu(const FilterParams& params) {
  const Scores& scores = params.scores;
  for_each_row(scores, params.filters, [&](CpuRow& row, int64_t row_idx, const Request& request) {
    const RowFilter filter(row, params, request);
    float* out = params.out + row_idx * scores.width;
    cpu::vectorized([filter, out, values = row.values(), vocab = scores.vocab] {
      for (int token = 0; token < vocab; ++token) out[token] = filter(values[token], token);
    });
    std::fill(out + scores.vocab, out + scores.width, filter.dropped());
  });
}

void run_cpu(const LogprobOptionsParams& params) {
  for (int64_t row = 0; row < params.num_rows; ++row) params.write(row);
}

void run_cpu(const RewriteParams& params) {
  const Scores& scores = params.scores;
  cpu::parallel_for(params.num_listed, scores.vocab, [&](int64_t first, int64_t last) {
    ScoreLoader loader(scores);
    std::vector<float> values(scores.vocab);
    for (int64_t listed = first; listed < last; ++listed) {
      const int64_t row = params.rows ? params.rows[listed] : listed;
      if (row < 0 || row >= scores.num_rows) continue;
      loader.load(row, false, values.data());
      const float temperature = params.temperature[row];
      for (float& value : values) value = params.finish(value, temperature);
      cpu::narrow(values.data(), scores.vocab, scores.data, scores.dtype, row * scores.row_stride);
    }
  });
}

}  // namespace pf
