"""Activations, FP8 and dropout on inputs of over 2^32 values and outputs of over 2^31.

Only the first, middle and last rows are filled and read back; the rest is uninitialised. The same
tests run at a small size on every back end.
"""

import numpy as np
import paddle
import pytest
from inputs import INPUT_BOUND, uniform

import paddle_fused as ops
from paddle_fused.testing import activation, dropout, formats, to_numpy, to_tensor
from paddle_fused.testing._activation_asserts import assert_activation, assert_gradient
from paddle_fused.testing._compare import assert_equal
from paddle_fused.testing._differences import elementwise_gradients

DTYPE = "bfloat16"


class TestSmall:
    experts, capacity, width = 3, 6, 256

    @property
    def rows(self):
        return self.experts * self.capacity

    @property
    def probes(self):
        return [0, self.rows // 2, self.rows - 1]

    def tensor(self, values, shape=None):
        """Has `values` as its probed rows, before it takes `shape`."""
        whole = paddle.empty([self.rows, values.shape[1]], DTYPE)
        for row, content in zip(self.probes, values):
            whole[row : row + 1].copy_(to_tensor([content], DTYPE), True)
        return whole.reshape(shape) if shape else whole

    def read(self, tensor):
        # `numpy` on a GPU view would fetch all of the storage behind it.
        rows = tensor.detach().reshape([self.rows, -1])
        return np.concatenate([to_numpy(rows[row : row + 1].cpu()) for row in self.probes])

    def masking(self, masked):
        """The leading axes and the counts. Every probed row is live."""
        if not masked:
            return [self.rows], None
        counts = [1, self.capacity // 2 + 1, self.capacity]
        return [self.experts, self.capacity], to_tensor(counts, "int32")

    @pytest.mark.parametrize(
        "masked, extra_width, interleaved",
        [(False, 0, False), (True, 0, False), (False, 1, False), (False, 0, True)],
        ids=["dense", "masked", "unaligned", "interleaved"],
    )
    def test_swiglu_and_its_gradient(self, masked, extra_width, interleaved):
        def arrange(g, u):
            return np.stack([g, u], -1 if interleaved else -2).reshape(3, -1)

        width, (leading, counts) = self.width + extra_width, self.masking(masked)
        halves, d_out = uniform((2, 3, width), DTYPE), uniform((3, width), DTYPE, seed=1, bound=1)
        x = self.tensor(arrange(*halves), [*leading, 2 * width])
        x.stop_gradient = False
        out = ops.swiglu(x, counts=counts, interleaved=interleaved)
        [gradient] = paddle.grad(out, x, self.tensor(d_out, out.shape))
        assert_activation(self.read(out), activation.swiglu(*halves), DTYPE)
        slopes = elementwise_gradients(activation.swiglu, halves, d_out)
        assert_gradient(self.read(gradient), arrange(*slopes), DTYPE, INPUT_BOUND)

    def test_masked_rows_of_one_value(self):
        x, capacity = uniform((3, 2 * self.width), DTYPE), self.capacity * self.width
        counts = to_tensor([capacity] * self.experts, "int64")
        out = ops.group_swiglu_with_masked(self.tensor(x, [self.experts, capacity, 2]), counts)
        assert_activation(self.read(out), activation.swiglu(x, interleaved=True), DTYPE)

    @pytest.mark.parametrize("masked, format", [(False, "fp8_block"), (True, "fp8_block_ue8m0")])
    @pytest.mark.parametrize("fused", [False, True])
    def test_fp8(self, fused, masked, format):
        values, (leading, counts) = uniform((3, 2 * self.width), DTYPE), self.masking(masked)
        x = self.tensor(values, [*leading, 2 * self.width])
        op = ops.swiglu_quantize if fused else ops.quantize
        q, scale = op(x, format, counts=counts, scale_layout="column_major", zero_padding=False)
        if fused:
            values = to_numpy(ops.swiglu(to_tensor(values, DTYPE)))
        expected_q, expected_scale = formats.quantize(values, format)
        assert_equal(self.read(q), expected_q)
        assert_equal(scale.numpy()[np.unravel_index(self.probes, leading)], expected_scale[:3])

    @pytest.mark.parametrize("margin", [0, 3], ids=["whole", "tile"])
    def test_dropout(self, margin):
        x = uniform((3, 2 * self.width), DTYPE)
        full = [self.rows, x.shape[1] + margin]
        mask = ops.make_dropout_mask(full, 0.5, seed=9)
        out = ops.apply_dropout_mask(
            self.tensor(x), mask, 0.5, packed=True, full_shape=full, start=[0, margin]
        )
        index = np.array(self.probes)[:, None] * full[1] + margin + np.arange(x.shape[1])
        words = dropout._philox(index[..., None] // 4 * [1, 0, 0, 0], 9)
        keep = np.take_along_axis(words, index[..., None] % 4, -1)[..., 0] < 2**31
        assert_equal(self.read(out), 2 * x * keep)


@pytest.mark.gpu
@pytest.mark.large
class TestHuge(TestSmall):
    experts, capacity, width = 3, 41_130, 17_408
