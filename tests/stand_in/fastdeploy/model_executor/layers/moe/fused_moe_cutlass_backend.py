"""The default layer. Its experts pass their rows on unchanged."""

import fastdeploy
from fastdeploy.model_executor.layers.moe.moe import get_moe_scores
from fastdeploy.setting import ON_DCU, REVISION

if not ON_DCU:
    from fastdeploy.model_executor.ops.gpu import moe_expert_dispatch, moe_expert_reduce


class CutlassMoEMethod:
    # Each revision has one more of the dispatch op's outputs.
    compute_ffn = {
        3: lambda self, rows, ends, experts: rows,
        4: lambda self, rows, ends, experts, dequant_scale: rows,
        5: lambda self, rows, ends, experts, dequant_scale, max_tokens_per_expert: rows,
    }[REVISION]

    def apply_tp(self, x, gating, bias=None):
        is_deepseek = bias is not None
        if is_deepseek:
            options = {"topk_reduce_func": sum, "use_fused_cast": True} if REVISION == 5 else {}
            gating, _, _ = get_moe_scores(gating, 2, 1, 2, 2.5, bias, True, **options)
        rows, ends, row_map, weights, ids, *rest = moe_expert_dispatch(
            x, gating, None, None, 2, False, "w16a16", topk_only_mode=is_deepseek
        )
        out = self.compute_ffn(rows, ends, *rest)
        return moe_expert_reduce(
            out,
            weights,
            row_map,
            ids,
            None,
            norm_topk_prob=not is_deepseek,
            routed_scaling_factor=1.0,
        )

    def apply_ep_prefill(self, x, ids, weights, counts):
        rows, row_map, _, row_weights, chosen, *_ = (
            fastdeploy.model_executor.ops.gpu.ep_moe_expert_dispatch(
                x, ids, weights, None, counts, sum(counts), "w16a16"
            )
        )
        out = fastdeploy.model_executor.ops.gpu.ep_moe_expert_combine(
            rows, row_weights, row_map, chosen, None, False, 1.0
        )
        return out[0] if REVISION == 3 else out
