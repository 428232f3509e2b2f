"""`MoELayer`: its results, its training, its stored format, and a user's own gate and GEMM."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from moe_checks import layer_reference, normal, zeros
from numpy.testing import assert_allclose, assert_array_equal
from paddle.amp.auto_cast import amp_initialize

from paddle_fused import MoELayer
from paddle_fused.testing import to_numpy, to_tensor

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


class FromNumPy(paddle.nn.initializer.Initializer):
    """Seeded, and needs none of Paddle's kernels."""

    def forward(self, weight, block=None):
        values = np.random.default_rng(weight.shape).normal(
            0, weight.shape[-2] ** -0.5, weight.shape
        )
        to_tensor(values)._share_underline_tensor_to(weight)


def make_layer(**options):
    layer = MoELayer(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, weight_attr=FromNumPy(), **options)
    if options.get("correction_bias"):
        layer.router.correction_bias = to_tensor(np.linspace(0.3, -0.3, EXPERTS))
    return layer


def state_of(layer):
    return {name: to_numpy(tensor) for name, tensor in layer.state_dict().items()}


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
                assert_allclose(to_numpy(layer(to_tensor(x))), expected, strict=True, **TOLERANCE)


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
    "message, changes",
    [
        ("top_k must be in", dict(top_k=9)),
        ("top_k must be in", dict(top_k=0)),
        ("sizes must be positive", dict(intermediate_size=0)),
        ("num_shared_experts not negative", dict(num_shared_experts=-1)),
        ("do not divide among 3 ranks", dict(group=SimpleNamespace(nranks=3, rank=0))),
        ("not in the group", dict(group=SimpleNamespace(nranks=-1, rank=-1))),
    ],
)
def test_bad_sizes_are_refused(message, changes):
    with pytest.raises(ValueError, match=f"MoELayer: .*{message}"):
        MoELayer(**{**dict(hidden_size=4, intermediate_size=4, num_experts=8, top_k=2), **changes})


@pytest.mark.parametrize("shape", [(), (2, 2 * HIDDEN), (HIDDEN, 2, 8)], ids=str)
def test_tokens_of_the_wrong_width_are_refused(shape):
    with pytest.raises(ValueError, match=f"the last axis of x must be {HIDDEN}"):
        make_layer()(zeros(*shape))
