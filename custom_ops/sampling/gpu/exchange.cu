// The small jobs around a draw from a sharded vocabulary.
#include "sampling/core/exchange.h"

#include "common/write_each.cuh"

namespace pf {

void run_gpu(const PackReportsParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

void run_gpu(const UnpackResultsParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

void run_gpu(const JoinShardsParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

}  // namespace pf
