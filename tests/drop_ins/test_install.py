"""`fastdeploy.install`, against Paddle and the stand-in for FastDeploy."""

import importlib
import importlib.util
import inspect
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import paddle
import pytest
from paddle.incubate.nn import functional as incubate
from upstream import fastdeploys, layers
from upstream.declarations import recorded
from upstream.fastdeploys import calls, stand_in_only

from paddle_fused import fastdeploy as ours
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [
    pytest.mark.host,
    stand_in_only,
    pytest.mark.paddle_kernels,
    pytest.mark.filterwarnings("ignore:(?s).*swiglu.*is deprecated"),
]

OPS = "fastdeploy.model_executor.ops.gpu"
LAYERS = "fastdeploy.model_executor.layers"
MOE = f"{LAYERS}.moe.moe"
WRAPPERS, SAMPLER = f"{LAYERS}.sample.ops", f"{LAYERS}.sample.sampler"
MODULES = [OPS, MOE, WRAPPERS, SAMPLER]
SWIGLU_OF_1_AND_2 = 1.462117

load = importlib.import_module


@pytest.fixture
def stand_in():
    with fastdeploys.stand_in():
        yield


@pytest.fixture
def on_dcu():
    with fastdeploys.stand_in(on_dcu=True):
        yield


@pytest.fixture(autouse=True)
def leave_nothing_installed():
    yield
    ours.install().undo()


@pytest.fixture(params=[0, 1, len(MODULES)], ids=["before_imports", "between", "after_imports"])
def installation(request, stand_in):
    for name in MODULES[: request.param]:
        load(name)
    with ours.install() as installation:
        for name in MODULES:
            load(name)
        yield installation


def functions():
    """Every function that the stand-in's modules hold, by its path."""
    return {
        f"{module_name}.{name}": value
        for module_name, module in list(sys.modules.items())
        if module_name.split(".")[0] == "fastdeploy"
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    }


def is_ours(function):
    inner = getattr(function, "__wrapped__", function)
    return getattr(inner, "__module__", "").startswith("paddle_fused")


def run_layer():
    x = to_tensor([[1] * 4 + [2] * 4, [1] * 4 + [4] * 4])
    return to_numpy(
        layers.deepgemm_masked(
            fastdeploys.Modules(), x, to_tensor([[0, 1], [1, 0]]), to_tensor([0, 0])
        )
    )


def run_sampler():
    probs, sampler = to_tensor([[0.3, 0.3, 0.4]] * 20), load(SAMPLER)
    kept = sampler.min_p_sampling(probs, to_tensor([0.9] * 20), None)
    return to_numpy(sampler.top_k_top_p_sampling(kept, to_tensor([1] * 20))[1])


def test_the_server_runs_on_our_kernels_until_undo(installation):
    for is_swapped in True, False:
        expected = np.outer([1, 2], [SWIGLU_OF_1_AND_2] * 4)
        np.testing.assert_allclose(run_layer(), expected, rtol=1e-6)
        assert run_sampler().tolist() == [[2]] * 20
        assert len(calls()) == (0 if is_swapped else 6)
        installation.undo()


def test_every_copy_is_ours_and_nothing_else_is(installation):
    ops = {name: getattr(load(OPS), name) for name in recorded("2.6", OPS)}
    kept = {name for name, op in ops.items() if not is_ours(op)}
    assert kept == {"noaux_tc_redundant", "build_sampling_params", "verify_draft_tokens"}
    for path, function in functions().items():
        name = path.rpartition(".")[2].removeprefix("static_op_").removesuffix("_func")
        assert is_ours(function) or function not in installation.replaced.values(), path
        if is_ours(function) and name != "count_tokens_per_expert":
            assert inspect.unwrap(function) is getattr(ours, name), path


def test_undo_leaves_nothing_of_ours(installation):
    installation.undo()
    assert not any(map(is_ours, functions().values()))
    assert load(MOE).noaux_tc is load(OPS).noaux_tc
    assert not any(is_ours(type(load(name).__loader__)) for name in MODULES)
    assert not any(is_ours(type(finder)) for finder in sys.meta_path)


