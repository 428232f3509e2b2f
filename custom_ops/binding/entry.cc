// The functions of the public header, paddle_fused.h.
#include "binding/paddle.h"
#include "binding/register.h"
#include "paddle_fused.h"

paddle::Tensor paddle_fused::GroupSwigluWithMasked(const paddle::Tensor& fc1_out_tensor,
                                                   const paddle::Tensor& token_nums_per_expert) {
  const pf::Op& op = *pf::registered_ops().at("gated");
  return pf::with_paddle_errors(op, [&] {
    // Paddle makes contiguous copies for a registered op, but nothing does for a C++ caller.
    for (const paddle::Tensor* input : {&fc1_out_tensor, &token_nums_per_expert}) {
      if (!input->defined() || !input->is_dense_tensor() ||
          !pf::dense(*input).meta().is_contiguous()) {
        throw pf::ValueError("GroupSwigluWithMasked: both inputs must be contiguous tensors");
      }
    }
    const int64_t axis = -1;
    const float beta = 1, limit = pf::kLargestFloat, up_bias = 0;
    const bool interleaved = false, zero_padding = false;
    return pf::Call::run(
        op, {fc1_out_tensor, token_nums_per_expert},
        {std::string("swiglu"), axis, beta, limit, up_bias, interleaved, zero_padding})[0];
  });
}
