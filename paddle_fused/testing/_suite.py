"""The checks of an installed build. Together their shapes reach every kernel."""

from __future__ import annotations

import itertools
import unittest
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from .._library import library
from ..sampling import Penalties
from . import OpChecks
from ._compare import FP8

_DTYPES = ("float32", "float16", "bfloat16")
_COUNTS = [0, 9, 3, -1, 50]

# The first takes vector loads, and the second cannot.
_WIDTHS = (448, 131)

_SCHEMES = [
    ("fp8_block", "row_major"),
    ("fp8_block_ue8m0", "column_major"),
    ("fp8_token", "row_major"),
    ("int8_token", "row_major"),
    ("mxfp8", "column_major"),
    ("mxfp4", "row_major"),
    ("nvfp4", "swizzled"),
]

# Temperature, top-k, top-p and min-p. A small top-p takes the exact search for the nucleus, and a
# large top-k the histogram.
_FILTERS = [
    (1.0, 0, 1.0, 0.0),
    (0.0, 0, 0.9, 0.0),
    (0.7, 0, 0.9, 0.0),
    (1.0, 7, 1.0, 0.0),
    (1.5, 0, 1.0, 0.1),
    (0.8, 50, 0.7, 0.0),
    (4.0, 0, 0.03, 0.0),
    (2.0, 300, 0.95, 0.001),
]


def _mixed_filters(rows: int) -> dict[str, Any]:
    columns = (np.resize(column, rows) for column in zip(*_FILTERS))
    return dict(zip(("temperature", "top_k", "top_p", "min_p"), columns))


