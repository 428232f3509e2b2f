"""What the binder and autograd do with every op: names, kinds of value, and misuse."""

import inspect
import re

import numpy as np
import paddle
import pytest
from op_table import DIFFERENTIABLE, EXAMPLES, IN_PLACE, assert_same, each, read
from static_graphs import full_graph

import paddle_fused as pf
from paddle_fused import _paddle
from paddle_fused import fastdeploy as fd
from paddle_fused._library import library
from paddle_fused.testing import to_numpy, to_tensor


def op_calls(example, monkeypatch, tensors=None):
    """Each (op, arguments, whether the direct entry took it) of one call of the example."""
    calls = []

    def spy(op, arguments):
        outputs = library.call(op, arguments)
        calls.append((op, arguments, outputs is not None))
        return outputs

    monkeypatch.setattr(_paddle, "_call_directly", spy)
    example.call(*(tensors or example.tensors()))
    return calls


def ones_like(tensor):
    return to_tensor(np.ones(tensor.shape), str(tensor.dtype).split(".")[-1].lower())


def updated_index(example):
    return ["float" in spec.dtype for spec in example.inputs].index(True)


@each(EXAMPLES)
def test_a_name_that_the_op_does_not_read_is_refused_before_it_runs(example, monkeypatch):
    tensors = example.tensors()
    [(op, arguments, _)] = op_calls(example, monkeypatch, tensors)
    before = read(tensors)
    with pytest.raises(TypeError, match=f"^{example.op.__name__}: has no option 'top_q'"):
        _paddle.run(op, {**arguments, "top_q": None})
    assert_same(read(tensors), before)


@pytest.mark.host
def test_every_op_takes_its_options_by_name():
    for name, op in _paddle.OPS.items():
        assert op.inputs[-1] == "option_tensors@VECTOR@OPTIONAL", name
        assert op.attributes == ["options: std::string"], name


def test_an_option_that_a_call_lacks_takes_its_default():
    logits = to_tensor([[0.0, 1.0, 2.0]])
    assert_same(
        read(_paddle.run("sampling_probs", {"logits": logits})), read(pf.sampling_probs(logits))
    )


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("seed", [-2, 2**63 + 1, 5 - 2**70])
def test_a_graph_keeps_every_bit_of_a_seed(seed):
    def call():
        return pf.make_dropout_mask([64], 0.5, seed=seed, offset=seed)

    assert_same(read(full_graph(call, [])([])), read(call()))


@each(DIFFERENTIABLE)
def test_a_second_backward_pass_needs_retain_graph(example):
    tensors = example.tracked()
    out = example.call(*tensors)[0]
    gradients = []
    for retain_graph in (True, False):
        out.backward(ones_like(out), retain_graph=retain_graph)
        gradients.append(read(tensors[0].grad))
        for tensor in tensors:
            tensor.clear_gradient(False)
    assert_same(*gradients)
    with pytest.raises(ValueError, match="retain_graph"):
        out.backward(ones_like(out))


