"""`MoELayer`: its results, its training, its stored format, and a user's own gate and GEMM."""

import contextlib
import copy
import inspect
import pickle
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from inputs import normal, zeros
from layers import FromNumPy, state_of
from numpy.testing import assert_allclose, assert_array_equal
from paddle.amp.auto_cast import amp_initialize

from paddle_fused import MoELayer
from paddle_fused.layer import _paddle_gemm
from paddle_fused.testing import round_to, to_numpy, to_tensor
from paddle_fused.testing._layer import layer_reference

paddle_kernels = pytest.mark.paddle_kernels
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 16, 12, 8, 3

# Values are near 1 and pass through three float32 sums of up to 24 terms: under 100 roundings.
TOLERANCE = dict(rtol=1e-5, atol=1e-5, equal_nan=False)

DEEPSEEK = dict(scoring="sigmoid", n_group=4, topk_group=2, routed_scale=2.5)
CONFIGS = {
    "plain": {},
    "raw weights": dict(renormalize=False),
    "deepseek": dict(DEEPSEEK, correction_bias=True, num_shared_experts=1),
    "shared with options": dict(num_shared_experts=2, swiglu_options=dict(beta=1.702)),
}
CAPACITIES = [None, 2, 16]  # dropless, dropping, and mostly padding
SIZES = dict(hidden_size=4, intermediate_size=4, num_experts=8, top_k=2)


def make_layer(**options):
    layer = MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, weight_attr=FromNumPy(), **options)
    if options.get("correction_bias"):
        layer.router.correction_bias = to_tensor(np.linspace(0.3, -0.3, EXPERTS))
    return layer


def expected_of(state, x, swiglu_options=(), correction_bias=0, num_shared_experts=0, **options):
    return layer_reference(state, x, TOP_K, **dict(swiglu_options), **options)


@paddle_kernels
@pytest.mark.parametrize("capacity", [*CAPACITIES, 0])
@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_output_matches_the_reference(options, capacity):
    rng, layer = np.random.default_rng(0), make_layer(capacity=capacity, **options)
    for shape in (1,), (13,), (2, 5), (), (0,), (2, 0):
        x = normal(rng, *shape, HIDDEN)
        expected = expected_of(state_of(layer), x, capacity=capacity, **options)
        for training in True, False:
            with paddle.set_grad_enabled(training):
                actual = to_numpy(layer(to_tensor(x)))
            assert actual.shape == expected.shape
            assert_allclose(actual, expected, **TOLERANCE)


@paddle_kernels
@pytest.mark.parametrize("capacity", CAPACITIES)
def test_a_nan_token_leaves_the_others_alone(capacity):
    layer, x = make_layer(capacity=capacity), normal(np.random.default_rng(1), 6, HIDDEN)
    clean = to_numpy(layer(to_tensor(x)))
    padded = to_numpy(layer(to_tensor(np.vstack([x, np.full((3, HIDDEN), np.nan)]))))
    assert_allclose(padded[:6], clean, **TOLERANCE)


def assert_gradients_match(layer, x, options, expert_ids=None):
    """Along random directions, against central differences of the float64 reference."""
    rng, leaf = np.random.default_rng(2), to_tensor(x, stop_gradient=False)
    d_out, values = normal(rng, *x.shape), dict(state_of(layer), x=x)
    out = layer(leaf, None if expert_ids is None else to_tensor(expert_ids, "int64"))
    out.backward(to_tensor(d_out))

    def loss(name, nudge):
        state = {**values, name: values[name] + nudge}
        return (expected_of(state, state["x"], expert_ids=expert_ids, **options) * d_out).sum()

    for name, tensor in [*layer.named_parameters(), ("x", leaf)]:
        for direction in rng.standard_normal((3, *tensor.shape)):
            terms = to_numpy(tensor.grad) * direction
            slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
            assert abs(terms.sum() - slope) <= 1e-5 * np.linalg.norm(terms) + 1e-8, name


@paddle_kernels
@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_gradients_match_finite_differences(options, capacity):
    options, x = dict(options, capacity=capacity), normal(np.random.default_rng(3), 2, 4, HIDDEN)
    assert_gradients_match(make_layer(**options), x, options)


