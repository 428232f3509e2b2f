"""`apply_dropout_mask` and `make_dropout_mask`."""

import math
import re

import numpy as np
import paddle
import pytest
from inputs import each_dtype, every_value, offset_view, uniform

from paddle_fused import apply_dropout_mask, make_dropout_mask
from paddle_fused.testing import dropout as reference
from paddle_fused.testing import to_numpy, to_tensor
from paddle_fused.testing._calls import forward_and_backward
from paddle_fused.testing._compare import assert_equal, assert_rounded, dtype_name

inf, nan = np.inf, np.nan
each_kind = pytest.mark.parametrize("kind", ["bool", "uint8", "bits"])


def random_mask(entries, kind, seed=0):
    """No longer than it must be. A set byte may hold any non-zero value."""
    rng = np.random.default_rng(seed)
    keep = rng.random(entries) < 0.5
    if kind == "uint8":
        return (keep * rng.choice([1, 2, 127, 128, 255], entries)).astype(np.uint8)
    return np.packbits(keep, bitorder="little") if kind == "bits" else keep


def check(shape, kind, dtype="float32", x_offset=0, byte_offset=0, **tile):
    """The op is linear, so its gradient is the same mask applied to the output's gradient."""
    entries = tile.get("mask_offset", 0) + math.prod(tile.get("full_shape", shape))
    mask = random_mask(entries, kind, seed=entries)
    options = dict(keep_prob=0.7, packed=kind == "bits", **tile)
    x, d_out = uniform((2, *shape), dtype)
    x_tensor = offset_view(x, dtype, x_offset)
    mask_tensor = offset_view(mask, mask.dtype.name, byte_offset)

    plain = apply_dropout_mask(x_tensor, mask_tensor, **options)
    out, [gradient] = forward_and_backward(
        lambda x: apply_dropout_mask(x, mask_tensor, **options), [x_tensor], to_tensor(d_out, dtype)
    )
    assert dtype_name(plain) == dtype
    assert_equal(plain, out)
    assert_rounded(out, reference.apply_dropout_mask(x, mask, **options), dtype)
    assert_rounded(gradient, reference.apply_dropout_mask(d_out, mask, **options), dtype)
    assert_equal(x_tensor, x)


@each_dtype
@each_kind
def test_a_whole_tensor_of_any_size(kind, dtype):
    sizes = [(size,) for size in (0, 1, 3, 7, 8, 9, 511, 513, 2048, 2049, 4096, 4097)]
    for shape in [(), (2, 0, 3), (2, 3, 2, 37, 41), *sizes]:
        check(shape, kind, dtype)


@each_dtype
@each_kind
def test_tensors_may_start_at_any_address(kind, dtype):
    for x_offset, byte_offset in [(1, 0), (2, 1), (4, 4), (0, 7), (8, 8)]:
        check((5, 24), kind, dtype, x_offset, byte_offset)


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_and_tiles_may_start_at_any_bit(kind, dtype):
    for bit in range(9):
        check((3, 11), kind, dtype, mask_offset=bit)
        for width in (1, 3, 8, 21):
            check((9, width), kind, dtype, full_shape=(10, 29), start=(1, bit))


