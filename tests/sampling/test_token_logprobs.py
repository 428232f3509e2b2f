"""`token_logprobs` and its gradient, against float64 tables and against the sampler."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paddle_fused as pf
from paddle_fused.testing import OpChecks, round_to, scoring, to_numpy, to_tensor
from paddle_fused.testing._calls import on_device
from paddle_fused.testing._scoring_checks import check_scores

INF, NAN = np.inf, np.nan
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def normal(*shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape)


def score(logits, ids, dtype="float32", d_logprobs=None, d_entropy=None, **options):
    """The five outputs and the gradient, as arrays."""
    x = to_tensor(logits, dtype, stop_gradient=False)
    result = pf.token_logprobs(x, to_tensor(ids, "int64"), **on_device(options))
    d_outs = [
        to_tensor(np.broadcast_to(0.0 if given is None else given, out.shape))
        for given, out in ((d_logprobs, result.logprobs), (d_entropy, result.entropy))
    ]
    (gradient,) = paddle.grad([result.logprobs, result.entropy], x, d_outs)
    return pf.Scored(*map(to_numpy, result)), to_numpy(gradient)


def test_the_reference_has_the_gradient_of_its_own_values():
    logits, ids = normal(2, 7), np.array([[1, 1, -1], [0, 5, 3]])
    d_logprobs, d_entropy = normal(2, 3, seed=1), normal(2, seed=2)
    options = {"temperature": [0.5, 2], "vocab_size": 6, "kept_ids": [[0, 1, 2, 2], [0, 3, 5, 4]]}

    def loss(x):
        logprobs, _, entropy, *_ = scoring.token_logprobs(x, ids, **options)
        return (logprobs * d_logprobs).sum() + entropy @ d_entropy

    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    slopes = [(loss(logits + step) - loss(logits - step)) / 2e-6 for step in steps]
    gradient = scoring.token_logprobs_gradient(logits, ids, d_logprobs, d_entropy, **options)
    assert_allclose(gradient.ravel(), slopes, atol=1e-7)


@each_dtype
@pytest.mark.parametrize("vocab", [1, 5, 128, 1001, 4096, 8192, 8194, 20_001])
def test_any_vocabulary(vocab, dtype):
    OpChecks().check_token_logprobs([5, vocab], dtype=dtype, num_top=min(vocab, 3))


@pytest.mark.large
@each_dtype
@pytest.mark.parametrize("vocab", [32_000, 50_257, 103_424, 151_936, 201_088, 250_002, 300_001])
def test_the_vocabularies_of_real_models(vocab, dtype):
    kept = np.random.default_rng(0).integers(-1, vocab, (5, 700))
    for options in {"vocab_size": vocab - 267}, {"kept_ids": kept}:
        OpChecks().check_token_logprobs([5, vocab], 2, dtype=dtype, num_top=20, **options)


@each_dtype
def test_enough_rows_to_fill_the_card(place, dtype):
    OpChecks().check_token_logprobs([270 if place == "gpu" else 5, 32_768], dtype=dtype)


@pytest.mark.parametrize("ids_each", [None, 0, 1, 7, 600])
@pytest.mark.parametrize("shape", [[300], [0, 300], [2, 3, 300], [2, 0, 300]], ids=str)
def test_any_leading_axes_and_any_number_of_ids(shape, ids_each):
    OpChecks().check_token_logprobs(shape, ids_each, num_top=2)


@pytest.mark.parametrize("shape", [[], [2], [2, 1], [2, 1, 1], [2, 3], [2, 3, 1]], ids=str)
def test_a_temperature_for_each_row_or_each_sequence(shape):
    values = np.resize([0.5, 1.5, 0, 0.75, 1, 2], shape)
    OpChecks().check_token_logprobs([2, 3, 200], temperature=values, num_top=2)


@pytest.mark.parametrize("width", [1, 3, 130, 2000])
@pytest.mark.parametrize("num_top", [0, 5, 200])
def test_kept_ids_in_any_order_with_repeats_and_padding(width, num_top):
    kept = np.random.default_rng(1).integers(-2, 1010, (6, width))
    kept[3] = -1
    options = {"kept_ids": kept, "num_top": num_top, "vocab_size": 1000, "temperature": 0.7}
    OpChecks().check_token_logprobs([6, 1024], 3, **options)


def test_kept_ids_past_the_first_window_of_the_vocabulary():
    kept = np.array([[262_145, 5, 262_143, 262_144, 5, 299_999]])
    check_scores(np.zeros((1, 300_000)), [262_144], kept_ids=kept, num_top=6)


def test_more_best_tokens_than_one_sort_holds():
    OpChecks().check_token_logprobs([2, 3000], num_top=3000)


def test_a_masked_token_adds_nothing_to_the_entropy_or_its_gradient():
    result, gradient = score([[0, -INF, np.log(3)]], [0], d_entropy=1)
    assert_allclose(result.entropy, [0.562335], atol=1e-6)
    assert_allclose(gradient, [[0.20599, 0, -0.20599]], atol=1e-6)


def test_float16_logits_far_apart():
    result, gradient = score([[60000, -60000]], [1], "float16", d_logprobs=1, d_entropy=1)
    assert result.entropy == 0 and result.logprobs == pytest.approx(-120000, rel=2e-7)
    assert gradient.tolist() == [[-1, 1]]


def test_the_trainer_renormalises_over_the_kept_tokens():
    result, gradient = score([[2, 1, 0, 3]], [1], d_logprobs=1, kept_ids=np.array([[0, 1, -1]]))
    assert_allclose(result.logprobs, [-1.31326], atol=1e-5)
    assert_allclose(gradient, [[-0.731059, 0.731059, 0, 0]], atol=1e-6)


def test_odd_ids_have_their_documented_results_and_no_gradient():
    ids = [[-1, -100, -(2**63), 3, 4, 2**32, 2**63 - 1, 1]]
    result, gradient = score([[0, -INF, 1, 9]], ids, d_logprobs=NAN, vocab_size=3)
    assert result.logprobs.tolist() == [[0, 0, 0, -INF, -INF, -INF, -INF, -INF]]
    assert result.ranks.tolist() == [[0, 0, 0, 0, 0, 0, 0, 3]]
    assert not gradient.any()


@each_dtype
def test_nan_is_masked_and_a_bad_row_harms_no_other(dtype):
    logits = normal(5, 700)
    logits[0, ::3], logits[1], logits[2], logits[3, [4, 600]] = NAN, -INF, NAN, INF
    result = check_scores(logits, np.full((5, 2), [600, 4]), dtype, num_top=2)
    assert_allclose(to_numpy(result.entropy)[1:4], [0, 0, np.log(2)], atol=1e-6)


@each_dtype
def test_chunks_give_the_same_bits(dtype):
    logits, ids = normal(5, 9001), np.array([7, -1, 9000, 0, 31])

    def outputs(rows):
        result, gradient = score(logits[rows], ids[rows], dtype, 0.5, -2, num_top=4)
        return *result, gradient

    for whole, *parts in zip(*map(outputs, (slice(5), slice(2), slice(2, 5)))):
        assert_array_equal(whole, np.concatenate(parts))


def test_many_rows_give_the_bits_of_few():
    logits, ids = np.tile(normal(3, 2000), (100, 1)), np.tile([5, 6, 1999], 100)
    for many, few in zip(score(logits, ids)[0], score(logits[:3], ids[:3])[0]):
        assert_array_equal(many[-3:], few)


@each_dtype
def test_the_trainer_gets_the_bits_that_the_sampler_reported(dtype):
    logits = to_tensor(normal(6, 5000), dtype)
    options = {"temperature": to_tensor(np.linspace(0, 1.5, 6)), "vocab_size": 4990}
    reports = {"num_logprobs": 4, "logprobs_mode": "processed", "return_entropy": True}
    drawn = pf.sample(logits, top_p=0.9, **reports, **options)
    scored = pf.token_logprobs(logits, drawn.token_ids, num_top=4, **options)
    for name, values in scored._asdict().items():
        assert_array_equal(to_numpy(values), to_numpy(getattr(drawn, name)), name)


def test_rows_with_a_stride_and_int32_ids():
    logits = round_to(normal(4, 1003), "bfloat16")
    view = paddle.as_strided(to_tensor(logits, "bfloat16"), [4, 1000], [1003, 1])
    result = pf.token_logprobs(view, to_tensor([1, 2, 3, 999], "int32"))
    expected = scoring.token_logprobs(logits[:, :1000], [1, 2, 3, 999])
    assert_allclose(to_numpy(result.logprobs), expected[0], rtol=1e-6)


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("field", ["logprobs", "entropy"])
@pytest.mark.parametrize("mode", ["eager", "full_graph", "sot"])
def test_a_loss_may_use_either_output_alone(mode, field):
    def loss(x, ids):
        return getattr(pf.token_logprobs(x, ids, temperature=0.5), field).sum()

    logits, ids = round_to(normal(3, 40), "float32"), np.array([1, -1, 39])
    x = to_tensor(logits, stop_gradient=False)
    function = loss if mode == "eager" else paddle.jit.to_static(loss, full_graph=mode != "sot")
    function(x, to_tensor(ids, "int64")).backward()
    d_outs = np.ones(3) * (field == "logprobs"), np.ones(3) * (field == "entropy")
    expected = scoring.token_logprobs_gradient(logits, ids, *d_outs, temperature=0.5)
    assert_allclose(to_numpy(x.grad), expected, atol=1e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"logits": np.zeros(())}, r"logits must have shape \[..., V\]"),
        ({"logits": np.zeros((2, 3, 0))}, "the vocabulary must hold"),
        ({"token_ids": np.zeros(6, int)}, r"token_ids must have shape \[2, 3\].*got \[6\]"),
        ({"token_ids": np.zeros((2, 3, 1, 1), int)}, "token_ids must have shape"),
        ({"token_ids": np.zeros((2, 3))}, "token_ids must be int32 or int64"),
        ({"kept_ids": np.zeros((2, 3), int)}, r"kept_ids must have shape \[2, 3\] and one more"),
        ({"kept_ids": np.zeros((2, 3, 0), int)}, "kept_ids must have shape"),
        ({"temperature": np.ones(3)}, r"temperature must have shape \[2, 3\].*got \[3\]"),
        ({"temperature": -1.0}, "temperature must be 0 or more"),
        ({"vocab_size": 9}, r"vocab_size must be in \[1, 8\]"),
        ({"num_top": 6, "vocab_size": 5}, r"num_top must be in \[0, 5\]"),
        ({"num_top": -1}, "num_top must be in"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {"logits": np.zeros((2, 3, 8)), "token_ids": np.zeros((2, 3), int), **change}
    with pytest.raises((ValueError, TypeError), match=f"token_logprobs: .*{message}"):
        pf.token_logprobs(**on_device(arguments))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"num_top": 20}, {"kept_ids": np.zeros((4096, 512), int)}])
def test_neither_pass_needs_more_than_a_twentieth_of_the_logits(options):
    x, ids = paddle.empty([4096, 151_936], "bfloat16"), to_tensor(np.zeros(4096), "int64")
    x.stop_gradient, ones, size = False, to_tensor(np.ones(4096)), 2 * 4096 * 151_936
    options, memory = on_device(options), paddle.device.cuda
    ballast = paddle.empty([memory.max_memory_allocated()], "uint8")  # the peak cannot be reset
    before = memory.memory_allocated()
    result = pf.token_logprobs(x, ids, **options)
    outputs = memory.memory_allocated() - before
    assert outputs < size / 1000
    assert memory.max_memory_allocated() - before - outputs < size / 20
    paddle.grad([result.logprobs, result.entropy], x, [ones, ones])
    assert memory.max_memory_allocated() - before - outputs - size < size / 1000
    del ballast


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_logits():
    rows, vocab = 8200, 2**18
    x, last = paddle.empty([rows, vocab], "bfloat16"), round_to(normal(1, vocab), "bfloat16")
    x[rows - 1 :].copy_(to_tensor(last, "bfloat16"), True)
    x.stop_gradient, ones = False, to_tensor(np.ones(rows))
    result = pf.token_logprobs(x, to_tensor(np.full(rows, 9), "int64"))
    (gradient,) = paddle.grad([result.logprobs, result.entropy], x, [ones, ones])
    assert_allclose(to_numpy(result.logprobs)[-1:], scoring.token_logprobs(last, [9])[0], 1e-6)
    expected = scoring.token_logprobs_gradient(last, [9], [1], [1])
    assert_allclose(to_numpy(gradient[rows - 1 :]), expected, 2**-7, 1e-7)