def test_install_returns_exactly_what_it_replaced(stand_in):
    for name in MODULES:
        load(name)
    before = functions()
    with ours.install() as installation:
        changed = {path: before.get(path) for path, now in functions().items() if is_ours(now)}
    reported = installation.replaced
    methods = {path for path in reported if "Sampler." in path}
    assert len(methods) == 5
    theirs = {path: old for path, old in reported.items() if path.startswith("fastdeploy.")}
    assert {path: theirs[path] for path in theirs.keys() - methods} == changed
    assert reported["paddle.tensor.top_p_sampling"] is paddle.tensor.top_p_sampling
    assert functions() == before


def test_install_imports_nothing_and_its_report_grows(stand_in):
    with ours.install() as installation:
        assert "fastdeploy" not in sys.modules
        assert is_ours(load(OPS).noaux_tc)
        assert installation.replaced[f"{OPS}.noaux_tc"].__module__ == "upstream.library"
    assert not is_ours(load(SAMPLER).top_k_top_p_sampling)


def test_a_second_install_is_the_first_and_an_old_undo_is_harmless():
    with ours.install() as first:
        assert ours.install() is first
    with ours.install() as second:
        first.undo()
        assert second is not first and is_ours(paddle.tensor.top_p_sampling)
    assert not is_ours(paddle.tensor.top_p_sampling)


@pytest.mark.parametrize("part", ["sampler", "speculative", "moe", "activation"])
def test_a_part_swaps_only_its_own_ops_and_more_can_follow(stand_in, part):
    names = ["min_p_sampling", "top_p_candidates", "moe_expert_reduce", "gelu_tanh"]
    by_part = dict(zip(["sampler", "speculative", "moe", "activation"], names))
    with ours.install([part]):
        assert [name for name in names if is_ours(getattr(load(OPS), name))] == [by_part[part]]
        ours.install()
        assert all(is_ours(getattr(load(OPS), name)) for name in names)


@pytest.mark.parametrize("parts", [["samplers"], "moe"])
def test_an_unknown_part_is_refused(parts):
    with pytest.raises(ValueError, match="parts must be a list of sampler"):
        ours.install(parts)
    assert not is_installed()


def test_a_fault_during_a_later_import_unswaps_all_and_spares_the_import(
    stand_in, monkeypatch, log
):
    with ours.install(), monkeypatch.context() as patch:
        patch.setattr(ours.swap.installation, "make_replacement", None)
        assert not is_ours(load(OPS).noaux_tc) and not is_installed()
    assert "nothing is swapped" in log.text


def is_installed():
    return is_ours(paddle.tensor.top_p_sampling)


def test_a_block_leaves_an_earlier_install_in_force():
    outer = ours.install()
    for _ in range(2):
        with ours.install(), ours.install():
            pass
        assert is_installed()
    outer.undo()
    assert not is_installed()


def test_a_block_takes_back_the_parts_that_it_added():
    swiglu = paddle.incubate.nn.functional.swiglu
    outer = ours.install(["sampler"])
    for _ in range(2):
        with ours.install(["activation", "sampler"]):
            assert is_ours(paddle.incubate.nn.functional.swiglu)
        assert paddle.incubate.nn.functional.swiglu is swiglu and is_installed()
        assert not any(name.endswith("swiglu") for name in outer.replaced)
    outer.undo()


def test_only_the_outermost_block_undoes():
    with ours.install():
        with pytest.raises(KeyError), ours.install():
            raise KeyError
        assert is_installed()
    assert not is_installed()


def test_blocks_in_two_threads_may_overlap():
    with ThreadPoolExecutor(1) as other:
        with ours.install():
            theirs = other.submit(lambda: ours.install().__enter__()).result()
        assert is_installed()
        other.submit(theirs.__exit__, None, None, None).result()
    assert not is_installed()


