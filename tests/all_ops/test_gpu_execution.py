"""Every op in CUDA graphs, on several streams and threads, and queued without a sync."""

import functools
import gc
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from op_table import EXAMPLES, UNSEEDED, assert_all_differ, assert_same, captured, each, read

import paddle_fused as pf
from paddle_fused import fastdeploy as fd
from paddle_fused.testing import to_tensor

pytestmark = pytest.mark.gpu

BATCH = 33
BUSY_VALUES = 1 << 30
SOAK_THREADS, SOAK_ROUNDS, STEPS_PER_ROUND = 4, 100, 250


def overwrite(tensor, array):
    address = tensor.data_ptr()
    tensor.copy_(paddle.to_tensor(array), True)
    assert tensor.data_ptr() == address


@functools.cache
def stream(index):
    return paddle.device.Stream()


def keep_busy():
    """Occupies the current stream for about a millisecond, so that the next kernels queue up."""
    pf.make_dropout_mask([BUSY_VALUES], 0.5, seed=0)


class Decoder:
    """A decode step in which each op reads what the one before has just written."""

    def __init__(self, tokens=8, experts=16, vocab=4096, seed=0):
        rng = np.random.default_rng(seed)
        self.experts, self.capacity = experts, tokens // 2
        self.x = to_tensor(rng.standard_normal((tokens, 2 * vocab)), "bfloat16")
        self.router = to_tensor(rng.standard_normal((tokens, experts)))
        self.seeds = to_tensor(rng.integers(0, 2**62, tokens), "int64")

    def logits(self, after):
        weights, ids = after(pf.route(self.router, 4))
        sent = after(pf.dispatch(self.x, ids, self.experts, self.capacity))
        hidden = after(pf.group_swiglu_with_masked(sent.x, sent.counts))
        return after(pf.combine(hidden, sent.slots, weights))

    def step(self, previous, offset, after=lambda result: result):
        options = {"top_k": 50, "top_p": 0.9, "seed": self.seeds, "banned_ids": previous}
        return after(pf.sample(self.logits(after), offset=offset, **options)).token_ids

    def run(self, steps, **options):
        tokens = [None]
        for offset in range(steps):
            tokens.append(self.step(tokens[-1], offset, **options))
        return tokens[1:]


class SpeculativeServer(Decoder):
    """It drafts and verifies, with mixed and idle requests, and buffers that are mostly stale."""

    def __init__(self, tokens=8, experts=16, vocab=4096, seed=0):
        super().__init__(tokens, experts, vocab, seed)
        rng = np.random.default_rng(seed)

        def cycle(*values):
            dtype = "int64" if isinstance(values[0], int) else "float32"
            return to_tensor(np.resize(values, (tokens, 1)), dtype)

        self.row_starts = to_tensor(np.minimum(2 * np.arange(tokens + 1), tokens), "int32")
        self.options = dict(
            temperature=cycle(1.0, 0.0, 0.7),
            top_k=cycle(0, 20, 0, 1000),
            top_p=cycle(0.9, 0.5, 1.0),
            seed=self.seeds,
            penalties=pf.Penalties(
                to_tensor(rng.integers(0, vocab, (tokens, 131_072)), "int64"),
                prompt_lens=cycle(50),
                repetition=cycle(1.2, 1.0),
                frequency=cycle(0.1, 0.0),
                token_lens=cycle(2048, 100, 32_768),
            ),
        )

    def step(self, previous, offset, after=lambda result: result):
        logits, options = self.logits(after), dict(self.options, offset=offset, banned_ids=previous)
        drafts = after(pf.sample(logits, **options)).token_ids.reshape([-1, 1])
        return after(pf.verify(logits, drafts, row_starts=self.row_starts, **options)).token_ids


@each(EXAMPLES)
def test_a_replay_reads_the_current_inputs(example):
    expected = [example.expected(BATCH, seed) for seed in range(3)]
    tensors = example.tensors(BATCH, seed=9)
    with captured(lambda: example.call(*tensors)) as replay:
        for seed in (0, 1, 2, 0):
            for tensor, array in zip(tensors, example.arrays(BATCH, seed)):
                overwrite(tensor, array)
            assert_same(replay(), expected[seed])


def test_seeded_replays_draw_the_tokens_of_eager_calls():
    logits = to_tensor(np.zeros((1, 1000)))
    seed, step = to_tensor([7], "int64"), to_tensor([0], "int64")
    eager = [read(pf.sample(logits, seed=seed, offset=i).token_ids)[0].item() for i in range(100)]
    replayed = []
    with captured(lambda: pf.sample(logits, seed=seed, offset=step).token_ids) as replay:
        for offset in range(100):
            overwrite(step, np.array([offset], np.int64))
            replayed.append(replay()[0].item())
    assert replayed == eager
    assert len(set(replayed)) > 80  # about 95 are expected