@each_kind
def test_any_tile_of_an_attention_tensor(kind):
    rng, full = np.random.default_rng(0), np.array([3, 2, 4, 9, 13])
    for trial in range(96):  # each set of whole axes merges differently
        shape = np.where(trial >> np.arange(5) & 1, full, rng.integers(1, full))
        start = rng.integers(0, full - shape + 1)
        dtype = ["float32", "float16", "bfloat16"][trial // 32]
        check(tuple(shape), kind, dtype, full_shape=full, start=start, mask_offset=trial)


@each_kind
@pytest.mark.parametrize(
    "shape, full_shape, start",
    [
        ((2,) * 9, (3,) * 9, (1, 0) * 4 + (1,)),
        ((2,) * 8 + (1,), (3,) * 9, (1,) * 9),
        ((1, 1), (3, 5), (2, 4)),
        ((2, 3), (4, 5), None),
        ((0, 5), (3, 5), (3, 0)),
        ((3, 70, 67), (4, 75, 131), (1, 5, 64)),
    ],
    ids=str,
)
def test_unusual_tiles(shape, full_shape, start, kind):
    check(shape, kind, full_shape=full_shape, start=start)


def test_sequences_of_a_packed_batch_share_one_mask():
    shapes = [(3, queries, keys) for queries, keys in [(5, 7), (1, 1), (0, 4), (9, 3), (2, 17)]]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    x, mask = uniform(ends[-1]), make_dropout_mask([ends[-1]], 0.5, seed=1)
    keep = np.unpackbits(to_numpy(mask), count=len(x), bitorder="little")
    for shape, end in zip(shapes, ends):
        first = end - math.prod(shape)
        scores, expected = (flat[first:end].reshape(shape) for flat in (x, 2 * x * keep))
        options = dict(keep_prob=0.5, packed=True, mask_offset=first)
        assert_equal(apply_dropout_mask(to_tensor(scores), mask, **options), expected)
        options.update(full_shape=shape, start=(1, 0, 1))
        tile = apply_dropout_mask(to_tensor(scores[1:, :, 1:]), mask, **options)
        assert_equal(tile, expected[1:, :, 1:])


@each_dtype
@pytest.mark.parametrize(
    "x, keep_prob, expected",
    [
        ([1, 2, inf, 4], 0.5, [2, 0, 0, 8]),
        ([inf, nan, -inf, nan], 0.5, [inf, 0, 0, nan]),
        ([1, 2, 3, -inf], 1, [1, 0, 0, -inf]),
        ([1, 2, inf, nan], 0, [0, 0, 0, 0]),
    ],
)
def test_known_values(x, keep_prob, expected, dtype):
    mask = [1, 0, 0, 1]
    out, [gradient] = forward_and_backward(
        lambda x: apply_dropout_mask(x, to_tensor(mask, "bool"), keep_prob),
        [to_tensor(x, dtype)],
        to_tensor(x, dtype),
    )
    for result in (out, gradient, reference.apply_dropout_mask(x, mask, keep_prob)):
        assert_equal(result, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_value_is_divided_and_rounded_once(dtype):
    x = every_value(dtype)
    out = apply_dropout_mask(to_tensor(x, dtype), to_tensor(np.ones(len(x)), "bool"), 0.9)
    assert_rounded(out, x / float(np.float32(0.9)), dtype)


def test_bits_are_read_low_first_with_no_padding_between_rows():
    x, mask = to_tensor(np.ones((2, 5))), to_tensor([[0x4D, 0x02, 0xFF]], "uint8")
    assert_equal(apply_dropout_mask(x, mask, 1, packed=True), [[1, 0, 1, 1, 0], [0, 1, 0, 0, 1]])


def test_no_mask_passes_the_input_through():
    x = to_tensor([1, nan])
    assert apply_dropout_mask(x, None, 0.5) is x
    assert_equal(reference.apply_dropout_mask([1, nan], None, 0.5), [1, nan])


@pytest.mark.paddle_kernels
def test_strided_inputs_are_read_in_their_own_order():
    x, mask = uniform((5, 7)), random_mask(35, "bool").reshape(5, 7)
    out = apply_dropout_mask(to_tensor(x).T, to_tensor(mask, "bool").T, 0.5)
    assert_equal(out, (2 * x * mask).T)


# The known answers that Random123 publishes.
@pytest.mark.host
@pytest.mark.parametrize(
    "counter, key, expected",
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_generator_is_philox(counter, key, expected):
    assert reference._philox(counter, key).tolist() == expected


# Users store seeds in place of masks, so these bytes must never change.
@pytest.mark.parametrize(
    "keep_prob, seed, offset, expected",
    [
        (0.5, 0, 0, "a1afb0a8a124568b7209"),
        (0.9, 1234, 5, "fefffef7ffd3ffffdb1f"),
        (0.25, 2**63 + 5, 2**32 + 1, "01002201acb050000b04"),
    ],
)
def test_a_seed_and_offset_give_fixed_bits(keep_prob, seed, offset, expected):
    mask = make_dropout_mask([7, 11], keep_prob, seed=seed, offset=offset)
    assert to_numpy(mask).tobytes().hex() == expected


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0), (1,), (7,), (8,), (9,), (2049,), (3, 2, 101, 131)], ids=str
)
def test_made_masks_match_the_reference(shape, place):
    for keep_prob, seed, offset in [
        (0.9, 0, 0),
        (0.1, 2**32 + 7, 2**32 + 1),
        (0.5, -3, -1),
        (0.5, 2**64 + 2**63 + 5, 2**63),
        (0, 1, 0),
        (1, np.int32(1), 0),
    ]:
        mask = make_dropout_mask(shape, keep_prob, seed=seed, offset=offset)
        expected = reference.make_dropout_mask(shape, keep_prob, seed=int(seed), offset=offset)
        assert dtype_name(mask) == "uint8"
        assert_equal(mask, expected)
        assert 0 in shape or mask.place.is_gpu_place() == (place == "gpu")


