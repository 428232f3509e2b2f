// The ops of version 1, which saved programs name. Their signatures never change. Each has an
// adapter that restates its arguments for the op that replaced it.
#include "binding/register.h"

namespace pf::released {
namespace {

// These ops had no None, and used -1.
void none_if_negative(Arguments& args, std::string_view name) {
  if (args.integer(name, -1) < 0) args.set(name, None{});
}

std::string_view gated(Arguments& args) {
  const std::string_view activation = args.text("activation");
  if (activation == "glu") return "glu";
  if (activation == "gelu_tanh") {
    args.rename("x", "input");
    return "gelu_tanh";
  }
  if (activation == "swiglu_clamped_logit") {
    args.rename("x", "fc1_out_tensor");
    args.rename("beta", "alpha");
    return "swigluoai";
  }
  if (activation == "swiglu") {
    return args.has("y") ? "swiglu_pair" : "swiglu";
  }
  args.require(activation == "geglu" || activation == "geglu_tanh", "unknown activation ",
               activation);
  args.set("approximate", Flag{activation == "geglu_tanh"});
  return args.has("y") ? "geglu_pair" : "geglu";
}

std::string_view quantize_fp8(Arguments& args) {
  return args.text("activation") == "swiglu" ? "swiglu_fp8" : "quantize_fp8";
}

std::string_view make_dropout_mask(Arguments& args) {
  if (!args.flag("seeded")) args.set("seed", None{});
  return "make_dropout_mask";
}

std::string_view dispatch(Arguments& args) {
  none_if_negative(args, "capacity");
  const std::string_view layout = args.text("layout", "native");
  args.set("make_scale_interleaved", Flag{layout == "fastdeploy_interleaved"});
  return layout == "native" ? "dispatch" : "prefill_permute_to_masked_gemm";
}

std::string_view sampling_probs(Arguments& args) {
  args.rename("bias_ids", "logit_bias_ids");
  args.rename("bias_values", "logit_bias_values");
  return "sampling_probs";
}

std::string_view sample(Arguments& args) {
  sampling_probs(args);
  none_if_negative(args, "num_logprobs");
  return "sample";
}

std::string_view top_p_sampling(Arguments& args) {
  if (args.is_tensor("seed")) args.rename("seed", "topp_seed");
  args.set("return_top", Flag{true});
  return "top_p_sampling";
}

std::string_view compute_logprobs(Arguments& args) {
  args.rename("temperature_on", "temp_scaled_logprobs");
  args.rename("top_p_on", "top_p_normalized_logprobs");
  return "compute_logprobs";
}

std::string_view token_penalties(Arguments& args) {
  args.set("whole_history", Flag{true});
  return "get_token_penalty_multi_scores";
}

std::string_view apply_dropout_mask(Arguments&) { return "apply_dropout_mask"; }
std::string_view route(Arguments&) { return "route"; }
std::string_view noaux_tc(Arguments&) { return "noaux_tc"; }
std::string_view moe_scores(Arguments&) { return "get_moe_scores"; }
std::string_view combine(Arguments&) { return "combine"; }
std::string_view top_k_renorm_probs(Arguments&) { return "top_k_renorm_probs"; }
std::string_view min_p_sampling(Arguments&) { return "min_p_sampling"; }
std::string_view apply_token_mask(Arguments&) { return "apply_token_mask"; }

// Today's op does the work of both clip_logprobs and gather_logprobs, which always came as a pair.
std::string_view gather_logprobs(Arguments&) { return "gather_logprobs"; }

using Names = std::vector<std::string>;

Names with(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

const Names kGate = {
    "activation: std::string", "axis: int64_t",     "beta: float",       "limit: float",
    "up_bias: float",          "interleaved: bool", "zero_padding: bool"};

const Names kDropout = {"keep_prob: float", "packed: bool", "mask_offset: int64_t",
                        "full_shape: std::vector<int64_t>", "start: std::vector<int64_t>"};

const Names kGroups = {"top_k: int64_t", "n_group: int64_t", "topk_group: int64_t",
                       "renormalize: bool", "routed_scale: float"};

const Names kDispatch = {"num_experts: int64_t", "capacity: int64_t", "first_expert: int64_t",
                         "zero_padding: bool"};

const Names kFilterInputs = {"logits",
                             "temperature@OPTIONAL",
                             "top_k@OPTIONAL",
                             "top_p@OPTIONAL",
                             "min_p@OPTIONAL",
                             "token_ids@OPTIONAL",
                             "prompt_lens@OPTIONAL",
                             "repetition@OPTIONAL",
                             "frequency@OPTIONAL",
                             "presence@OPTIONAL",
                             "min_new_tokens@OPTIONAL",
                             "eos_ids@OPTIONAL",
                             "bias_ids@OPTIONAL",
                             "bias_values@OPTIONAL",
                             "banned_ids@OPTIONAL",
                             "token_bitmask@OPTIONAL"};

const Names kFilters = {
    "temperature_scalar: float", "top_k_scalar: int64_t",       "top_p_scalar: float",
    "min_p_scalar: float",       "prompt_lens_scalar: int64_t", "repetition_scalar: float",
    "frequency_scalar: float",   "presence_scalar: float",      "min_new_tokens_scalar: int64_t",
    "top_p_mode: std::string",   "vocab_size: int64_t"};

const Names kSampleInputs =
    with(kFilterInputs, {"seed@OPTIONAL", "offset@OPTIONAL", "nonce@OPTIONAL"});

const Names kSample = with(kFilters, {"seed_scalar: int64_t", "offset_scalar: int64_t",
                                      "num_logprobs: int64_t", "logprobs_mode: std::string"});

}  // namespace
}  // namespace pf::released

using namespace pf::released;

PD_BUILD_STATIC_OP(pf_apply_dropout_mask)
    .Inputs({"x", "mask"})
    .Outputs({"out"})
    .Attrs(kDropout)
    .AdaptWith(apply_dropout_mask);

PD_BUILD_STATIC_GRAD_OP(pf_apply_dropout_mask)
    .Inputs({"out@GRAD", "mask"})
    .Outputs({"x@GRAD"})
    .Attrs(kDropout)
    .AdaptWith(apply_dropout_mask);

PD_BUILD_STATIC_OP(pf_apply_token_mask)
    .Inputs({"logits", "token_bitmask", "indices@OPTIONAL"})
    .Outputs({"logits_out"})
    .SetInplaceMap({{"logits", "logits_out"}})
    .AdaptWith(apply_token_mask);

PD_BUILD_STATIC_OP(pf_clip_logprobs)
    .Inputs({"logprobs", "token_ids"})
    .Outputs({"logprobs_out"})
    .Attrs({"num_logprobs: int64_t"})
    .SetInplaceMap({{"logprobs", "logprobs_out"}})
    .AdaptWith(gather_logprobs);

PD_BUILD_STATIC_OP(pf_combine)
    .Inputs({"x", "slots", "weights"})
    .Outputs({"out"})
    .AdaptWith(combine);

PD_BUILD_STATIC_GRAD_OP(pf_combine)
    .Inputs({"x", "slots", "weights", "out@GRAD"})
    .Outputs({"x@GRAD", "weights@GRAD"})
    .AdaptWith(combine);

PD_BUILD_STATIC_OP(pf_compute_logprobs)
    .Inputs({"logits", "temperature@OPTIONAL", "temperature_on@OPTIONAL", "top_p@OPTIONAL",
             "top_p_on@OPTIONAL", "seq_lens_this_time@OPTIONAL", "seq_lens_encoder@OPTIONAL",
             "seq_lens_decoder@OPTIONAL"})
    .Outputs({"logprobs"})
    .AdaptWith(compute_logprobs);

PD_BUILD_STATIC_OP(pf_dispatch)
    .Inputs({"x", "expert_ids"})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped"})
    .Attrs(kDispatch)
    .AdaptWith(dispatch);

PD_BUILD_STATIC_GRAD_OP(pf_dispatch)
    .Inputs({"rows@GRAD", "slots"})
    .Outputs({"x@GRAD"})
    .Attrs(kDispatch)
    .AdaptWith(dispatch);

PD_BUILD_STATIC_OP(pf_dispatch_scaled)
    .Inputs({"x", "expert_ids", "x_scale"})
    .Outputs({"rows", "slots", "counts", "offsets", "dropped", "rows_scale"})
    .Attrs(with(kDispatch, {"layout: std::string"}))
    .AdaptWith(dispatch);

PD_BUILD_STATIC_OP(pf_gated)
    .Inputs({"x", "counts@OPTIONAL"})
    .Outputs({"out"})
    .Attrs(kGate)
    .AdaptWith(gated);

PD_BUILD_STATIC_GRAD_OP(pf_gated)
    .Inputs({"x", "counts@OPTIONAL", "out@GRAD"})
    .Outputs({"x@GRAD"})
    .Attrs(kGate)
    .AdaptWith(gated);

PD_BUILD_STATIC_OP(pf_gated_pair)
    .Inputs({"x", "y", "counts@OPTIONAL"})
    .Outputs({"out"})
    .Attrs(kGate)
    .AdaptWith(gated);

PD_BUILD_STATIC_GRAD_OP(pf_gated_pair)
    .Inputs({"x", "y", "counts@OPTIONAL", "out@GRAD"})
    .Outputs({"x@GRAD", "y@GRAD"})
    .Attrs(kGate)
    .AdaptWith(gated);

PD_BUILD_STATIC_OP(pf_gather_logprobs)
    .Inputs({"logprobs", "token_ids"})
    .Outputs({"ids", "values", "ranks"})
    .Attrs({"num_logprobs: int64_t"})
    .AdaptWith(gather_logprobs);

PD_BUILD_STATIC_OP(pf_make_dropout_mask)
    .Inputs({"nonce"})
    .Outputs({"mask"})
    .Attrs({"numel: int64_t", "keep_prob: float", "seeded: bool", "seed: int64_t",
            "offset: int64_t"})
    .AdaptWith(make_dropout_mask);

PD_BUILD_STATIC_OP(pf_min_p_sampling)
    .Inputs({"probs", "min_p"})
    .Outputs({"out"})
    .AdaptWith(min_p_sampling);

PD_BUILD_STATIC_OP(pf_moe_scores)
    .Inputs({"logits", "bias@OPTIONAL"})
    .Outputs({"weights", "ids", "scores"})
    .Attrs(kGroups)
    .AdaptWith(moe_scores);

PD_BUILD_STATIC_OP(pf_noaux_tc)
    .Inputs({"scores", "scores_with_bias"})
    .Outputs({"scores_out", "weights", "ids"})
    .Attrs(kGroups)
    .SetInplaceMap({{"scores", "scores_out"}})
    .AdaptWith(noaux_tc);

PD_BUILD_STATIC_OP(pf_quantize_fp8)
    .Inputs({"x", "counts@OPTIONAL"})
    .Outputs({"q", "scale"})
    .Attrs(with(kGate, {"ue8m0: bool", "row_major_scales: bool", "range_factor: float",
                        "ue8m0_offset: float"}))
    .AdaptWith(quantize_fp8);

PD_BUILD_STATIC_OP(pf_route)
    .Inputs({"logits", "bias@OPTIONAL", "expert_ids@OPTIONAL"})
    .Outputs({"weights", "ids"})
    .Attrs(with(kGroups, {"scoring: std::string"}))
    .AdaptWith(route);

PD_BUILD_STATIC_GRAD_OP(pf_route)
    .Inputs({"logits", "weights", "ids", "weights@GRAD"})
    .Outputs({"logits@GRAD"})
    .Attrs(with(kGroups, {"scoring: std::string"}))
    .AdaptWith(route);

PD_BUILD_STATIC_OP(pf_sample)
    .Inputs(kSampleInputs)
    .Outputs({"drawn_ids", "valid"})
    .Attrs(kSample)
    .AdaptWith(sample);

PD_BUILD_STATIC_OP(pf_sample_with_logprobs)
    .Inputs(kSampleInputs)
    .Outputs({"drawn_ids", "valid", "logprobs", "ranks", "top_ids", "top_logprobs"})
    .Attrs(kSample)
    .AdaptWith(sample);

PD_BUILD_STATIC_OP(pf_sampling_probs)
    .Inputs(kFilterInputs)
    .Outputs({"probs"})
    .Attrs(kFilters)
    .AdaptWith(sampling_probs);

PD_BUILD_STATIC_OP(pf_token_penalties)
    .Inputs({"logits", "token_ids", "prompt_ids@OPTIONAL", "prompt_lens@OPTIONAL", "penalty_scores",
             "frequency_scores", "presence_scores", "temperatures", "bad_tokens",
             "bad_tokens_lens@OPTIONAL", "cur_dec_lens", "min_dec_lens", "eos_token_id"})
    .Outputs({"logits_out"})
    .SetInplaceMap({{"logits", "logits_out"}})
    .AdaptWith(token_penalties);

PD_BUILD_STATIC_OP(pf_top_k_renorm_probs)
    .Inputs({"probs", "top_k"})
    .Outputs({"out"})
    .AdaptWith(top_k_renorm_probs);

PD_BUILD_STATIC_OP(pf_top_p_sampling)
    .Inputs({"x", "ps", "top_k@OPTIONAL", "threshold@OPTIONAL", "seed@OPTIONAL", "nonce@OPTIONAL"})
    .Outputs({"out", "ids", "topk_scores", "topk_ids"})
    .Attrs({"seed_scalar: int64_t", "k: int64_t", "rule: std::string", "joint: bool",
            "greedy_top_1: bool"})
    .AdaptWith(top_p_sampling);
