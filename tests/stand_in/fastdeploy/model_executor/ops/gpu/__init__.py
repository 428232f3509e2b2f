"""Offers each op of the library under its registered name, and without the prefix."""

from . import fastdeploy_ops

for _name, _op in vars(fastdeploy_ops).items():
    if _name.startswith("static_op_"):
        globals()[_name] = globals()[_name.removeprefix("static_op_")] = _op
del _name, _op
