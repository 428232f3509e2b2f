// FastDeploy's form of a report: ids, logprobs and ranks, with the token itself in column 0.
#pragma once

#include "sampling/ops/readers.h"

namespace pf {

inline void describe_table(const Arguments& args, int64_t rows, DType dtype, OutputSpecs& specs) {
  const Shape table{rows, clamp<int64_t>(args.integer("num_logprobs"), 0, kMaxVocab) + 1};
  specs.insert(specs.end(), {{table, DType::kInt64}, {table, dtype}, {{rows}, DType::kInt64}});
}

// Returns the output after the table.
inline const Array* point_table_at(const Array* table, DrawParams& params) {
  if (!params.reports()) return table;
  if (!table[0].data) return table + 3;
  params.token_stride = params.top_stride = table[0].shape[1];
  params.num_top = params.top_stride - 1;
  params.reported_ids = table[0].as<int64_t>();
  params.top_ids = params.reported_ids + 1;
  params.values = mutable_reals(table[1]);
  params.top_values = {table[1].as<char>() + size_of(table[1].dtype), table[1].dtype};
  params.ranks = table[2].as<int64_t>();
  params.least_logprob = -kLargestFloat;
  return table + 3;
}

}  // namespace pf
