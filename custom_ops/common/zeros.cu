#include "common/zeros.h"

#include "common/launch.cuh"

namespace pf {

void run_gpu(const ZerosParams& params, Stream stream) {
  fill_zeros(params.data, params.bytes, stream);
}

}  // namespace pf