def module_that_reacts(monkeypatch, reaction, **members):
    """An imported module that calls `reaction` before one of its members is rebound."""

    class Reacting(ModuleType):
        def __setattr__(self, name, value):
            reaction()
            super().__setattr__(name, value)

    module = Reacting("reacting")
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, "reacting", module)
    return module


def test_every_thread_waits_for_the_whole_swap(monkeypatch):
    one_returned = threading.Event()
    module = module_that_reacts(
        monkeypatch, lambda: one_returned.wait(0.5), draw=paddle.tensor.top_p_sampling
    )

    def install(_):
        installation, complete = ours.install(), is_ours(module.draw)
        one_returned.set()
        return installation, complete

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(install, range(4))) == {(ours.install(), True)}


@pytest.mark.parametrize("error", [AttributeError, KeyboardInterrupt])
def test_a_failed_install_leaves_nothing_and_can_be_repeated(stand_in, monkeypatch, error):
    def fail():
        raise error

    for name in MODULES:
        load(name)
    before = functions(), list(sys.meta_path), paddle.tensor.top_p_sampling
    with monkeypatch.context() as patch:
        module_that_reacts(patch, fail, draw=paddle.tensor.top_p_sampling)
        with pytest.raises(error):
            ours.install()
    assert (functions(), sys.meta_path, paddle.tensor.top_p_sampling) == before
    with ours.install():
        assert is_installed() and is_ours(load(OPS).noaux_tc)


def test_an_import_that_ends_after_undo_is_not_swapped(stand_in):
    with ours.install():
        spec = importlib.util.find_spec(OPS)
    sys.modules[OPS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[OPS])
    assert not any(map(is_ours, functions().values()))


def test_a_swapped_function_pickles_as_what_it_replaced(installation):
    swapped = {path: value for path, value in functions().items() if is_ours(value)}
    paddles = paddle.tensor.top_p_sampling, getattr(incubate, "swiglu", None)
    for function in (*swapped.values(), *paddles):
        assert pickle.loads(pickle.dumps(function)) is function
    pickled = pickle.dumps(paddles[0])
    installation.undo()
    assert pickle.loads(pickled) is paddle.tensor.top_p_sampling


def test_undo_spares_a_users_own_import_and_later_patch(on_dcu, monkeypatch):
    user = ModuleType("user")
    monkeypatch.setitem(sys.modules, "user", user)
    with ours.install():
        user.direct, user.added = ours.noaux_tc, load(OPS).swigluoai
        load(OPS).gelu_tanh = print
    assert user.direct is ours.noaux_tc and is_ours(user.added)
    assert load(OPS).gelu_tanh is print


def test_a_reloaded_module_is_swapped_again(installation):
    assert is_ours(importlib.reload(load(MOE)).get_moe_scores)