@paddle_kernels
@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("ids", [[[1, 6, -1], [6, 99, 1], [-1, -1, -1]], [[-1] * 3] * 3], ids=str)
def test_padding_never_reaches_a_weight_gradient(capacity, ids):
    """The emulator fills unwritten rows with NaN. Elsewhere, a NaN batch dirties the allocator."""
    layer = make_layer(capacity=capacity)
    layer(to_tensor(np.full((64, HIDDEN), np.nan)))
    x = normal(np.random.default_rng(4), 3, HIDDEN)
    assert_gradients_match(layer, x, dict(capacity=capacity), ids)
    idle = np.setdiff1d(np.arange(EXPERTS), ids)
    for weight in layer.up_gate_weight, layer.down_weight:
        assert_array_equal(to_numpy(weight.grad)[idle], 0)


COPYING_HOOKS = {
    "clone": (lambda tensor: tensor.detach().clone(), lambda tensor: tensor),
    "offload": (lambda tensor: tensor.numpy(), paddle.to_tensor),
}
VIEWS = {
    "whole": lambda tensor: tensor,
    "slice": lambda tensor: tensor[2:],
    "transpose": lambda tensor: tensor.T.contiguous().T,
}


@paddle_kernels
@pytest.mark.skipif(paddle.__version__ < "3", reason="hooks crash Paddle 2 in a custom op")
@pytest.mark.parametrize("capacity", [None, 2])
@pytest.mark.parametrize("hooks", COPYING_HOOKS.values(), ids=COPYING_HOOKS)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("replay", [False, True])
def test_hooks_that_copy_saved_tensors_leave_the_gradients_alone(capacity, hooks, view, replay):
    def gradients(context):
        layer = make_layer(capacity=capacity, **CONFIGS["deepseek"])
        x = to_tensor(normal(np.random.default_rng(13), 8, HIDDEN), stop_gradient=False)
        ids = to_tensor(np.arange(8 * TOP_K).reshape(8, TOP_K) % 7, "int64")
        mask = to_tensor(np.arange(8) % 3 > 0, "bool")
        arguments = [view(tensor) for tensor in ([x, ids, mask] if replay else [x])]
        with context:
            out = layer(*arguments)
        out.square().sum().backward()
        return [to_numpy(tensor.grad) for tensor in (x, *layer.parameters())]

    hooked = gradients(paddle.autograd.saved_tensors_hooks(*hooks))
    for actual, expected in zip(hooked, gradients(contextlib.nullcontext())):
        assert expected.any()
        assert_allclose(actual, expected, **TOLERANCE)


@paddle_kernels
def test_without_hooks_a_dropless_layer_does_not_copy_its_experts(monkeypatch):
    layer, addresses, matmul = make_layer(), set(), paddle.matmul

    def spy(rows, weight):
        addresses.add(weight.data_ptr())
        return matmul(rows, weight)

    monkeypatch.setattr(paddle, "matmul", spy)
    layer(zeros(1, HIDDEN), to_tensor([[0, 3, 7]], "int64"))
    for weight in layer.up_gate_weight, layer.down_weight:
        size = 4 * weight.shape[1] * weight.shape[2]
        assert {weight.data_ptr() + expert * size for expert in (0, 3, 7)} <= addresses


@paddle_kernels
@pytest.mark.parametrize("capacity", [None, 2])
def test_an_empty_batch_has_zero_gradients(capacity):
    layer = make_layer(capacity=capacity, num_shared_experts=1)
    assert_gradients_match(layer, np.zeros((0, HIDDEN)), dict(capacity=capacity))


@paddle_kernels
@pytest.mark.parametrize("capacity", [None, 16])
def test_an_optimizer_fits_a_batch(capacity):
    paddle.seed(0)
    layer = MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, capacity=capacity, correction_bias=True)
    optimizer = paddle.optimizer.Adam(0.02, parameters=layer.parameters())
    x, target = (to_tensor(values) for values in normal(np.random.default_rng(5), 2, 8, HIDDEN))
    losses = []
    for _ in range(30):
        loss = paddle.nn.functional.mse_loss(layer(x), target)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 10
    assert not to_numpy(layer.router.correction_bias).any()


