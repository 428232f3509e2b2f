#include "common/repeat.h"

#include "common/write_each.cuh"

namespace pf {

void run_gpu(const RepeatParams& params, Stream stream) {
  write_each(params, params.count(), stream);
}

}  // namespace pf
