// A second op library. It registers FastDeploy's names, and calls paddle_fused from C++.
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle_fused.h"

namespace {

using Tensors = std::vector<paddle::Tensor>;

Tensors refuse(const paddle::Tensor&) { PD_THROW("only the name of this op is real"); }

Tensors refuse_pair(const paddle::Tensor& x, const paddle::Tensor&) { return refuse(x); }

Tensors topk_select(const paddle::Tensor& x, const paddle::optional<paddle::Tensor>&, int, bool,
                    bool) {
  return refuse(x);
}

Tensors preprocess(const paddle::Tensor& ids, int64_t, int64_t) { return refuse(ids); }

Tensors combine(const paddle::Tensor& x, const paddle::Tensor&, const paddle::Tensor&,
                const paddle::Tensor&, const paddle::optional<paddle::Tensor>&, bool, float) {
  return refuse(x);
}

// Paddle tidies the inputs of an op, so the faults that a C++ caller can make are made here.
Tensors expert_ffn(const paddle::Tensor& x, const paddle::Tensor& counts, std::string fault) {
  auto view = std::make_shared<phi::DenseTensor>(static_cast<phi::DenseTensor&>(*x.impl()));
  if (fault == "strided") view->set_strides({x.shape()[1] * x.shape()[2], 1, x.shape()[1]});
  if (fault == "no memory") view->clear();
  const paddle::Tensor input = fault == "undefined" ? paddle::Tensor() : paddle::Tensor(view);
  return {paddle_fused::GroupSwigluWithMasked(input, counts)};
}

}  // namespace

PD_BUILD_OP(static_op_moe_expert_ffn)
    .Inputs({"x", "counts"})
    .Attrs({"fault: std::string"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(expert_ffn));

// These have the signatures that we know: a chain, and bindings with and without keywords.
PD_BUILD_OP(static_op_moe_topk_select)
    .Inputs({"gating_logits", paddle::Optional("bias")})
    .Attrs({"moe_topk: int", "apply_norm_weight: bool", "enable_softmax_top_k_fused: bool"})
    .Outputs({"ids", "weights"})
    .SetKernelFn(PD_KERNEL(topk_select));

PYBIND11_MODULE(other_ops, module) {
  using namespace pybind11::literals;
  module.def("tritonmoe_preprocess_func", preprocess);
  module.def("ep_moe_expert_combine", combine, "ffn_out"_a, "expert_scales_float"_a,
             "permute_indices_per_token"_a, "top_k_indices"_a, "down_proj_bias"_a,
             "norm_topk_prob"_a, "routed_scaling_factor"_a);
  module.def("count_tokens_per_expert_func", refuse);
}

// This has a signature that we do not know.
PD_BUILD_OP(static_op_noaux_tc)
    .Inputs({"gating_output", "bias"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(refuse_pair));

#define UPSTREAM_OP(name) \
  PD_BUILD_OP(static_op_##name).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(refuse))

// Names that ours must not collide with.
UPSTREAM_OP(depermute_prefill_combine);
UPSTREAM_OP(fused_mask_swiglu_fp8_quant);
UPSTREAM_OP(gelu_tanh);
UPSTREAM_OP(get_token_penalty_multi_scores);
UPSTREAM_OP(group_swiglu_with_masked);
UPSTREAM_OP(masked_per_token_quant);
UPSTREAM_OP(min_p_sampling);
UPSTREAM_OP(per_token_quant);
UPSTREAM_OP(per_token_quant_padding);
UPSTREAM_OP(prefill_permute_to_masked_gemm);
UPSTREAM_OP(rejection_top_p_sampling);
UPSTREAM_OP(top_k_renorm_probs);
