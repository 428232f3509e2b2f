"""Whatever an op is given, it returns or raises a clear error, and leaves its inputs intact.

These start from the table of examples and spoil its values or its arguments. Overruns show as
changed guards around the inputs, or under the sanitizers.
"""

import numpy as np
import paddle
import pytest
from op_table import DIFFERENTIABLE, EXAMPLES, IN_PLACE, assert_same, each, flatten, read
from property_cases import CAN_COPY_VIEWS, EXTREME_FLOATS, FLOATS, for_random_cases

import paddle_fused as pf
from paddle_fused import fastdeploy as fd
from paddle_fused.testing import to_numpy, to_tensor

WRONG_VALUES = [None, -1, 0, 1, 3, 5000, 2**63, -(2**70), 0.5, np.nan, np.inf, "x", True, [], [-1]]
WRONG_DTYPES = [*FLOATS, "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]

# Indices on the host are checked, so they cannot be hostile.
UNCHECKED = [example for example in EXAMPLES if example.name != "apply_token_mask_indices"]

# The output of each op that indexes the last axis of its first input.
ID_OUTPUTS = {
    pf.sample: 0,
    pf.top_p_sampling: 1,
    fd.rejection_top_p_sampling: 0,
    fd.top_k_top_p_sampling: 1,
    fd.moe_topk_select: 0,
    fd.noaux_tc: 2,
    fd.get_moe_scores: 2,
}


def values_of(spec, array):
    """As `to_tensor` takes them."""
    if spec.dtype == "bfloat16":
        return (array.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return array.astype(np.float64) if "float" in spec.dtype else array


def is_updated(example, index):
    return example in IN_PLACE and index == ["float" in x.dtype for x in example.inputs].index(True)


def hostile_values(case, example):
    arrays = example.arrays(case.size(6, 1), int(case.rng.integers(2**32)))
    for spec, array in zip(example.inputs, arrays):
        values = values_of(spec, array)
        if "float" in spec.dtype:
            yield case.sprinkle(values, EXTREME_FLOATS)
        elif spec.dtype in ("int32", "int64"):
            odd = case.integers(values.shape, int(values.max()) // 2, spec.dtype)
            yield np.where(case.rng.random(values.shape) < case.pick(0, 0.3, 1), odd, values)
        else:
            yield values


def views(case, example, values):
    return [
        case.tensor(array, spec.dtype, writable=is_updated(example, index))
        for index, (spec, array) in enumerate(zip(example.inputs, values))
    ]


@each(UNCHECKED)
@for_random_cases(12)
def test_hostile_device_values_give_ids_in_range(case, example):
    tensors = views(case, example, hostile_values(case, example))
    outputs = read(example.call(*tensors))
    assert [a.dtype for a in outputs] == [a.dtype for a in example.expected(1)]
    if example.op in ID_OUTPUTS:
        ids = outputs[ID_OUTPUTS[example.op]]
        assert 0 <= ids.min() and ids.max() < tensors[0].shape[-1]


@each(DIFFERENTIABLE)
@for_random_cases(6)
def test_hostile_device_values_do_not_upset_a_gradient(case, example):
    values = list(hostile_values(case, example))
    tensors = [to_tensor(array, spec.dtype) for array, spec in zip(values, example.inputs)]
    trained = [tensor for tensor, spec in zip(tensors, example.inputs) if spec.differentiable]
    for tensor in trained:
        tensor.stop_gradient = False
    before, out = read(tensors), example.call(*tensors)[0]
    dtype = str(out.dtype).split(".")[-1].lower()
    d_out = case.tensor(case.floats(out.shape, dtype, EXTREME_FLOATS), dtype)
    gradients = paddle.grad(out, trained, d_out)
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in trained]
    assert_same(read(tensors), before)


@each(EXAMPLES)
@for_random_cases(6)
def test_a_view_gives_the_results_of_a_fresh_tensor(case, example):
    batch = case.size(9, 1)
    values = map(values_of, example.inputs, example.arrays(batch))
    assert_same(read(example.call(*views(case, example, values))), example.expected(batch))


@each([e for e in UNCHECKED if any(-1 in spec.shape for spec in e.inputs)])
def test_an_empty_batch_gives_outputs_of_the_usual_types(example):
    outputs, usual = example.expected(0), example.expected(1)
    assert [(a.ndim, a.dtype) for a in outputs] == [(a.ndim, a.dtype) for a in usual]


def wrong_tensor(case, tensor):
    shape = list(tensor.shape) if isinstance(tensor, paddle.Tensor) and tensor.ndim else [3]
    if case.chance():
        dtype = case.pick(*WRONG_DTYPES)
    else:
        dtype = str(getattr(tensor, "dtype", "float32")).split(".")[-1].lower()
        axis = case.rng.integers(len(shape))
        change = case.pick([], [0], [1], [shape[axis] - 1], [shape[axis] + 1], [shape[axis], 2])
        shape = case.pick([], *[shape[:axis] + change + shape[axis + 1 :]] * 5)
    return case.tensor(case.rng.integers(0, 3, shape), dtype, writable=True)


def spoiled(case, value):
    """`value` with one of its leaves replaced."""
    if isinstance(value, dict):
        name = case.pick(*value)
        case.log.append(f"argument {name}")
        return value | {name: spoiled(case, value[name])}
    if isinstance(value, tuple) and value and case.chance(0.9):
        items, index = list(value), case.rng.integers(len(value))
        items[index] = spoiled(case, items[index])
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if (value is None or isinstance(value, paddle.Tensor)) and case.chance(0.8):
        return wrong_tensor(case, value)
    case.log.append(wrong := case.pick(*WRONG_VALUES))
    return wrong


@each(EXAMPLES)
@for_random_cases(60)
def test_a_wrong_argument_is_accepted_or_refused_in_words(case, example):
    tensors = example.tensors()
    args, options = example.bind(tensors)
    arguments = spoiled(case, dict(enumerate(args)) | options)
    before = read(tensors)
    try:
        positional = [arguments.pop(index) for index in range(len(args))]
        outputs = example.op(*positional, **arguments)
    except (ValueError, TypeError) as error:
        assert str(error).startswith(f"{example.op.__name__}: ")
        assert_same(read(tensors), before)
    else:
        assert all(isinstance(output, paddle.Tensor) for output in flatten(outputs))


@pytest.mark.skipif(not CAN_COPY_VIEWS, reason="needs Paddle's kernels for strided views")
@each(IN_PLACE)
def test_an_update_in_place_refuses_a_view_with_gaps(example):
    tensors = example.tensors()
    index = next(i for i in range(len(tensors)) if is_updated(example, i))
    tensors[index] = to_tensor(np.repeat(to_numpy(tensors[index]), 2, -1))[:, ::2]
    with pytest.raises(ValueError, match="must be contiguous"):
        example.call(*tensors)


@pytest.mark.host
@pytest.mark.parametrize("tracked", [False, True])
def test_a_failed_allocation_raises_and_the_next_call_works(tracked):
    x = to_tensor(np.ones((1, 1 << 20)), stop_gradient=not tracked)
    ids = to_tensor([[0]], "int64")
    with pytest.raises(MemoryError, match="dispatch: cannot allocate"):
        pf.dispatch(x, ids, 1, 2**31 - 1)
    assert to_numpy(pf.dispatch(x, ids, 1, 1).x).all()