def test_state_dict_has_these_keys_and_shapes():
    routed = {"router.weight": [16, 8], "up_gate_weight": [8, 16, 24], "down_weight": [8, 12, 16]}
    optional = {
        "router.correction_bias": [8],
        "shared_up_gate_weight": [16, 48],
        "shared_down_weight": [24, 16],
    }
    shard = {"up_gate_weight": [2, 16, 24], "down_weight": [2, 12, 16]}
    for options, shapes in [
        ({}, routed),
        (dict(correction_bias=True, num_shared_experts=2), {**routed, **optional}),
        (dict(group=SimpleNamespace(nranks=4, rank=1)), {**routed, **shard}),
    ]:
        state = make_layer(**options).state_dict()
        assert {name: list(tensor.shape) for name, tensor in state.items()} == shapes


@paddle_kernels
def test_a_saved_layer_loads_into_either_layout(tmp_path):
    options, x = CONFIGS["deepseek"], to_tensor(normal(np.random.default_rng(6), 5, HIDDEN))
    saved = make_layer(**options)
    paddle.save(saved.state_dict(), str(tmp_path / "layer.pdparams"))
    loaded = MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, capacity=5, **options)
    loaded.set_state_dict(paddle.load(str(tmp_path / "layer.pdparams")))
    assert_allclose(to_numpy(loaded(x)), to_numpy(saved(x)), **TOLERANCE)


@paddle_kernels
@pytest.mark.host
def test_the_router_stays_float32_beside_16_bit_experts():
    options = dict(correction_bias=True, num_shared_experts=1)
    built = MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, dtype="bfloat16", **options)
    # This is how amp.decorate casts, which it declines to do on a CPU.
    (cast,) = amp_initialize([make_layer(**options)], "bfloat16", excluded_layers=None)
    for layer in built, cast:
        for name, tensor in layer.state_dict().items():
            assert tensor.dtype == (paddle.float32 if "router" in name else paddle.bfloat16), name


def in_place_to(tensor, device=None, dtype=None, *options):
    """`Tensor._to` as older Paddles have it. Without that, `Layer.astype` casts nothing."""
    return paddle.nn.Layer()._transform(tensor, device, dtype, True)


CASTS = {
    "to": lambda layer: layer.to(dtype="bfloat16"),
    "to a device": lambda layer: layer.to("cpu", paddle.bfloat16),
    "astype": lambda layer: layer.astype("bfloat16"),
    "bfloat16": lambda layer: layer.bfloat16(),
    "float16": lambda layer: layer.float16(),
    "amp": lambda layer: amp_initialize([layer], "bfloat16", excluded_layers=None),
}


@paddle_kernels
@pytest.mark.host
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("through", ["router", "layer", "parent"])
def test_no_cast_rounds_the_router(monkeypatch, cast, through):
    for name in "is_bfloat16_supported", "is_float16_supported":
        monkeypatch.setattr(paddle.amp, name, lambda: True)
    monkeypatch.setattr(paddle.Tensor, "_to", in_place_to)
    layer = copy.deepcopy(make_layer(correction_bias=True))
    before = state_of(layer.router)
    for _ in range(2):
        cast(dict(router=layer.router, layer=layer, parent=paddle.nn.Sequential(layer))[through])

    assert (layer.down_weight.dtype == paddle.float32) == (through == "router")
    for name, tensor in layer.router.state_dict().items():
        assert tensor.dtype == paddle.float32
        assert_array_equal(to_numpy(tensor), before[name])
        assert tensor.to("float16").dtype == paddle.float16  # a gate may ask for this


@paddle_kernels
@pytest.mark.host
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("as_numpy", [False, True])
def test_a_state_dict_with_a_16_bit_router_loads(dtype, as_numpy):
    values = state_of(paddle.nn.Sequential(make_layer(correction_bias=True)))
    saved = {name: to_tensor(array, dtype) for name, array in values.items()}
    model = paddle.nn.Sequential(MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, 2, correction_bias=True))
    model.to(dtype=dtype)
    model.set_state_dict({name: each.numpy() if as_numpy else each for name, each in saved.items()})
    for name, tensor in model.state_dict().items():
        assert (tensor.dtype == paddle.float32) == ("router" in name)
        assert_array_equal(to_numpy(tensor), round_to(values[name], dtype))


