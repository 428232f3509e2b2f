// The functions of the public header, paddle_fused.h.
#include "binding/paddle.h"
#include "binding/register.h"
#include "paddle_fused.h"

paddle::Tensor paddle_fused::GroupSwigluWithMasked(const paddle::Tensor& fc1_out_tensor,
                                                   const paddle::Tensor& token_nums_per_expert) {
  const pf::Op& op = *pf::registered_ops().at("group_swiglu_with_masked");
  return pf::with_paddle_errors(op, [&] {
    pf::Arguments args(op.function);
    args.add("caller", std::string_view("GroupSwigluWithMasked input=fc1_out_tensor"));
    const auto add = [&](std::string_view name, const paddle::Tensor& tensor) {
      args.require(tensor.defined(), name, " holds no data");
      args.add(name, pf::to_array(args, name, tensor));
    };
    add("input", fc1_out_tensor);
    add("token_nums_per_expert", token_nums_per_expert);
    return pf::Call::run(op, std::move(args))[0];
  });
}