@each([example for example in UNSEEDED if example.op is not pf.make_dropout_mask])
def test_unseeded_draws_advance_at_each_replay(example):
    tensors = example.tensors(64)
    with captured(lambda: [example.call(*tensors)[-1] for _ in range(2)]) as replay:
        assert_all_differ([draw for _ in range(10) for draw in replay()])


@pytest.mark.parametrize("rows", [256, 1200, 3000, 17_000])
def test_unseeded_draws_advance_in_every_row_of_a_large_batch(rows):
    logits = to_tensor(np.zeros((rows, 256)))
    with captured(lambda: [pf.sample(logits).token_ids]) as replay:
        draws = np.array([draw for _ in range(8) for draw in replay()])
    assert (draws != draws[0]).any(axis=0).all()


def test_an_unseeded_mask_is_refused_under_capture():
    def masks():
        with pytest.raises(ValueError, match="pass seed and offset"):
            pf.make_dropout_mask([64], 0.5)
        return pf.make_dropout_mask([64], 0.5, seed=1)

    with captured(masks) as replay:
        assert_same(replay(), read(pf.make_dropout_mask([64], 0.5, seed=1)))


def test_a_whole_decode_step_replays():
    decoder, offset = Decoder(), to_tensor([0] * 8, "int64")
    expected, previous = read(decoder.run(20)), to_tensor([-1] * 8, "int64")
    with captured(lambda: decoder.step(previous, offset)) as replay:
        for step, tokens in enumerate(expected):
            overwrite(offset, np.full(8, step, np.int64))
            assert_same(replay(), [tokens])
            overwrite(previous, tokens)


@each(EXAMPLES)
def test_repeats_are_bit_identical(example):
    first, *others = (example.expected(300) for _ in range(4))
    for outputs in others:
        assert [array.tobytes() for array in outputs] == [array.tobytes() for array in first]


@pytest.mark.large
def test_repeats_are_bit_identical_at_the_size_of_a_model():
    logits = to_tensor(3 * np.random.default_rng(0).standard_normal((64, 131072)))
    decoder = Decoder(tokens=2048, experts=64, vocab=1024)

    def steps():
        results = [pf.sample(logits, top_k=50, top_p=0.9, seed=1, offset=0, num_logprobs=5)]
        decoder.step(None, 0, lambda result: results.append(result) or result)
        sampled, routed, sent, _, combined, drawn = results
        return read([sampled, routed, sent.slots, combined, drawn])

    expected = steps()
    for _ in range(100):
        assert_same(steps(), expected)


@each(EXAMPLES)
def test_two_streams_do_not_disturb_each_other(example):
    expected = [example.expected(BATCH, seed) for seed in range(2)]
    calls = [(index % 2, example.tensors(BATCH, index % 2)) for index in range(12)]
    paddle.device.synchronize()
    for index in range(2):
        with paddle.device.stream_guard(stream(index)):
            keep_busy()
    results = []
    for index, tensors in calls:
        with paddle.device.stream_guard(stream(index)):
            results.append(example.call(*tensors))
    paddle.device.synchronize()
    for (index, _), outputs in zip(calls, results):
        assert_same(read(outputs), expected[index])


@pytest.mark.large
def test_two_streams_share_no_scratch():
    best, tokens = [11, 200000], [[], []]
    rows = [to_tensor(np.tile(np.arange(262144) == token, (64, 1))) for token in best]
    paddle.device.synchronize()
    for _ in range(1000):
        for index in range(2):
            with paddle.device.stream_guard(stream(index)):
                tokens[index].append(pf.sample(rows[index], top_k=1).token_ids)
    paddle.device.synchronize()
    assert [np.unique(read(drawn)).tolist() for drawn in tokens] == [[11], [200000]]


@each([example for example in EXAMPLES if example.inputs])
def test_an_op_waits_for_the_kernel_that_writes_its_input(example):
    """A kernel may start before the one ahead of it ends, and then must not touch memory yet."""
    everything = to_tensor(np.full(1 << 14, 255), "uint8")

    def copied(tensor, spec):
        is_float = "float" in spec.dtype
        return pf.apply_dropout_mask(tensor, everything, 1.0, packed=True) if is_float else tensor

    inputs = [example.tensors(BATCH, seed) for seed in range(6)]
    paddle.device.synchronize()
    keep_busy()
    results = [example.call(*map(copied, tensors, example.inputs)) for tensors in inputs]
    for seed, outputs in enumerate(results):
        assert_same(read(outputs), example.expected(BATCH, seed))