@each(DIFFERENTIABLE)
def test_a_second_derivative_raises(example):
    tensors = example.tracked()
    out = example.call(*tensors)[0]
    d_out = ones_like(out)
    d_out.stop_gradient = False
    [slope] = paddle.grad(out, tensors[0], d_out, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.backward(ones_like(slope))


@pytest.mark.paddle_kernels
def test_a_second_derivative_through_a_product_raises():
    x = to_tensor([[1.0, 2.0]], stop_gradient=False)
    [slope] = paddle.grad(pf.swiglu(x * x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="swiglu: there is no second derivative"):
        (slope * slope).sum().backward()


@pytest.mark.paddle_kernels
@each(IN_PLACE)
def test_an_update_in_place_refuses_to_pass_a_gradient(example):
    tensors, index = example.tensors(), updated_index(example)
    leaf = tensors[index]
    leaf.stop_gradient = False
    with pytest.raises(ValueError, match=f"^{example.op.__name__}: .*is a leaf"):
        example.call(*tensors)
    assert_same(read(leaf), [example.arrays()[index]])

    tensors[index] = leaf * 1
    assert_same(read(example.call(*tensors)), example.expected())
    with pytest.raises((NotImplementedError, OSError), match="an update in place has no gradient"):
        tensors[index].sum().backward()


@pytest.mark.paddle_kernels
@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="its slices may be copies")
def test_an_update_in_place_refuses_a_view_whose_base_could_pass_a_gradient():
    base, mask = to_tensor([[1.0, 2.0, 3.0]], stop_gradient=False) * 1, to_tensor([[1]], "int32")
    with pytest.raises(ValueError, match="^apply_token_mask: logits is a view that needs a grad"):
        fd.apply_token_mask(base[:, :2], mask)
    assert base.tolist() == [[1, 2, 3]]
    with paddle.no_grad():
        fd.apply_token_mask(base[:, :2], mask)
    assert base.tolist() == [[1, -np.inf, 3]]


def mask_and_argmax(logits):
    fd.apply_token_mask(logits, paddle.full([1, 1], 0b0011, "int32"))
    return logits.argmax(-1)


@paddle.jit.not_to_static
def mask_and_sample(logits):
    fd.apply_token_mask(logits, paddle.full([1, 1], 0b0011, "int32"))
    return pf.sample(logits, top_k=1).token_ids


def untranslated_step(logits):
    return mask_and_sample(logits)


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("step", [mask_and_argmax, untranslated_step])
def test_a_saved_program_obeys_a_mask_whose_result_is_ignored(step, tmp_path):
    specs = [paddle.static.InputSpec([1, 4])]
    paddle.jit.save(paddle.jit.to_static(step, specs, full_graph=True), str(tmp_path / "step"))
    assert paddle.jit.load(str(tmp_path / "step"))(row()).tolist() == [1]


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_an_update_in_place_refuses_to_pass_a_gradient_in_a_graph():
    def call(logits, mask):
        return fd.apply_token_mask(logits * 2, mask)

    logits = to_tensor([[1.0, 2.0]], stop_gradient=False)
    out = paddle.jit.to_static(call, full_graph=True)(logits, to_tensor([[1]], "int32"))
    assert out.tolist() == [[2, -np.inf]]
    with pytest.raises(NotImplementedError, match="an update in place has no gradient"):
        out.sum().backward()


@pytest.mark.paddle_kernels
@each(IN_PLACE)
def test_a_gradient_notices_that_what_it_saved_was_updated(example):
    tensors = example.tensors()
    saved = tensors[updated_index(example)]
    product = saved * paddle.to_tensor(np.ones(saved.shape, "float32"), stop_gradient=False)
    example.call(*tensors)
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


@each(EXAMPLES)
def test_without_autograd_every_call_takes_the_direct_entry(example, monkeypatch):
    tensors = example.tensors()
    for tensor, spec in zip(tensors, example.inputs):
        tensor.stop_gradient = "float" not in spec.dtype
    with paddle.no_grad():
        assert [direct for *_, direct in op_calls(example, monkeypatch, tensors)] == [True]


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("mode", ["eager", "tracked", "graph"])
@each([e for e in EXAMPLES if e.inputs])
def test_a_distributed_tensor_is_refused(example, mode):
    dist = paddle.distributed
    mesh = dist.ProcessMesh([0], dim_names=["x"])
    for index in range(len(example.inputs)):
        tensors = example.tracked() if mode == "tracked" else example.tensors()

        def call(inputs, index):
            sharded = dist.shard_tensor(inputs[index], mesh, [dist.Replicate()])
            return example.call(*inputs[:index], sharded, *inputs[index + 1 :])

        if mode == "graph":
            call = paddle.jit.to_static(call, full_graph=True)
        with pytest.raises((TypeError, NotImplementedError), match="dense tensor|keep strides"):
            call(tensors, index)


def row():
    return to_tensor([[1.0, 2.0, 3.0, 4.0]])


def one():
    return to_tensor([1.0])


def ids():
    return to_tensor([[0]], "int64")


# fmt: off
REFUSALS = [
    ("quantize: x must be a paddle.Tensor, got numpy.ndarray",
     lambda: pf.quantize(np.ones(4), "mxfp8")),
    ("sample: logit_bias must be a pair", lambda: pf.sample(row(), logit_bias={1: 2.0})),
    ("sample: logit_bias must be a pair", lambda: pf.sample(row(), logit_bias={1: 2.0, 2: 1.0})),
    ("sampling_probs: penalties must be", lambda: pf.sampling_probs(row(), penalties=1.1)),
    ("sample: top_p must be in [0, 1], got 1.000001", lambda: pf.sample(row(), top_p=1 + 1e-6)),
    ("swiglu: a limit of 0 would make every result 0; pass None",
     lambda: pf.swiglu(row(), limit=0.0)),
    ("swiglu_quantize: a limit of 0", lambda: pf.swiglu_quantize(row(), "mxfp8", limit=0)),
    ("swiglu: interleaved cannot be 'false'", lambda: pf.swiglu(row(), interleaved="false")),
    ("geglu: approximate cannot be 'none'", lambda: pf.geglu(row(), approximate="none")),
    ("route: renormalize cannot be 'false'", lambda: pf.route(row(), 1, renormalize="false")),
    ("top_p_sampling: return_top cannot be 'no'",
     lambda: pf.top_p_sampling(row(), to_tensor([1.0]), return_top="no")),
    ("per_token_quant: use_ue8m0 cannot be 'no'", lambda: fd.per_token_quant(row(), 128, "no")),
    ("swiglu: beta cannot be a tensor", lambda: pf.swiglu(row(), beta=to_tensor(1.0))),
    ("route: top_k cannot be a tensor", lambda: pf.route(row(), to_tensor(1, "int64"))),
    ("dispatch: capacity cannot be a tensor", lambda: pf.dispatch(row(), ids(), 1, ids())),
    ("sample: num_logprobs cannot be a tensor", lambda: pf.sample(row(), num_logprobs=ids())),
    ("top_p_sampling: seed cannot be a tensor",
     lambda: pf.top_p_sampling(row(), to_tensor([1.0]), seed=ids())),
    ("make_dropout_mask: shape cannot be a tensor", lambda: pf.make_dropout_mask(ids(), 0.5)),
    ("moe_topk_select: gating_logits must be float32",
     lambda: fd.moe_topk_select(ids(), None, 1, True)),
    ("rejection_top_p_sampling: top_p must be a paddle.Tensor, got float",
     lambda: fd.rejection_top_p_sampling(row(), 0.5)),
    ("dispatch: capacity cannot be False", lambda: pf.dispatch(row(), ids(), 1, False)),
    ("sample: top_k cannot be True", lambda: pf.sample(row(), top_k=True)),
    ("swiglu: beta cannot be True", lambda: pf.swiglu(row(), beta=True)),
    ("sample: temperature must be 0 or more, got nan",
     lambda: pf.sample(row(), temperature=np.nan)),
    ("sample: temperature cannot be a list; it must be a number or a tensor",
     lambda: pf.sample(row(), temperature=[0.5])),
    ("sample: top_p_mode cannot hold a NUL", lambda: pf.sample(row(), top_p_mode="truncated\0")),
    ("top_p_sampling: mode must be", lambda: pf.top_p_sampling(row(), one(), mode="truncate")),
    ("top_k_top_p_sampling: mode must be", lambda: fd.top_k_top_p_sampling(row(), one(), mode="")),
    ("top_k_top_p_sampling: order must be",
     lambda: fd.top_k_top_p_sampling(row(), one(), order="top_k")),
    ("swigluoai: type must be", lambda: fd.swigluoai(row(), 1.0, 7.0, "interleaved")),
    ("swigluoai: limit must be positive", lambda: fd.swigluoai(row(), 1.0, 0, "interleave")),
    ("fp8_quant_blockwise: epsilon must be",
     lambda: fd.fp8_quant_blockwise(to_tensor([[1.0]], "bfloat16"), np.nan)),
    ("quantize: nvfp4 needs a global_scale", lambda: pf.quantize(row(), "nvfp4")),
    ("swiglu_quantize: nvfp4 needs a global_scale", lambda: pf.swiglu_quantize(row(), "nvfp4")),
    ("swiglu: axis 1 of x must have even length",
     lambda: pf.swiglu(to_tensor([[1.0]], stop_gradient=False))),
]
# fmt: on


@pytest.mark.parametrize("start, call", REFUSALS, ids=[start for start, _ in REFUSALS])
def test_a_refusal_starts_with_the_function_and_names_the_argument(start, call):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(start)}"):
        call()


