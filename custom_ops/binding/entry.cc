// The functions of the public header, paddle_fused.h.
#include "binding/paddle.h"
#include "binding/register.h"
#include "paddle_fused.h"

paddle::Tensor paddle_fused::GroupSwigluWithMasked(const paddle::Tensor& fc1_out_tensor,
                                                   const paddle::Tensor& token_nums_per_expert) {
  const pf::Op& op = *pf::find_op("group_swiglu_with_masked");
  return pf::with_paddle_errors(op, [&] {
    pf::Arguments args("GroupSwigluWithMasked");
    const auto to_array = [&](pf::Name name, const paddle::Tensor& tensor) {
      args.require(tensor.defined(), name, " holds no data");
      return pf::to_array(args, name, tensor);
    };
    args.add("input", to_array("fc1_out_tensor", fc1_out_tensor));
    args.add("token_nums_per_expert", to_array("token_nums_per_expert", token_nums_per_expert));
    return pf::Call::run(op, std::move(args))[0];
  });
}
