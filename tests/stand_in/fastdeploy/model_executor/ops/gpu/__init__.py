"""Offers each op under its registered name, and without the prefix. DCU has only two."""

from fastdeploy.setting import ON_DCU, REVISION

from . import _activation, _moe, _routing, _sampling, _speculative, fastdeploy_ops

# swigluoai is left out, as it is from older builds.
_ops = {
    name: op
    for module in (_activation, _moe, _routing, _sampling, _speculative)
    for name, op in vars(module).items()
    if hasattr(op, "__wrapped__") and not name.startswith("_")
}
_ops["moe_expert_ffn"] = fastdeploy_ops.moe_expert_ffn
for _name, _op in _ops.items():
    if not ON_DCU or _name in ("get_token_penalty_multi_scores", "tritonmoe_preprocess"):
        globals()[_name] = globals()[f"static_op_{_name}"] = _op
if not ON_DCU:
    tritonmoe_preprocess_func = _moe.tritonmoe_preprocess
    if REVISION == 3:  # whose callers get a list from it
        del globals()["static_op_ep_moe_expert_combine"]
del _name, _op, _ops