@pytest.mark.parametrize(
    "first, second",
    [({}, {}), (dict(seed=7), dict(seed=7, offset=1)), (dict(seed=7), dict(seed=2**32 + 7))],
    ids=["unseeded", "offsets", "seeds"],
)
def test_successive_masks_are_independent(first, second):
    paddle.seed(0)
    a, b = (np.unpackbits(to_numpy(make_dropout_mask([2**20], 0.8, **o))) for o in (first, second))
    assert [a.mean(), b.mean(), np.mean(a == b)] == pytest.approx([0.8, 0.8, 0.68], abs=0.002)


def test_unseeded_masks_follow_paddles_seed_and_seeded_ones_leave_it_alone():
    def masks(seed, interrupted=False):
        paddle.seed(seed)
        if interrupted:
            make_dropout_mask([64], 0.5, seed=0)
        return [to_numpy(make_dropout_mask([64], 0.5)).tobytes() for _ in range(2)]

    assert masks(1) == masks(1, interrupted=True)
    assert len({*masks(1), *masks(2)}) == 4


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (dict(x="int32"), TypeError, "x must be float32, float16 or bfloat16, got int32"),
        (dict(mask=(6, "int32")), TypeError, "mask must be bool or uint8, got int32"),
        (dict(mask=(6, "bool"), packed=True), TypeError, "mask must be uint8 when packed"),
        (dict(mask=(5, "bool")), ValueError, "mask holds 5 entries, too few for shape [2, 3]"),
        (dict(mask=(0, "bool")), ValueError, "mask holds 0 entries"),
        (dict(mask=(1, "uint8"), packed=True, mask_offset=3), ValueError, "mask holds 8 entries"),
        (dict(mask_offset=1), ValueError, "too few for shape [2, 3] at mask_offset 1"),
        (dict(mask_offset=2**63 - 1), ValueError, "too few"),
        (dict(mask_offset=2**63), ValueError, "mask_offset cannot be"),
        (dict(mask_offset=-1), ValueError, "mask_offset must not be negative, got -1"),
        (dict(full_shape=(3, 3)), ValueError, "too few for shape [3, 3]"),
        (dict(full_shape=(6,)), ValueError, "does not lie inside full_shape [6]"),
        (dict(full_shape=(3, 2)), ValueError, "does not lie inside full_shape [3, 2]"),
        (dict(full_shape=(-2, -3)), ValueError, "does not lie inside"),
        (dict(full_shape=(2**32, 2**32)), ValueError, "does not lie inside"),
        (dict(full_shape=(2.0, 3)), TypeError, "full_shape cannot be (2.0, 3)"),
        (dict(start=(0, 1)), ValueError, "x of shape [2, 3] at start [0, 1] does not lie inside"),
        (dict(start=(-1, 0)), ValueError, "at start [-1, 0]"),
        (dict(start=(2**63 - 1, 0)), ValueError, "does not lie inside"),
        (dict(start=(0,)), ValueError, "at start [0]"),
        (dict(keep_prob=1.5), ValueError, "keep_prob must be in [0, 1], got 1.5"),
        (dict(keep_prob=-0.1), ValueError, "keep_prob must be in [0, 1]"),
        (dict(keep_prob=nan), ValueError, "keep_prob must be in [0, 1]"),
        (dict(keep_prob=None), TypeError, "keep_prob cannot be None"),
    ],
)
def test_bad_arguments_to_apply_raise(changes, error, message):
    options = {"x": "float32", "mask": (6, "uint8"), "keep_prob": 0.5, **changes}
    x, (entries, mask_dtype) = to_tensor(np.ones((2, 3)), options.pop("x")), options.pop("mask")
    with pytest.raises(error, match=f"apply_dropout_mask: .*{re.escape(message)}"):
        apply_dropout_mask(x, to_tensor(np.ones(entries), mask_dtype), **options)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (dict(shape=[-2, -3]), ValueError, "shape must not be negative, got [-2, -3]"),
        (dict(shape=np.array([2**32, 2**32])), ValueError, "shape must hold under 2^63"),
        (dict(shape=[2.5]), TypeError, "integer"),
        (dict(keep_prob=2), ValueError, "make_dropout_mask: keep_prob must be in [0, 1], got 2"),
        (dict(seed=0.5), TypeError, "seed cannot be 0.5"),
    ],
)
def test_bad_arguments_to_make_raise(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        make_dropout_mask(**{"shape": [8], "keep_prob": 0.5, **changes})