@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "vocab"),
    [
        (Decoder, 2, 4, 64),
        (Decoder, 64, 64, 8192),
        (Decoder, 900, 8, 512),
        (SpeculativeServer, 8, 16, 32_768),
    ],
)
def test_a_queued_chain_equals_one_that_syncs_after_each_op(kind, tokens, experts, vocab):
    def synced(result):
        paddle.device.synchronize()
        return result

    # Taking turns leaves another decoder's values in each block that Paddle hands out again.
    decoders = [kind(tokens, experts, vocab, seed) for seed in range(3)] * 3
    expected = read([decoder.run(4, after=synced) for decoder in decoders])
    keep_busy()
    assert_same(read([decoder.run(4) for decoder in decoders]), expected)


@each([example for example in EXAMPLES if len(example.inputs) > 1])
def test_an_input_on_the_host_raises(example):
    for index, array in list(enumerate(example.arrays()))[1:]:
        tensors = example.tensors()
        tensors[index] = paddle.to_tensor(array, place=paddle.CPUPlace())
        try:
            outputs = example.call(*tensors)
        except ValueError as error:
            assert " is on Place(" in str(error)
        else:  # as upstream, these copy seeds and masks to the device
            assert example.op in (fd.top_k_top_p_sampling, fd.apply_token_mask)
            assert_same(read(outputs), example.expected())


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_casts_no_argument(level):
    for example in EXAMPLES:
        expected, tensors = example.expected(), example.tracked()
        with paddle.amp.auto_cast(level=level):
            outputs = example.call(*tensors)
        assert_same(read(outputs), expected)


@pytest.mark.large  # Paddle retries for ten seconds
def test_a_failed_allocation_raises_and_the_next_call_works():
    decoder = Decoder()
    expected = read(decoder.run(2))
    with pytest.raises(MemoryError, match="make_dropout_mask: cannot allocate"):
        pf.make_dropout_mask([1 << 44], 0.5, seed=0)
    assert_same(read(decoder.run(2)), expected)


@pytest.mark.large
@pytest.mark.parametrize("kind", [Decoder, SpeculativeServer])
def test_a_long_run_on_several_threads_and_streams_repeats_and_does_not_grow(kind):
    decoders = [kind(seed=index) for index in range(SOAK_THREADS)]
    expected = [np.array(read(decoder.run(STEPS_PER_ROUND))) for decoder in decoders]
    streams = [stream(index) for index in range(SOAK_THREADS)]
    paddle.device.synchronize()

    # Paddle keeps one current stream for each device, not for each thread. So threads take turns
    # to queue work on their own streams, where it overlaps, or all call at once on the default one.
    turn = threading.Lock()

    def on_own_stream(index):
        with turn, paddle.device.stream_guard(streams[index]):
            return decoders[index].run(STEPS_PER_ROUND)

    def on_default_stream(index):
        return decoders[index].run(STEPS_PER_ROUND)

    memory = []
    with ThreadPoolExecutor(SOAK_THREADS) as pool:
        for round_idx in range(SOAK_ROUNDS):
            work = on_default_stream if round_idx % 5 == 0 else on_own_stream
            results = list(pool.map(work, range(SOAK_THREADS)))
            paddle.device.synchronize()
            for index in range(SOAK_THREADS):
                np.testing.assert_array_equal([t.numpy() for t in results[index]], expected[index])
            del results
            if round_idx in (SOAK_ROUNDS // 4, SOAK_ROUNDS - 1):
                gc.collect()
                memory.append(memory_in_use())

    # One block of 256 bytes lost at each step would add 19 MB. How the threads interleave only
    # decides how many steps' buffers exist at once.
    (allocated, reserved, host), (allocated_after, reserved_after, host_after) = memory
    step_bytes = 2 << 20
    assert allocated_after - allocated < STEPS_PER_ROUND * 256 * SOAK_THREADS
    assert reserved_after - reserved <= SOAK_THREADS * step_bytes
    assert host_after - host < 16 << 20


def memory_in_use():
    """Bytes in tensors, bytes taken from the device, and resident bytes on the host."""
    with open("/proc/self/statm") as status:
        resident = int(status.read().split()[1]) * mmap.PAGESIZE
    return paddle.device.cuda.memory_allocated(), paddle.device.cuda.memory_reserved(), resident