def _edits(rows: int, vocab: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    history = random.integers(-1, vocab, (rows, 100)).repeat(2, axis=1)
    words = random.integers(-(2**31), 2**31, (2, rows, -(-vocab // 32)), np.int32)
    return {
        "penalties": Penalties(history, 80, 2.0, 0.25, 0.5, 500, np.array([1, vocab - 1])),
        "logit_bias": (history[:, 70:90], random.integers(-8, 32, (rows, 20)) / 4),
        "banned_ids": random.integers(-1, vocab, (rows, 5)),
        "token_bitmask": words[0] | words[1],
    }


class _Build(OpChecks, unittest.TestCase):
    device = "cpu"

    # The emulator, which runs GPU kernels on the CPU, takes milliseconds for each row.
    emulated = library.kernels.startswith("emulator")
    draws = 64 if emulated else 4000

    def setUp(self) -> None:
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device(self.device)

    def each(
        self,
        check: Callable[..., None],
        *arguments: Any,
        dtypes: Iterable[str] = _DTYPES,
        **options: Any,
    ) -> None:
        plain = {name: value for name, value in options.items() if np.isscalar(value)}
        for dtype in dtypes:
            with self.subTest(f"{check.__name__}{arguments}", dtype=dtype, **plain):
                check(*arguments, dtype=dtype, **options)

    def test_activations(self) -> None:
        for width in _WIDTHS:
            shape = [37, 2 * width]
            self.each(self.check_swiglu, shape)
            self.each(self.check_swiglu, [3, width], pair=True, beta=0.5)
            self.each(self.check_swiglu, shape, beta=1.702, limit=3, up_bias=1, interleaved=True)
            self.each(self.check_geglu, [5, 2 * width])
            self.each(self.check_geglu, [5, 2 * width], approximate=True)
            self.each(self.check_glu, [3, 6, width], axis=1)

    def test_masked_swiglu(self) -> None:
        check = self.check_group_swiglu_with_masked
        for width in _WIDTHS:
            for zero_padding in (False, True):
                self.each(check, [5, 9, 2 * width], _COUNTS, zero_padding=zero_padding)
        self.each(check, [300, 4, 64], zero_padding=False)

    def test_fp8(self) -> None:
        for width, format in itertools.product(_WIDTHS, ("fp8_block", "fp8_block_ue8m0")):
            for check, row in [(self.check_quantize, 1), (self.check_swiglu_quantize, 2)]:
                options: dict[str, Any] = {"scale_layout": "column_major"}
                self.each(check, [7, row * width], format, **options)
                for zero_padding in (False, True):
                    options["zero_padding"] = zero_padding
                    self.each(check, [5, 9, row * width], format, _COUNTS, **options)

    def test_formats(self) -> None:
        for format, layout in _SCHEMES:
            for check, width in [(self.check_quantize, 448), (self.check_swiglu_quantize, 896)]:
                self.each(check, [7, width], format, scale_layout=layout)
                self.each(
                    check, [5, 9, width], format, _COUNTS, scale_layout=layout, zero_padding=False
                )
        for width in (131, 7168, 40_000):  # the last outgrows a block's registers
            self.each(self.check_quantize, [2, width], "int8_token")

    def test_dropout(self) -> None:
        tile: dict[str, Any] = {"full_shape": [3, 20, 77], "start": [1, 2, 5], "mask_offset": 3}
        for packed in (False, True):
            self.each(self.check_apply_dropout_mask, [3, 50, 64], packed=packed)
            self.each(self.check_apply_dropout_mask, [2, 17, 61], 0.5, packed=packed, **tile)
        self.check_make_dropout_mask([7, 3001], offset=5)

    def test_route(self) -> None:
        bias = np.random.default_rng(0).uniform(0, 0.1, 256).astype(np.float32)
        groups: dict[str, Any] = {"scoring": "sigmoid", "n_group": 8, "topk_group": 4}
        for experts in (64, 60, 512, 1024, 4096):
            self.each(self.check_route, [5, experts], 6, renormalize=experts % 3 == 0)
        self.each(self.check_route, [37, 256], 8, bias=bias, routed_scale=2.5, **groups)
        self.each(self.check_route, [9, 160], 6, **groups)
        self.each(self.check_route, [9, 160], 6, n_group=8, topk_group=3, group_score="max")
        real = np.arange(5) != 1
        self.each(
            self.check_route, [5, 256], 6, scoring="sqrt_softplus", bias=bias, token_mask=real
        )
        self.each(self.check_route, [2, 8], 2, expert_ids=np.array([[7, 0], [-1, 3]]))

    def test_summed_routers(self) -> None:
        for scoring in "softmax", "sigmoid":
            options: dict[str, Any] = {"num_routers": 2, "expert_scale": np.linspace(0.5, 2, 64)}
            self.each(self.check_route, [5, 128], 4, scoring=scoring, **options)

    def test_dispatch(self) -> None:
        dtypes = (*_DTYPES, FP8)
        for width in _WIDTHS:
            self.each(self.check_dispatch, [19, width], 6, 16, dtypes=dtypes, zero_padding=False)
            self.each(self.check_dispatch, [19, width], 6, 16, 7, dtypes=dtypes, zero_padding=True)
        for layout, capacity in itertools.product(("column_major", "swizzled"), (None, 128)):
            self.each(
                self.check_dispatch, [19, 448], 6, 4, capacity, dtypes=[FP8], scale_layout=layout
            )
        self.each(self.check_dispatch, [1, 7168], 8, 8, 2, dtypes=["bfloat16"], first_expert=8)
        for capacity in (None, 10):  # so many choices are counted by a launch of their own
            self.each(self.check_dispatch, [600, 8], 8, 600, capacity, dtypes=["bfloat16"])

    def test_aligned_layouts(self) -> None:
        for tokens in (1, 19, 600):
            options: dict[str, Any] = {"align": 16, "return_row_experts": True}
            self.each(self.check_dispatch, [tokens, 64], 8, 64, dtypes=["bfloat16", FP8], **options)
            self.check_sort_by_expert([tokens, 8], 64, 16)

    def test_route_and_dispatch(self) -> None:
        for tokens, format in itertools.product((1, 19, 130), (None, "fp8_block", "int8_token")):
            self.check_route_and_dispatch([tokens, 256], 64, 6, format=format, return_ends=True)

    def test_replicas(self) -> None:
        for tokens in (1, 300, 1000):
            self.check_choose_replicas([tokens, 8], 32, 40)

    def test_combine(self) -> None:
        for width in _WIDTHS:
            for top_k in (2, 4, 9):
                self.each(self.check_combine, [5, width], top_k, dtypes=(*_DTYPES, FP8))
            self.each(self.check_combine, [5, width], 8, addends=2)

    def test_sample(self) -> None:
        options = {"draws": self.draws, **_mixed_filters(8)}
        self.each(self.check_sample, [8, 2051], **options)
        self.each(self.check_sample, [8, 2048], num_logprobs=5, **options, **_edits(8, 2048))
        options.update(dtypes=["bfloat16"], top_p_mode="truncated", num_logprobs=300, spread=1.0)
        for mode in ("processed", "filtered"):
            self.each(self.check_sample, [8, 1000], logprobs_mode=mode, vocab_size=990, **options)

    def test_sampling_at_full_power(self) -> None:
        if self.emulated:
            self.skipTest("takes too many draws for the emulator")
        self.check_sample([4, 4100], temperature=0.8, top_k=50, top_p=0.9)
        self.check_sample([4, 4100], top_p=0.9)
        self.check_top_p_sampling([4, 4100])

    def test_sample_at_the_sizes_that_change_the_launch(self) -> None:
        # A block shrinks as the batch grows, and the tiles of a long row leave shared memory.
        many = min(self.draws, 1100)
        for shape in ([many // 3, 1100], [many, 600], [3, 151_936], [1, 270_000]):
            options = _mixed_filters(shape[0]) if shape[0] > 1 else {"top_k": 1000, "top_p": 0.9}
            self.each(self.check_sample, shape, dtypes=["bfloat16"], draws=1, **options)

    def test_top_p_sampling(self) -> None:
        check = self.check_top_p_sampling
        self.each(check, [8, 2051], draws=self.draws, k=5)
        self.each(check, [8, 1000], 0.7, draws=self.draws, mode="non-truncated", threshold=0.01)

    def test_verify(self) -> None:
        options = {"draws": self.draws // 4, **_mixed_filters(8)}
        for with_draft_probs in (False, True):
            options["with_draft_probs"] = with_draft_probs
            self.each(self.check_verify, [8, 3, 1027], max_tokens=np.arange(8), **options)
            packed = {"row_counts": [1, 0, 3, 2, 0, 1, 0, 1], **options, **_edits(8, 1024)}
            self.each(self.check_verify, [8, 3, 1024], num_logprobs=2, **packed)

    def test_kept_sets_and_entropy(self) -> None:
        options = {"draws": 1, "return_entropy": True, **_mixed_filters(8)}
        for mode, edits in itertools.product(
            ("raw", "processed", "filtered"), ({}, _edits(8, 2051))
        ):
            self.each(self.check_sample, [8, 2051], logprobs_mode=mode, **options, **edits)
        options.update(dtypes=["bfloat16"], max_kept=1500)
        self.each(self.check_sample, [8, 2051], **options, **_edits(8, 2051))
        self.each(self.check_verify, [8, 3, 1027], with_draft_probs=True, **options)

    def test_token_logprobs(self) -> None:
        kept = np.random.default_rng(0).integers(-1, 9000, (5, 300))
        self.each(self.check_token_logprobs, [2, 3, 9001], temperature=np.array([0.7, 1.2]))
        self.each(self.check_token_logprobs, [5, 9216], 3, vocab_size=9000, num_top=5)
        self.each(self.check_token_logprobs, [5, 9000], 2, kept_ids=kept, num_top=5)

    def test_token_mask(self) -> None:
        self.each(self.check_apply_token_mask, [3, 5003])


class OnCpu(_Build):
    pass


class OnGpu(_Build):
    device = "gpu"

    @classmethod
    def setUpClass(cls) -> None:
        if library.kernels not in ("cuda", "hip"):
            raise unittest.SkipTest("this build has no GPU kernels")
        if paddle.device.cuda.device_count() == 0:
            raise unittest.SkipTest("Paddle sees no GPU")