@paddle_kernels
@pytest.mark.host
def test_a_layer_can_be_copied_after_a_partial_load():
    layer = make_layer(correction_bias=True)
    with pytest.warns(UserWarning, match="Skip loading"):
        layer.set_state_dict({})
    twins = [copy.deepcopy(layer)]
    if paddle.Tensor.__reduce_ex__ is not object.__reduce_ex__:  # older Paddles pickle no tensor
        twins.append(pickle.loads(pickle.dumps(layer)))
    for twin in twins:
        twin.router.weight.set_value(np.zeros((HIDDEN, EXPERTS), np.float32))
        assert to_numpy(layer.router.weight).all() and not to_numpy(twin.router.weight).any()


@paddle_kernels
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "weight_attr",
    [None, paddle.nn.initializer.Uniform(), paddle.ParamAttr(learning_rate=0.5)],
    ids=["default", "initializer", "attr"],
)
def test_one_seed_gives_each_rank_its_own_experts_and_the_same_of_all_else(weight_attr, lazy):
    def draws(rank):
        paddle.seed(0)
        options = dict(group=SimpleNamespace(nranks=4, rank=rank), weight_attr=weight_attr)
        with paddle.LazyGuard() if lazy else contextlib.nullcontext():
            layer = MoELayer(8, 8, 8, 2, num_shared_experts=1, **options)
        for weight in layer.parameters() if lazy else []:
            weight.initialize()
        return dict(state_of(layer), next_draw=to_numpy(paddle.rand([4])))

    ranks = [draws(rank) for rank in range(4)]
    for name in ranks[0]:
        values = np.stack([each[name] for each in ranks])
        if name in ("up_gate_weight", "down_weight"):
            assert len(np.unique(values.reshape(8, -1), axis=0)) == 8, name
        else:
            assert (values == values[0]).all(), name


@paddle_kernels
@pytest.mark.parametrize("capacity", [None, 16])
@pytest.mark.parametrize(
    "gemm", [None, lambda *arguments: _paddle_gemm(*arguments)], ids=["ours", "own"]
)
def test_paddles_nan_check_finds_no_unwritten_rows(capacity, gemm):
    """The emulator fills unwritten rows with NaN. Elsewhere, NaN tensors dirty the allocator."""
    layer = make_layer(capacity=capacity, gemm=gemm)
    x, ids = normal(np.random.default_rng(11), 40, HIDDEN), [[1, -1, -1]] * 40
    arguments = to_tensor(x), to_tensor(ids, "int64")
    for rows in [40 * TOP_K, EXPERTS * 16] * 4:
        [to_tensor(np.full((rows, width), np.nan)) for width in (HIDDEN, INTERMEDIATE) * 4]
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with paddle.no_grad():
            out = layer(*arguments)
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})
    expected = expected_of(state_of(layer), x, expert_ids=ids, capacity=capacity)
    assert_allclose(to_numpy(out), expected, **TOLERANCE)


@paddle_kernels
def test_only_the_masked_layer_becomes_a_static_graph():
    def to_static(layer):
        spec = paddle.static.InputSpec([None, None, HIDDEN])
        return paddle.jit.to_static(layer, input_spec=[spec], full_graph=True)

    options, rng = dict(CONFIGS["deepseek"], capacity=4), np.random.default_rng(7)
    layer = to_static(make_layer(**options))
    assert_gradients_match(layer, normal(rng, 2, 3, HIDDEN), options)
    x = normal(rng, 3, 5, HIDDEN)
    assert_allclose(
        to_numpy(layer(to_tensor(x))), expected_of(state_of(layer), x, **options), **TOLERANCE
    )
    with pytest.raises(NotImplementedError, match="needs a capacity"):
        to_static(make_layer())(to_tensor(x))


def numpy_gate(x, weight):
    return to_tensor(to_numpy(x) @ to_numpy(weight))


def numpy_gemm(rows, weight, counts):
    """Like DeepGEMM, it computes live rows only."""
    rows, weight, counts = to_numpy(rows), to_numpy(weight), to_numpy(counts)
    out = np.full((*rows.shape[:-1], weight.shape[-1]), np.nan)
    for expert, (count, end) in enumerate(zip(counts, np.cumsum(counts))):
        live = np.s_[expert, :count] if rows.ndim == 3 else np.s_[end - count : end]
        out[live] = rows[live] @ weight[expert]
    return to_tensor(out)


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_a_users_gate_and_gemm_replace_all_of_paddles_kernels(capacity):
    options = dict(DEEPSEEK, correction_bias=True, capacity=capacity)
    layer = make_layer(gate=numpy_gate, gemm=numpy_gemm, **options)
    x = normal(np.random.default_rng(8), 2, 5, HIDDEN)
    for ids in None, np.arange(30).reshape(10, 3) % 11 - 1:
        with paddle.no_grad():
            out = layer(to_tensor(x), None if ids is None else to_tensor(ids, "int32"))
        expected = expected_of(state_of(layer), x, expert_ids=ids, **options)
        assert_allclose(to_numpy(out), expected, **TOLERANCE)


