// token_logprobs and its gradient on the CPU. Threads share out the rows.
#include <algorithm>

#include "common/cpu_convert.h"
#include "sampling/core/token_logprobs.h"
#include "sampling/cpu/cpu_row.h"

namespace pf {
namespace {

void list_kept(const GivenTokens& given, const KeptTable& table, int64_t row) {
  std::vector<int32_t> ids;
  for (int i = 0; i < given.kept.width; ++i) {
    if (const int64_t id = given.kept.at(row, i); given.is_token(id)) ids.push_back(id);
  }
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  ids.resize(table.width, KeptTable::kNoToken);
  for (int column = 0; column < table.width; ++column) {
    const int32_t id = ids[column];
    table.set(row, column, id, given.is_token(id) ? given.logits.input(row, id) : -kInfinity);
  }
}

}  // namespace

void run_cpu(const TokenLogprobsParams& params) {
  const GivenTokens& given = params.given;
  const Scores& scores = params.summed;
  cpu::parallel_for(scores.num_rows, scores.num_tiles() * kTile, [&](int64_t first, int64_t last) {
    CpuRow row(scores);
    for (int64_t row_idx = first; row_idx < last; ++row_idx) {
      if (params.table.width) list_kept(given, params.table, row_idx);
      row.move_to(row_idx);
      const RowSums sums = row.sums(given.scale_of(row_idx), true);
      for (int64_t index = row_idx * given.per_row; index < (row_idx + 1) * given.per_row;
           ++index) {
        params.write(index);
        if (const float score = params.logprobs[index]; score > -kInfinity)
          params.ranks[index] = row.count_from(last_key(score));
      }
      params.finish(row_idx, sums, 0, 1);
    }
  });
}

void run_cpu(const NameColumnsParams& params) {
  for (int64_t index = 0; index < params.num_rows * params.per_row; ++index) params.write(index);
}

void run_cpu(const TokenLogprobsGradientParams& params) {
  const Scores& logits = params.given.logits;
  cpu::parallel_for(logits.num_rows, logits.width, [&](int64_t first, int64_t last) {
    std::vector<float> values(logits.width);
    for (int64_t row = first; row < last; ++row) {
      params.prepare(row);
      if (!params.kept().width) {
        cpu::widen(logits.data, logits.dtype, row * logits.row_stride, logits.vocab, values.data());
        cpu::vectorized([gradient = params.rows[row], data = values.data(), vocab = logits.vocab] {
          for (int token = 0; token < vocab; ++token) data[token] = gradient(data[token]);
        });
      }
      cpu::narrow(values.data(), logits.width, params.d_logits.data, logits.dtype,
                  row * logits.width);
      for (int i = 0; i < params.rewritten_per_row(); ++i)
        params.rewrite(row * params.rewritten_per_row() + i);
    }
  });
}

}  // namespace pf