def test_install_does_not_wake_a_lazy_module(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text("raise RuntimeError('woken')")
    spec = importlib.util.spec_from_file_location("sleeper", tmp_path / "sleeper.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sleeper", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["sleeper"])
        patch.setitem(sys.modules, "blocked", None)
        ours.install().undo()
        with pytest.raises(RuntimeError, match="woken"):
            vars(sys.modules["sleeper"])


def test_an_op_module_that_answers_none_to_everything_gains_our_ops(monkeypatch):
    tolerant = type("Tolerant", (), {"__getattr__": lambda self, name: None})()
    monkeypatch.setitem(sys.modules, OPS, tolerant)
    with ours.install():
        assert tolerant.noaux_tc.__wrapped__ is ours.noaux_tc
    assert tolerant.noaux_tc is None


def test_a_missing_module_is_still_reported_as_missing(stand_in, monkeypatch):
    monkeypatch.setattr(load("fastdeploy.model_executor.ops"), "__path__", [])
    with ours.install(), pytest.raises(ModuleNotFoundError, match=OPS):
        load(OPS)


@pytest.mark.parametrize(
    "variable, module, name, arguments",
    [
        ("FD_USE_PHI_MOE_TOPK", MOE, "get_moe_scores", ([[0, -1]], 1, 1, 1, 3.0, [0, 0], True)),
        ("FD_DETERMINISTIC_MODE", WRAPPERS, "top_k_top_p_sampling", ([[0.5, 0.5]], [1])),
    ],
)
def test_a_variable_leaves_upstreams_python_in_charge(
    stand_in, monkeypatch, log, variable, module, name, arguments
):
    tensors = [to_tensor(each) if isinstance(each, list) else each for each in arguments]
    with ours.install():
        for value in "0", "1":
            monkeypatch.setenv(variable, value)
            getattr(load(module), name)(*tensors)
            assert (f"{name} goes to the original: {variable}" in log.text) == (value == "1")


@pytest.mark.parametrize("tokens", [1, 3])
def test_noaux_tc_of_scores_is_ours(stand_in, tokens):
    scores, biased = (to_tensor([row] * tokens) for row in ([0.5, 0.25], [0.5, 0.75]))
    with ours.install():
        _, weights, ids = load(OPS).noaux_tc(scores, biased, 1, 1, 1, False, 2.0)
    assert (weights.tolist(), ids.tolist()) == ([[0.5]] * tokens, [[1]] * tokens)


@pytest.mark.parametrize(
    "op, options",
    [
        ("per_token_quant", (128, False, "an argument of a later release")),
        ("per_token_quant", (64,)),
        ("get_token_penalty_multi_scores", (None,) * 13),
    ],
)
def test_a_call_that_we_refuse_goes_to_upstream(stand_in, monkeypatch, op, options):
    monkeypatch.setattr(load(OPS), op, lambda *arguments: "upstream's")
    with ours.install():
        assert getattr(load(OPS), op)(to_tensor([[1, 2]]), *options) == "upstream's"


def test_a_build_that_lacks_an_op_of_its_release_gains_it_until_undo(on_dcu, log):
    with ours.install() as installation:
        assert is_ours(load(OPS).noaux_tc) and is_ours(load(MOE).get_moe_scores)
        assert installation.replaced[f"{OPS}.noaux_tc"] is None
        assert not hasattr(load(OPS), "masked_per_token_quant")  # only 2.4 has that
    assert not hasattr(load(OPS), "noaux_tc")
    assert re.search(r"added in \S+gpu: group_swiglu_with_masked", log.text)
    assert re.search(r"did not find in \S+gpu: count_tokens", log.text)


def test_an_op_that_upstream_lacks_reports_our_refusal(on_dcu):
    with ours.install(), pytest.raises(ValueError, match="even length"):
        load(OPS).swigluoai(to_tensor([[1, 2, 3]]), 1.0, 7.0, "interleave")


def test_a_number_that_changes_under_sot_keeps_our_op(stand_in):
    def step(logits, top_k):
        return ops.moe_topk_select(logits, None, top_k, True, False)[0]

    with ours.install():
        ops, static = load(OPS), paddle.jit.to_static(step, full_graph=False)
        for top_k in 1, 2, 3, 4:
            assert static(to_tensor([[4, 3, 2, 1]]), top_k).tolist() == [list(range(top_k))]


@pytest.mark.parametrize("pre_token_ids", [None, [[0]]], ids=str)
def test_the_penalty_wrapper_reaches_our_op(installation, pre_token_ids):
    floats = map(to_tensor, ([[4, 4, 4]], [2], [0], [0], [1]))
    history, bad, *numbers = (
        to_tensor(v, "int64") for v in ([[1]], [[-1]], [1], [0], [1], [0], [2])
    )
    last = pre_token_ids and to_tensor(pre_token_ids, "int64")
    logits = load(WRAPPERS).apply_penalty_multi_scores(history, *floats, bad, *numbers, last)
    assert to_numpy(logits).tolist() == [[4, 2, 4]]


@pytest.mark.parametrize("sampling_class", [None, "base", "unknown"])
@pytest.mark.parametrize("rocm, share", [(True, 0.2 / 0.95), (False, 0.05 / 0.8)])
def test_dcu_keeps_the_last_token_of_the_nucleus_whole(
    stand_in, monkeypatch, sampling_class, rocm, share
):
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: rocm)
    monkeypatch.delenv("FD_SAMPLING_CLASS", raising=False)
    if sampling_class:
        monkeypatch.setenv("FD_SAMPLING_CLASS", sampling_class)
    draws = 4000
    probs, top_p = to_tensor([[0.75, 0.2, 0.03, 0.02]] * draws), to_tensor([0.8] * draws)
    with ours.install():
        ids = to_numpy(load(SAMPLER).top_k_top_p_sampling(probs, top_p, seed=1)[1])
    assert ids.max() == 1
    assert abs(ids.mean() - share) < 5 * (share * (1 - share) / draws) ** 0.5