@pytest.mark.gpu
def test_a_captured_layer_follows_its_input():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    from paddle.device.cuda.graphs import CUDAGraph

    def as_torch(tensor):
        memory = dict(shape=tuple(tensor.shape), typestr="<f4", data=(tensor.data_ptr(), False))
        interface = SimpleNamespace(__cuda_array_interface__=dict(memory, version=2))
        return torch.as_tensor(interface, device="cuda")

    # By their width: the logits, and the results of the two GEMMs.
    tokens, capacity = 6, 4
    outputs = [zeros(EXPERTS, capacity, width) for width in (2 * INTERMEDIATE, HIDDEN)]
    outputs = {out.shape[-1]: out for out in [zeros(tokens, EXPERTS), *outputs]}

    def multiply(rows, weight, counts=None):
        out = outputs[weight.shape[-1]]
        stream = torch.cuda.ExternalStream(paddle.device.cuda.current_stream().cuda_stream)
        with torch.cuda.stream(stream):
            product = torch.mm if counts is None else torch.bmm
            product(as_torch(rows), as_torch(weight), out=as_torch(out))
        return out

    options, rng = dict(DEEPSEEK, correction_bias=True, capacity=capacity), np.random.default_rng(9)
    layer, x = make_layer(gate=multiply, gemm=multiply, **options), zeros(tokens, HIDDEN)
    graph = CUDAGraph()
    with paddle.no_grad():
        layer(x)  # cuBLAS sets up a stream on its first use, which a capture would refuse
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            out = layer(x)
        finally:
            graph.capture_end()

    for values in normal(rng, 3, tokens, HIDDEN):
        as_torch(x).copy_(torch.from_numpy(values).float())
        torch.cuda.synchronize()
        graph.replay()
        torch.cuda.synchronize()
        assert_allclose(to_numpy(out), expected_of(state_of(layer), values, **options), **TOLERANCE)
    del out  # its memory belongs to the graph
    graph.reset()


@pytest.mark.host
@pytest.mark.parametrize(
    "error, message, changes",
    [
        (ValueError, "top_k must be in", dict(top_k=9)),
        (ValueError, "top_k must be in", dict(top_k=0)),
        (ValueError, "top_k must be in", dict(top_k=3, n_group=4)),
        (TypeError, "top_k", dict(top_k=2.0)),
        (ValueError, "intermediate_size must be at least 1", dict(intermediate_size=0)),
        (TypeError, "hidden_size must be an integer", dict(hidden_size=4.0)),
        (ValueError, "num_shared_experts must be at least 0", dict(num_shared_experts=-1)),
        (ValueError, "num_experts", dict(num_experts=4097)),
        (ValueError, "num_experts.* 3 ranks", dict(group=SimpleNamespace(nranks=3, rank=0))),
        (ValueError, "not in the group", dict(group=SimpleNamespace(nranks=-1, rank=-1))),
        (TypeError, "group", dict(group=[0, 1])),
        (ValueError, "scoring.*sigmod", dict(scoring="sigmod")),
        (ValueError, "n_group", dict(n_group=3)),
        (ValueError, "topk_group", dict(n_group=2, topk_group=3)),
        (ValueError, "routed_scale", dict(routed_scale=np.inf)),
        (TypeError, "routed_scale", dict(routed_scale=None)),
        (ValueError, "capacity", dict(capacity=-1)),
        (ValueError, "capacity", dict(capacity=2**28)),
        (TypeError, "capacity", dict(capacity=1.25)),
        (TypeError, "correction_bias", dict(correction_bias=np.zeros(8))),
        (TypeError, "swiglu_options", dict(swiglu_options=1.702)),
        (TypeError, "swiglu_options.*alpha", dict(swiglu_options=dict(alpha=1.702))),
        (TypeError, "swiglu_options.*zero_padding", dict(swiglu_options=dict(zero_padding=True))),
        (ValueError, "swiglu_options.*beta", dict(swiglu_options=dict(beta=np.nan))),
        (ValueError, "swiglu_options.*limit", dict(swiglu_options=dict(limit=-1))),
        (ValueError, "swiglu_options.*limit.*None", dict(swiglu_options=dict(limit=0))),
        (TypeError, "gate", dict(gate="softmax")),
        (TypeError, "gemm", dict(gemm="deepgemm")),
        (TypeError, "dtype", dict(dtype="float64")),
        (TypeError, "dtype", dict(dtype="bf16")),
        (ValueError, "weight_attr", dict(weight_attr=paddle.ParamAttr(name="weight"))),
        (TypeError, "weight_attr", dict(weight_attr=False)),
        (TypeError, "dtype", dict(dtype=False)),
        (ValueError, "top_k=1.*renormalize=False.*renormalize=True", dict(top_k=1)),
        (ValueError, "top_k=1.*renormalize", dict(top_k=np.int64(1), renormalize=None)),
    ],
)
def test_bad_options_are_refused_at_construction(error, message, changes):
    with pytest.raises(error, match=f"^MoELayer: .*{message}"):
        MoELayer(**{**SIZES, **changes})