def plain_options(example):
    """Each parameter of the op that takes a string or a bool, and the example's arguments."""
    args, options = example.bind(example.tensors())
    bound = inspect.signature(example.op).bind(*args, **options)
    bound.apply_defaults()
    names = [name for name, value in bound.arguments.items() if isinstance(value, (str, bool))]
    return names, bound


# These are read by neither upstream nor us.
IGNORED = (
    "enable_softmax_top_k_fused",
    "return_transpose_only",
    "is_cuda_platform",
    "norm_topk_prob",
)


@each(EXAMPLES)
def test_an_array_for_a_string_or_a_bool_is_refused_by_name(example):
    for name in set(plain_options(example)[0]) - set(IGNORED):
        bound = plain_options(example)[1]
        bound.arguments[name] = np.zeros(2)
        with pytest.raises(TypeError, match=f"^{example.op.__name__}: "):
            example.op(*bound.args, **bound.kwargs)


@pytest.mark.host
@pytest.mark.paddle_kernels
@pytest.mark.parametrize("call, message", [(pf.sample, "vocabulary"), (pf.swiglu, "even length")])
def test_a_large_view_is_refused_before_it_is_copied(call, message):
    view = paddle.as_strided(to_tensor([1.0]), [2**16, 2**23 + 1], [0, 0])  # 2 TB as a copy
    with pytest.raises(ValueError, match=message):
        call(view)


@pytest.mark.host
@pytest.mark.paddle_kernels
def test_a_large_view_that_passes_its_checks_draws_as_its_copy_does():
    view = paddle.as_strided(to_tensor(np.arange(8.0) / 8), [2**18, 8], [0, 1])
    draws = []
    for logits in view, to_tensor(np.tile(np.arange(8.0) / 8, (2**18, 1))):
        paddle.seed(1)
        draws.append(read(pf.sample(logits)))
    assert_same(*draws)


def test_numpy_bools_are_flags():
    for flag in (False, True):
        expected = to_numpy(pf.swiglu(row(), interleaved=flag))
        assert (to_numpy(pf.swiglu(row(), interleaved=np.bool_(flag))) == expected).all()
