"""Every op gives its eager results in each of Paddle's other ways of running it."""

import dataclasses
import inspect

import numpy as np
import paddle
import pytest
from op_table import (
    BITMASK,
    DIFFERENTIABLE,
    EXAMPLES,
    IN_PLACE,
    INTO_BUFFERS,
    LOGITS,
    REAL,
    SAVABLE,
    STRIDED,
    UNSEEDED,
    B,
    Example,
    assert_all_differ,
    assert_same,
    each,
    flatten,
    integers,
    normal,
    per_token_fp8,
    read,
    trained,
)
from static_graphs import full_graph, predict_in_new_process

import paddle_fused as pf
from paddle_fused import _paddle
from paddle_fused import fastdeploy as fd
from paddle_fused.testing import to_numpy

pytestmark = [
    pytest.mark.host,
    pytest.mark.paddle_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

BATCHES = [1, 3]

# Each passes Python's checks, and is refused by the op when the graph runs.
REFUSED = [
    Example(pf.swiglu, normal(B, 7), variant="odd_width"),
    Example(pf.swiglu, normal(), variant="no_axes"),
    Example(pf.glu, normal(B, 4), 5, variant="no_such_axis"),
    Example(pf.geglu, integers(0, 4, B, 4), variant="integers"),
    Example(pf.apply_dropout_mask, normal(B, 9), integers(0, 2, 4, dtype="bool"), 0.5),
    Example(pf.route, normal(B, 4), -2, variant="negative_k"),
    Example(pf.dispatch, normal(B), integers(0, 2, B, 2), -4, 2),
    Example(pf.combine, normal(4, 8), integers(0, 2, B), normal(B)),
    Example(pf.sample, LOGITS, top_p=2.0, seed=1, offset=0),
    Example(pf.sample, normal(B), num_logprobs=2**40, variant="one_axis"),
    Example(pf.top_p_sampling, LOGITS, normal(B), k=-3, return_top=True),
    Example(fd.per_token_quant, normal(), 128),
    Example(fd.apply_token_mask, LOGITS, normal(B, 10)),
]


def graph_of(example):
    return full_graph(example.call, example.inputs)


def inferred(graph):
    return [(output.shape, output.dtype) for output in flatten(graph.concrete_program.outputs)]


def twice(example):
    """Two calls on the same values, with nothing in the graph to tell them apart."""
    return lambda *tensors: [example.call(*tensors)[-1], example.call(*tensors)[-1]]


def on_constants(example):
    """A call on values that are part of the graph, so that a pass could run it ahead of time."""
    constants = [(list(a.shape), a.flat[0].item(), a.dtype.name) for a in example.arrays(64)]

    # A saved graph needs an input that reaches an output.
    return lambda x: (x + 1, example.call(*[paddle.full(*args) for args in constants])[-1])


@pytest.fixture
def sot(monkeypatch):
    """Compiles with SOT, which would otherwise leave a graph this small to eager mode."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    monkeypatch.setenv("MIN_GRAPH_SIZE", "0")

    def compile_example(example):
        OpcodeExecutorCache().clear()  # it is keyed by code, and `forward` serves every example
        op = example.op

        def forward(args, options):
            return op(*args, **options)

        compiled = paddle.jit.to_static(forward, full_graph=False)
        return lambda tensors: flatten(compiled(*example.bind(tensors)))

    return compile_example


@pytest.fixture(scope="module")
def layer():
    paddle.seed(0)
    layer = pf.MoELayer(16, 8, 4, 2, capacity=3, num_shared_experts=1, correction_bias=True)
    layer.eval()
    return layer


@pytest.fixture(scope="module")
def saved(tmp_path_factory, layer):
    """Saves every graph, and runs them all in one new process: `{key: (path, results)}`."""
    if paddle.__version__.startswith("3.0."):
        pytest.skip("this Paddle's Predictor cannot load a program without parameters")
    paddle.set_device("cpu")
    folder, paths, jobs = tmp_path_factory.mktemp("saved"), {}, {}

    def add(key, function, runs, **options):
        paths[key] = str(folder / str(len(paths)))
        paddle.jit.save(function, paths[key], **options)
        jobs[paths[key]] = runs

    for example in SAVABLE + REFUSED:
        add(example, graph_of(example), [example.arrays(batch) for batch in BATCHES])
    for example in UNSEEDED:
        add((example, twice), full_graph(twice(example), example.inputs), [example.arrays(64)] * 3)
        constant = full_graph(on_constants(example), [normal(1)])
        add((example, on_constants), constant, [[np.zeros(1, "float32")]] * 3)
    tokens = [[normal(B, 2, 16).array(np.random.default_rng(0), batch)] for batch in BATCHES]
    add("layer", layer, tokens, input_spec=[paddle.static.InputSpec([B, B, 16])])

    results = predict_in_new_process(jobs, folder)
    return {key: (path, results[path]) for key, path in paths.items()}


def test_every_public_op_has_an_example():
    public = {getattr(module, name) for module in (pf, fd) for name in module.__all__}
    ops = set(filter(inspect.isfunction, public)) - {fd.install, fd.extension_options}
    ops ^= {fd.dynamic_per_token_scaled_fp8_quant, per_token_fp8}
    assert ops == {example.op for example in EXAMPLES + INTO_BUFFERS}


@each(SAVABLE)
def test_one_full_graph_serves_every_batch(example):
    graph = graph_of(example)
    for batch in (5, 1):
        assert_same(read(graph(example.tensors(batch))), example.expected(batch))
    assert graph.get_traced_count() == 1


@each(SAVABLE)
def test_static_shapes_and_dtypes_are_those_of_the_results(example):
    results = [example.call(*example.tensors(batch)) for batch in (3, 5)]
    varying = [
        ([size if size == other else -1 for size, other in zip(one.shape, two.shape)], one.dtype)
        for one, two in zip(*results)
    ]
    assert inferred(graph_of(example)) == varying
    fixed = example.fixed_inputs()
    assert inferred(full_graph(example.call, fixed)) == [(r.shape, r.dtype) for r in results[0]]


@each(EXAMPLES)
def test_sot_gives_the_same_values_and_strides(example, sot, monkeypatch):
    expected = example.call(*example.tensors())
    # These sit inside a model, and must not break its graph where Paddle lets us say so.
    if example in DIFFERENTIABLE and hasattr(paddle.jit, "marker"):
        monkeypatch.setattr(_paddle, "_call_directly", lambda op, _: pytest.fail(f"eager {op}"))
    outputs = sot(example)(example.tensors())
    assert_same(read(outputs), read(expected))
    if example in STRIDED:
        assert [output.strides for output in outputs] == [output.strides for output in expected]


def test_sot_follows_sampling_options_that_change(sot):
    def step(logits, ps, number, real):
        options = dict(top_k=number, temperature=real, seed=number, offset=number)
        tokens = pf.sample(logits * 2, **options).token_ids
        verified = pf.verify(
            (logits * 3).unsqueeze(0), tokens[:-1].unsqueeze(0), max_tokens=number, **options
        )
        return tokens, verified.token_ids, pf.top_p_sampling(logits * logits, ps, seed=number)[1]

    tensors = Example(step, LOGITS, REAL).tensors()
    compiled = paddle.jit.to_static(step, full_graph=False)
    for number in range(2, 6):
        arguments = (*tensors, number, number / 2)
        assert_same(read(compiled(*arguments)), read(step(*arguments)))


def test_sot_keeps_named_tuples_while_numbers_change(sot):
    def step(logits, ids, number):
        penalties = pf.Penalties(ids, 1, repetition=2.0)
        tokens = pf.sample(logits * 2, seed=1, offset=number, penalties=penalties).token_ids
        scaled = pf.dispatch(logits, ids, 4, number, x_scale=logits)
        return tokens, scaled.slots, pf.dispatch(logits, ids, 4, number).slots

    tensors = Example(step, LOGITS, integers(0, 4, B, 2)).tensors()
    compiled = paddle.jit.to_static(step, full_graph=False)
    for number in range(2, 6):  # SOT makes a symbol of a number that changes
        assert_same(read(compiled(*tensors, number)), read(step(*tensors, number)))


@each(STRIDED)
def test_a_full_graph_refuses_strided_scales(example):
    with pytest.raises(NotImplementedError, match="does not keep strides"):
        graph_of(example)(example.tensors())


@each(SAVABLE)
def test_a_saved_graph_loads(example, saved):
    loaded = paddle.jit.load(saved[example][0])
    assert_same(read(loaded(*example.tensors(4))), example.expected(4))


@each(SAVABLE)
def test_a_predictor_in_a_new_process_runs_the_saved_graph(example, saved):
    for batch, outputs in zip(BATCHES, saved[example][1]):
        assert_same(outputs, example.expected(batch))


def test_the_layer_loads_and_runs_in_a_predictor(layer, saved):
    path, results = saved["layer"]
    for batch, (predicted,) in zip(BATCHES, results):
        x = paddle.to_tensor(normal(B, 2, 16).array(np.random.default_rng(0), batch))
        for got in (predicted, paddle.jit.load(path)(x).numpy()):
            # Paddle may fuse or reorder the float32 sums of its GEMMs.
            np.testing.assert_allclose(got, layer(x).numpy(), rtol=1e-5, atol=1e-5)


@pytest.fixture(params=["O1", "O2"])
def amp(request):
    """`auto_cast` turns itself off on the CPU, but a graph obeys the state that it would set."""
    state = paddle.base.core._get_amp_attrs()
    with paddle.amp.auto_cast(level=request.param, dtype="bfloat16"):
        before = state._amp_level, state._amp_dtype
        state._amp_level = getattr(paddle.base.core.AmpLevel, request.param)
        state._amp_dtype = "bfloat16"
        yield
        state._amp_level, state._amp_dtype = before


def test_amp_is_in_force(amp):
    product = full_graph(paddle.matmul, [normal(2, 2)] * 2)
    assert inferred(product) == [([2, 2], paddle.bfloat16)]


@each(SAVABLE)
def test_amp_casts_no_argument_in_a_graph(example, amp):
    assert_same(read(graph_of(example)(example.tensors())), example.expected())


def gradients(function, example):
    tensors = example.tracked()
    out = function(tensors)[0]
    d_out = np.random.default_rng(1).standard_normal(out.shape).astype("float32")
    out.backward(paddle.to_tensor(d_out).astype(out.dtype))
    return [to_numpy(tensor.grad) for tensor in tensors if not tensor.stop_gradient]


@each(DIFFERENTIABLE)
def test_gradients_pass_through_compiled_and_loaded_graphs(example, sot, saved):
    expected = gradients(lambda tensors: example.call(*tensors), example)
    assert all(gradient.any() for gradient in expected)
    assert_same(gradients(graph_of(example), example), expected)
    assert_same(gradients(sot(example), example), expected)
    loaded = paddle.jit.load(saved[example][0])
    loaded.train()
    assert_same(gradients(lambda tensors: flatten(loaded(*tensors)), example), expected)


@pytest.mark.parametrize("frozen", [0, 1])
@each([e for e in DIFFERENTIABLE if sum(spec.differentiable for spec in e.inputs) == 2])
def test_a_graph_trains_one_input_of_two(example, frozen):
    expected = gradients(lambda tensors: example.call(*tensors), example)[1 - frozen]
    args = list(example.args)
    index = [i for i, spec in enumerate(args) if spec.differentiable][frozen]
    args[index] = dataclasses.replace(args[index], differentiable=False)
    half = Example(example.op, *args, **example.options)
    assert_same(gradients(graph_of(half), half), [expected])


def test_gradients_pass_through_a_chain_of_ops_in_one_graph():
    def experts(x, logits):
        weights, ids = pf.route(logits, 2)
        sent = pf.dispatch(x, ids, 4, 2, zero_padding=True)
        hidden = pf.group_swiglu_with_masked(sent.x, sent.counts, zero_padding=True)
        return pf.combine(hidden, sent.slots, weights)

    example = Example(experts, trained(B, 8), trained(B, 4))
    expected = gradients(lambda tensors: example.call(*tensors), example)
    assert_same(gradients(graph_of(example), example), expected)


@each(
    [
        e
        for e in SAVABLE
        if e not in DIFFERENTIABLE and e not in IN_PLACE + INTO_BUFFERS and e.inputs
    ]
)
def test_an_op_without_a_gradient_does_not_break_a_graph_that_trains(example):
    def call(x, *tensors):
        return pf.swiglu(x), example.call(*tensors)

    inputs = [
        dataclasses.replace(spec, differentiable="float" in spec.dtype) for spec in example.inputs
    ]
    both = Example(call, trained(B, 4), *inputs)
    tensors = both.tracked()
    graph_of(both)(tensors)[0].sum().backward()
    assert tensors[0].grad.numpy().all()


@each(IN_PLACE + INTO_BUFFERS)
def test_a_graph_updates_its_input_in_place(example):
    tensors, expected = example.tensors(), example.tensors()
    graph_of(example)(tensors)
    example.call(*expected)
    assert_same(read(tensors), read(expected))


def test_an_update_in_place_falls_between_the_reads_around_it():
    def call(logits, bitmask):
        before = pf.sampling_probs(logits)
        masked = fd.apply_token_mask(logits, bitmask)
        # Paddle merges equal calls on one name, so repeating `before` needs the returned tensor.
        return before, pf.sampling_probs(masked), pf.sampling_probs(logits, top_k=9)

    example = Example(call, LOGITS, BITMASK)
    assert_same(read(graph_of(example)(example.tensors())), example.expected())


def test_a_graph_reads_a_view():
    def call(x):
        return pf.swiglu(x[:, 1:9]), pf.sampling_probs(x.T)

    example = Example(call, normal(B, 12))
    assert_same(read(graph_of(example)(example.tensors())), example.expected())


@each(REFUSED)
def test_a_refused_call_raises_in_every_mode(example, sot, saved):
    with pytest.raises((ValueError, TypeError)) as eager:
        example.expected()
    message = str(eager.value).removeprefix("(InvalidType) ").split(", got")[0]
    for function in (graph_of(example), sot(example)):
        with pytest.raises((ValueError, TypeError)) as static:
            function(example.tensors())
        assert message in str(static.value)
    assert message in str(saved[example][1][-1])


@each(UNSEEDED)
def test_unseeded_draws_in_one_graph_differ(example):
    graph, tensors = full_graph(twice(example), example.inputs), example.tensors(64)
    assert_all_differ(read([graph(tensors) for _ in range(3)]))


@each(UNSEEDED)
def test_an_unseeded_draw_in_a_graph_follows_the_global_seed(example):
    graph, tensors, draws = graph_of(example), example.tensors(64), []
    for seed in (5, 6, 5):
        paddle.seed(seed)
        draws.append(read(graph(tensors))[-1])
    assert_all_differ(draws[:2])
    assert_same(draws[:1], draws[2:])


@each(UNSEEDED)
def test_unseeded_draws_advance_under_sot(example, sot):
    compiled, tensors = sot(Example(twice(example), *example.inputs)), example.tensors(64)
    assert_all_differ(read([compiled(tensors) for _ in range(3)]))


@pytest.mark.parametrize("form", [twice, on_constants])
@each(UNSEEDED)
def test_unseeded_draws_advance_in_a_predictor(example, form, saved):
    draws = [draw for run in saved[example, form][1] for draw in run]
    assert_all_differ(draws[1::2] if form is on_constants else draws)