@pytest.mark.host
@pytest.mark.parametrize(
    "name", [*SIZES, "capacity", "n_group", "topk_group", "num_shared_experts"]
)
def test_a_bool_is_not_a_size(name):
    for value in False, True, np.True_, to_tensor(True, "bool"):
        with pytest.raises(TypeError, match=f"^MoELayer: {name} must be an integer"):
            MoELayer(**{**SIZES, name: value})


@pytest.mark.host
@pytest.mark.parametrize("name", list(inspect.signature(MoELayer.__init__).parameters)[1:])
def test_no_option_takes_an_array(name):
    for value in np.array([1, 2]), np.array(["max", "float32"]), to_tensor([1, 2], "int64"):
        with pytest.raises(TypeError, match=f"^MoELayer: {name} "):
            MoELayer(**{**SIZES, name: value})


@paddle_kernels
@pytest.mark.parametrize("renormalize", [False, True])
def test_one_expert_for_each_token_follows_renormalize(renormalize):
    layer = MoELayer(
        HIDDEN, INTERMEDIATE, EXPERTS, 1, renormalize=renormalize, weight_attr=FromNumPy()
    )
    x = normal(np.random.default_rng(12), 5, HIDDEN)
    out = layer(to_tensor(x))
    expected = layer_reference(state_of(layer), x, 1, renormalize=renormalize)
    assert_allclose(to_numpy(out), expected, **TOLERANCE)
    out.sum().backward()
    assert (abs(to_numpy(layer.router.weight.grad)).max() > 1e-3) != renormalize


@pytest.mark.host
def test_checking_the_options_adds_nothing_to_a_static_program():
    paddle.enable_static()
    try:
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            MoELayer(4, 4, np.int64(8), 2, capacity=np.int32(2), dtype=paddle.float16)
            with pytest.raises(ValueError, match="^MoELayer: scoring"):
                MoELayer(4, 4, 8, 2, scoring="sigmod")
        assert "pf_" not in str(program) and not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()


@paddle_kernels
@pytest.mark.parametrize("leading", [(), (6,), (2, 3), (1, 2, 3), (2, 0)], ids=str)
def test_replayed_ids_may_have_the_leading_axes_of_x(leading):
    rng, layer = np.random.default_rng(10), make_layer()
    x, ids = normal(rng, *leading, HIDDEN), rng.integers(0, EXPERTS, (*leading, TOP_K))
    flat = ids.reshape(-1, TOP_K)
    expected = expected_of(state_of(layer), x, expert_ids=flat)
    for given in ids, flat:
        out = layer(to_tensor(x), to_tensor(given, "int32"))
        assert_allclose(to_numpy(out), expected, **TOLERANCE)


@pytest.mark.parametrize("shape", [(3, 2, TOP_K), (2, 3, 1), (6 * TOP_K,), (2, TOP_K), ()], ids=str)
def test_replayed_ids_of_another_shape_are_refused(shape):
    with pytest.raises(ValueError, match="^MoELayer: expert_ids must have shape"):
        make_layer()(zeros(2, 3, HIDDEN), to_tensor(np.zeros(shape), "int64"))


