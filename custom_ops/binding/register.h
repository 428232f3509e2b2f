// Registers an `Op` with Paddle, and with the direct entry of module.cc.
#pragma once

#undef PADDLE_WITH_CUDA  // see paddle.h
#undef PADDLE_WITH_HIP
#include "paddle/phi/api/ext/op_meta_info.h"

#include "binding/call.h"

namespace pf {

// Ops by their name after "pf_". A gradient has its op's name and "_grad".
std::unordered_map<std::string, const Op*>& registered_ops();

namespace detail {

using Dims = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

void run_for_paddle(const Op& op, paddle::CustomOpKernelContext& context);
std::vector<Dims> infer_shapes(const Op& op, const std::vector<Dims>&, const Attributes&);
std::vector<paddle::DataType> infer_dtypes(const Op& op, const std::vector<paddle::DataType>&,
                                           const Attributes&);
void declare(paddle::OpMetaInfoBuilder& builder, const Op& op);

template <const Op& kOp>
bool define(paddle::OpMetaInfoBuilder& builder, const std::string& name) {
  registered_ops()[name] = &kOp;
  declare(builder, kOp);
  builder.SetKernelFn(
      [](paddle::CustomOpKernelContext* context) { run_for_paddle(kOp, *context); });
  if (!kOp.infer) return true;
  builder.SetInferShapeFn([](const auto& shapes, const auto&, const auto& attributes) {
    return infer_shapes(kOp, shapes, attributes);
  });
  builder.SetInferDtypeFn([](const auto& dtypes, const auto&, const auto& attributes) {
    return infer_dtypes(kOp, dtypes, attributes);
  });
  return true;
}

}  // namespace detail
}  // namespace pf

// FastDeploy's spelling, so that its tools recognise the ops.
#ifndef PD_BUILD_STATIC_OP
#define PD_BUILD_STATIC_OP(name) PD_BUILD_OP(static_op_##name)
#endif

// The prefix lets us load beside FastDeploy: Paddle aborts when a name is registered twice.
#define PF_REGISTER_OP(name, op)     \
  PD_BUILD_STATIC_OP(pf_##name);     \
  static const bool defined_##name = \
      ::pf::detail::define<op>(__op_meta_info_static_op_pf_##name##__, #name)

// A gradient must declare all the attributes of its op, since Paddle passes that many.
#define PF_REGISTER_GRADIENT(name, op)        \
  PD_BUILD_GRAD_OP(static_op_pf_##name);      \
  static const bool defined_gradient_##name = \
      ::pf::detail::define<op>(__grad_op_meta_info_static_op_pf_##name##__, #name "_grad")
