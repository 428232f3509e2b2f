// The one way to launch a kernel.
#pragma once

#include "common/dtype.h"

namespace pf {

// What every supported card gives a block without being asked.
constexpr size_t kMaxSharedBytes = 48 * 1024;

// An empty grid launches nothing.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), LaunchShape shape, Stream stream, const Args&... args) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX || shape.shared_bytes > kMaxSharedBytes) {
    throw std::length_error("the input is too large for one launch");
  }
  runtime::launch<Params...>(kernel, shape, stream, args...);
}

inline void fill_zeros(void* data, int64_t bytes, Stream stream) {
  if (bytes > 0) runtime::fill_zeros(data, bytes, stream);
}

// Blocks for a grid-stride loop over `items`. HIP counts a grid's threads in 32 bits.
inline int64_t blocks_for(int64_t items, int threads) {
  return min(ceil_div(items, threads), int64_t{INT32_MAX} / threads);
}

// dispatch_float for a launcher: device compilers refuse a host lambda in a host-device function.
template <class Visit>
void dispatch_float_on_host(DType dtype, Visit visit) {
  if (dtype == DType::kFloat) visit(float{});
  if (dtype == DType::kBFloat16) visit(BFloat16{});
  if (dtype == DType::kHalf) visit(Half{});
}

}  // namespace pf