@pytest.mark.parametrize("shape", [(), (2, 2 * HIDDEN), (HIDDEN, 2, 8)], ids=str)
def test_tokens_of_the_wrong_width_are_refused(shape):
    with pytest.raises(ValueError, match=f"the last axis of x must be {HIDDEN}"):
        make_layer()(zeros(*shape))


@pytest.mark.host
@pytest.mark.parametrize("name", ["x", "expert_ids", "token_mask"])
@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray], ids=["list", "ndarray"])
def test_an_argument_that_is_no_tensor_is_refused(name, convert):
    arrays = dict(
        x=np.ones((2, 1, HIDDEN), np.float32),
        expert_ids=np.ones((2, 1, TOP_K), np.int64),
        token_mask=np.ones((2, 1), bool),
    )
    arguments = {key: paddle.to_tensor(array) for key, array in arrays.items()}
    with pytest.raises(TypeError, match=f"^MoELayer: {name} must be .* tensor, got (list|ndarray)"):
        make_layer()(**{**arguments, name: convert(arrays[name])})


@pytest.mark.host
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "int8", "bool"])
@pytest.mark.parametrize(
    "options",
    [{}, dict(capacity=2), dict(gemm=numpy_gemm, num_shared_experts=1)],
    ids=lambda options: "-".join(options),
)
def test_tokens_of_the_wrong_dtype_are_refused(dtype, options):
    with pytest.raises(TypeError, match=f"^MoELayer: x must .*float32.* got {dtype}"):
        make_layer(**options)(to_tensor(np.ones((2, HIDDEN)), dtype))


@paddle_kernels
@pytest.mark.host
@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2 adds casts to a finished graph")
def test_a_static_graph_refuses_tokens_of_the_wrong_dtype():
    graph = paddle.jit.to_static(make_layer(capacity=2), full_graph=True)
    with pytest.raises(TypeError, match="MoELayer: x must .*float32.* got float16"):
        graph(to_tensor(np.ones((2, HIDDEN)), "float16"))


@pytest.mark.host
@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_replayed_ids_of_the_wrong_dtype_are_refused(dtype):
    with pytest.raises(TypeError, match=f"^MoELayer: expert_ids must be an integer .* got {dtype}"):
        make_layer()(zeros(2, HIDDEN), to_tensor(np.ones((2, TOP_K)), dtype))


@paddle_kernels
@pytest.mark.host
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_experts_on_the_cpu_need_a_gemm(dtype):
    layer = make_layer().to(dtype=dtype)
    with pytest.raises(TypeError, match=f"^MoELayer: .*{dtype}.*CPU.*dtype"):
        layer(to_tensor(np.ones((2, HIDDEN)), dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_users_gemm_may_take_tokens_of_another_dtype_than_its_weights(dtype):
    layer = make_layer(gate=numpy_gate, gemm=numpy_gemm)
    x = round_to(normal(np.random.default_rng(14), 5, HIDDEN), dtype)
    with paddle.no_grad():
        out = layer(to_tensor(x, dtype))
    assert_allclose(to_numpy(out), expected_of(state_of(layer), x), **TOLERANCE)


@paddle_kernels
@pytest.mark.host
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_takes_tokens_of_another_dtype_than_the_weights(monkeypatch, dtype):
    """`auto_cast` turns itself off on a CPU, so this sets what it would, with float32 products."""
    tracer = paddle.base.framework._dygraph_tracer()
    layer = make_layer(capacity=4, num_shared_experts=1)
    x = round_to(normal(np.random.default_rng(15), 5, HIDDEN), dtype)
    tokens, lists = to_tensor(x, dtype), tracer._get_amp_op_list()
    with monkeypatch.context() as patch:
        patch.setattr(tracer, "_amp_level", paddle.base.core.AmpLevel.O1)
        patch.setattr(tracer, "_amp_dtype", dtype)
        tracer._set_amp_op_list(set(), {"matmul", "matmul_v2", "bmm"})
        try:
            out = layer(tokens)
        finally:
            tracer._set_amp_op_list(*lists)
    assert_allclose(to_numpy(out), expected_of(state_of(layer), x, capacity=4), **TOLERANCE)
