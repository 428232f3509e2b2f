// The C++ entry of paddle_fused, for op libraries that call a kernel without going through Python.
// `paddle_fused.fastdeploy.extension_options()` gives the compile and link options.
#pragma once

#include "paddle/phi/api/include/tensor.h"

namespace paddle_fused {

// `group_swiglu_with_masked`, with the signature of FastDeploy's function of this name.
// Maps contiguous [E, M, 2H] to [E, M, H] on the input's stream. Bad input throws Paddle's
// EnforceNotMet, which reaches Python as ValueError or TypeError.
paddle::Tensor GroupSwigluWithMasked(const paddle::Tensor& fc1_out_tensor,
                                     const paddle::Tensor& token_nums_per_expert);

}  // namespace paddle_fused
