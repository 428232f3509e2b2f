// Turns FastDeploy's map [E, T], of each token's row with each expert, into lists [T, E].
#pragma once

#include "moe/combine.h"

namespace pf {

struct ListRowsParams {
  CombineParams mapped;  // its slots are the map, and its weights are by row

  int32_t *lengths = nullptr, *rows = nullptr, *experts = nullptr;
  float* weights = nullptr;

  PF_HD void list(int64_t token, int place, int expert, int64_t row) const {
    const int64_t at = token * mapped.top_k + place;
    rows[at] = row;
    experts[at] = expert;
    weights[at] = mapped.weights[row];
  }
};

void run_gpu(const ListRowsParams& params, Stream stream);
void run_cpu(const ListRowsParams& params);

}  // namespace pf