def test_penalties_may_be_passed_by_keyword(stand_in):
    floats = map(to_tensor, ([[4, 4, 4]], [2], [0], [0], [1]))
    *numbers, eos = (to_tensor([value], "int64") for value in (-1, 1, 0, 1, 0, 2))
    arguments = to_tensor([[1]], "int64"), *floats, *numbers
    with ours.install():
        logits = load(WRAPPERS).apply_penalty_multi_scores(
            *arguments, eos_token_ids=eos, pre_token_ids=None
        )
    assert to_numpy(logits).tolist() == [[4, 2, 4]]


SAMPLERS = {
    "function": lambda x, ps: paddle.tensor.top_p_sampling(x, ps)[1],
    "defining_module": lambda x, ps: paddle.tensor.search.top_p_sampling(x=x, ps=ps)[1],
    "method": lambda x, ps: x.top_p_sampling(ps)[1],
}


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_paddles_top_p_sampling_runs_on_the_cpu_only_while_installed(sampler):
    arguments = to_tensor([[0.1, 0.6, 0.3]]), to_tensor([0.5])
    with ours.install():
        assert to_numpy(sampler(*arguments)).tolist() == [[1]]
    with pytest.raises(RuntimeError, match="top_p_sampling"):
        sampler(*arguments)


@pytest.mark.parametrize("full_graph", [True, False])
def test_the_swap_holds_under_to_static(full_graph):
    def step(x, ps):
        probs = incubate.swiglu(x)
        return paddle.tensor.top_p_sampling(probs, ps)[1], probs.top_p_sampling(ps)[1]

    with ours.install():
        static = paddle.jit.to_static(step, full_graph=full_graph)
        ids = static(to_tensor([[1, 1, 1, 0.1, 0.9, 0.3]]), to_tensor([0.5]))
    assert [to_numpy(each).item() for each in ids] == [1, 1]


@pytest.mark.parametrize("module", [incubate, paddle.nn.functional], ids=["incubate", "functional"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_paddles_swiglu_keeps_its_forms_and_gradient(module, dtype):
    if not hasattr(module, "swiglu"):
        pytest.skip("this Paddle has no swiglu there")
    x, y = (to_tensor([value], dtype, stop_gradient=False) for value in (1, 2))
    with ours.install():  # Paddle's own CPU kernel lacks float16, and ours float64
        assert is_ours(module.swiglu)
        halves, two = module.swiglu(to_tensor([1, 2], dtype)), module.swiglu(x=x, y=y, name="out")
    assert not is_ours(module.swiglu) and halves.dtype == two.dtype == x.dtype
    results = [to_numpy(each).item() for each in (halves, two, *paddle.grad(two, [x, y]))]
    expected = [SWIGLU_OF_1_AND_2, SWIGLU_OF_1_AND_2, 1.855341, 0.731059]
    np.testing.assert_allclose(results, expected, rtol=max(np.finfo(dtype).eps, 1e-6))
