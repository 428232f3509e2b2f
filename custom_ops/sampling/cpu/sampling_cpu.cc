// The sampling ops on the CPU. Threads share out the rows.
#include <algorithm>

#include "common/cpu_convert.h"
#include "sampling/core/kept_row.h"
#include "sampling/core/report_row.h"
#include "sampling/core/request_step.h"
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
      const Slot slot = scores.slots[row_idx];
      row.move_to(row_idx);
      if (slot) visit(row, row_idx, slot, filters.request(scores, slot.request));
    }
  });
}

void report(CpuRow& row, const DrawParams& params, int64_t row_idx, Slot slot) {
  if (params.finds_kept()) kept_row(row, params, row_idx, slot, {0, params.kept.width}, [] {});
  if (params.sums_moments()) {
    const bool raw = params.entropy_mode == Report::kRawLogprobs;
    params.entropy[slot.index] = row.sums(params.scale_of(slot, raw), raw).entropy();
  }
  if (params.report == Report::kFilteredLogprobs)
    return report_row<true>(row, params, row_idx, slot, [] {});
  if (params.reports()) report_row<false>(row, params, row_idx, slot, [] {});
}

void assign_rows(const VerifyParams& params) {
  std::fill_n(params.row_slots, params.num_rows, kNoSlot);
  for (uint32_t slot = 0; slot < params.num_slots(); ++slot) {
    const int64_t row =
        params.claimed_row(slot / params.per_request(), slot % params.per_request());
    if (row >= 0) params.row_slots[row] = min(params.row_slots[row], slot);
  }
}

}  // namespace

void run_cpu(const DrawParams& params) {
  for_each_row(params.scores, params.filters,
               [&](CpuRow& row, int64_t row_idx, Slot slot, const Request& request) {
                 if (params.draws())
                   sample_row(row, params, row_idx, request, params.seeds.for_slot(slot));
                 report(row, params, row_idx, slot);
               });
}

void run_cpu(const ReportParams& params) {
  DrawParams logprobs = params.draw;
  logprobs.kept = {};
  logprobs.entropy_mode = Report::kNothing;
  run_cpu(logprobs);
}

void run_cpu(const VerifyParams& params) {
  const DrawParams& draw = params.draw;
  if (params.row_starts) assign_rows(params);
  if (const RequestBatch* batch = draw.scores.requests) {
    for (int64_t request = 0; request < draw.scores.num_requests; ++request)
      batch->copy_options(batch->at(request, 0));
  }
  if (params.draft_probs) {
    for_each_row(draw.scores, draw.filters,
                 [&](CpuRow& row, int64_t row_idx, Slot slot, const Request& request) {
                   accept_row(row, draw, row_idx, request, draw.seeds.for_slot(slot),
                              params.proposal_at(slot));
                   report(row, draw, row_idx, slot);
                 });
  } else {
    run_cpu(draw);
  }
}

void run_cpu(const FilterParams& params) {
  const Scores& scores = params.scores;
  for_each_row(scores, params.filters,
               [&](CpuRow& row, int64_t row_idx, Slot, const Request& request) {
                 const RowFilter filter(row, params, request);
                 float* out = params.out + row_idx * scores.width;
                 cpu::vectorized([filter, out, values = row.values(), vocab = scores.vocab] {
                   for (int token = 0; token < vocab; ++token)
                     out[token] = filter(values[token], token);
                 });
                 std::fill(out + scores.vocab, out + scores.width, filter.dropped());
               });
}

void run_cpu(const RewriteParams& params) {
  const Scores& scores = params.scores;
  cpu::parallel_for(params.num_listed, scores.vocab, [&](int64_t first, int64_t last) {
    ScoreLoader loader(scores);
    std::vector<float> values(scores.vocab);
    for (int64_t listed = first; listed < last; ++listed) {
      const int64_t row = params.rows ? params.rows[listed] : listed;
      if (row < 0 || row >= scores.num_rows || !scores.slots[row]) continue;
      loader.load(row, false, values.data());
      const float temperature = params.temperature[scores.slots[row].request];
      for (float& value : values) value = params.finish(value, temperature);
      cpu::narrow(values.data(), scores.vocab, scores.data, scores.dtype, row * scores.row_stride);
    }
  });
}

}  // namespace pf
