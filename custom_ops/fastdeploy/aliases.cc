// What FastDeploy's functions call the arguments of the ops that serve them, for error messages.
#include "binding/arguments.h"

namespace pf {
namespace {

Aliases of_quantizer(Name counts) {
  return {{"x", "input"}, {"ue8m0", "use_ue8m0"}, {"counts", counts}};
}

Aliases of_router(Name logits, Name bias, Name top_k) {
  return {{"logits", logits},
          {"bias", bias},
          {"top_k", top_k},
          {"routed_scale", "routed_scaling_factor"},
          {"replicas", "expert_id_to_ep_rank_array"},
          {"lengths", "expert_in_rank_num_list"},
          {"loads", "tokens_per_expert_stats_list"}};
}

Aliases of_combine(Name weights) {
  return {{"x", "ffn_out"},
          {"weights", weights},
          {"slots", "permute_indices_per_token"},
          {"expert_ids", "top_k_indices"},
          {"bias", "down_proj_bias"}};
}

Aliases of_topk_select() {
  Aliases aliases = of_router("gating_logits", "bias", "moe_topk");
  aliases["renormalize"] = "apply_norm_weight";
  return aliases;
}

[[maybe_unused]] const auto& registered = aliases_by_function() = {
    {"per_token_quant", of_quantizer("counts")},
    {"per_token_quant_padding", of_quantizer("counts")},
    {"masked_per_token_quant", of_quantizer("recv_expert_count")},
    {"fused_mask_swiglu_fp8_quant", of_quantizer("token_nums_per_expert")},
    {"moe_topk_select", of_topk_select()},
    {"moe_redundant_topk_select", of_topk_select()},
    {"noaux_tc", of_router("scores", "scores_with_bias", "topk")},
    {"grouped_topk", of_router("gating_output", "e_score_correction_bias", "topk")},
    {"get_moe_scores", of_router("gating_output", "e_score_correction_bias", "top_k")},
    {"moe_expert_dispatch",
     {{"logits", "gating_output"},
      {"expert_ids", "gating_output"},
      {"bias", "gating_correction_bias"},
      {"in_scale", "w4a8_in_scale"},
      {"top_k", "moe_topk"}}},
    {"ep_moe_expert_dispatch",
     {{"expert_ids", "topk_ids"},
      {"in_scale", "up_gate_proj_in_scale"},
      {"listed_rooms", "token_nums_per_expert"},
      {"num_rows", "token_nums_this_rank"}}},
    {"ep_moe_expert_dispatch_fp8",
     {{"expert_ids", "topk_ids"},
      {"rooms", "padded_counts"},
      {"num_rows", "token_nums_this_rank_padded"}}},
    {"moe_expert_reduce", of_combine("top_k_weight")},
    {"ep_moe_expert_combine", of_combine("expert_scales_float")},
    {"prefill_permute_to_masked_gemm",
     {{"x_scale", "scale"},
      {"expert_ids", "topk_ids"},
      {"num_experts", "num_local_experts"},
      {"capacity", "max_token_num"}}},
    {"depermute_prefill_combine", {{"slots", "indice_map"}, {"weights", "topk_weights"}}},
    {"tritonmoe_preprocess", {{"expert_ids", "topk_ids"}, {"align", "GEMM_BLOCK_SIZE_M"}}},
    {"rejection_top_p_sampling", {{"x", "probs"}, {"ps", "top_p"}}},
    {"top_k_top_p_sampling", {{"ps", "top_p"}}},
    {"min_p_sampling", {{"min_p", "min_p_arr"}}},
};

}  // namespace
}  // namespace pf
