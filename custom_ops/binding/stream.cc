// The one file that sees Paddle's GPU declarations; see paddle.h.
#include "paddle/phi/api/include/tensor.h"

#include "common/platform.cuh"

namespace pf {

Stream stream_of([[maybe_unused]] const paddle::Tensor& tensor) {
#if defined(PADDLE_WITH_CUDA) || defined(PADDLE_WITH_HIP)
  return tensor.stream();
#else
  return nullptr;
#endif
}

}  // namespace pf
