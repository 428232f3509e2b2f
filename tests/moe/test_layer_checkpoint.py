"""Paddle's distributed checkpoint of a `MoELayer`, saved by two ranks and loaded by any number.

Run as a script, this file is one of the ranks.
"""

import zlib

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from test_sharded_layer import SHARDED, be_a_rank, run_ranks

from paddle_fused import MoELayer
from paddle_fused.testing import to_numpy, to_tensor

pytestmark = [
    pytest.mark.host,
    pytest.mark.paddle_kernels,
    pytest.mark.skipif(
        not hasattr(paddle.nn.Layer, "sharded_state_dict"), reason="needs sharded_state_dict"
    ),
]


def make_state(group):
    """The sharded state of a lone layer, of a nested one, and of the latter's optimizer."""
    paddle.seed(0)
    alone = MoELayer(6, 5, 4, 2, group=group)
    nested = MoELayer(6, 5, 4, 2, group=group, num_shared_experts=1, correction_bias=True)
    model = paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.LayerDict({"moe": nested}))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    nested(model[0](paddle.ones([3, 6]))).sum().backward()
    optimizer.step()  # which creates its moments
    state = model.sharded_state_dict()
    assert state.keys() == model.state_dict().keys()
    return {**alone.sharded_state_dict(), **state, **optimizer.sharded_state_dict(state)}


def is_sharded(key):
    return bool(set(key.split(".")) & set(SHARDED)) and "pow_acc" not in key


def values_of(state):
    return {key: to_numpy(shard.local_tensor) for key, shard in state.items()}


def save(group, path):
    state = make_state(group)
    for key, shard in state.items():
        rng = np.random.default_rng([zlib.crc32(key.encode()), group.rank * is_sharded(key)])
        shard.local_tensor.set_value(to_tensor(rng.standard_normal(shard.local_shape)))
    paddle.distributed.save_state_dict(state, path)
    layout = {key: (shard.global_shape, shard.global_offset) for key, shard in state.items()}
    return values_of(state), layout


def load(group, path):
    state = make_state(group)
    paddle.distributed.load_state_dict(state, path)
    return values_of(state)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its path, the whole value of each key, and the layout that each rank declared."""
    folder = tmp_path_factory.mktemp("saved")
    path = str(folder / "checkpoint")
    (first, second), layouts = zip(*run_ranks(__file__, 2, folder, "save", path))
    whole = {
        key: np.concatenate([values, second[key]]) if is_sharded(key) else values
        for key, values in first.items()
    }
    return path, whole, layouts


def test_each_rank_declares_its_own_run_of_the_experts(checkpoint):
    _, whole, layouts = checkpoint
    assert {"1.moe.router.correction_bias", "1.moe.shared_down_weight"} < whole.keys()
    for layout, first_expert in zip(layouts, [0, 2]):
        for key in "up_gate_weight", "1.moe.up_gate_weight", "1.moe.up_gate_weight.moment2_0":
            assert layout[key] == ((4, 6, 10), (first_expert, 0, 0))
        for key, (shape, offset) in layout.items():
            assert shape == whole[key].shape, key
            assert sum(offset) == offset[0] == first_expert * is_sharded(key), key


@pytest.mark.parametrize("count", [1, 2, 4])
def test_any_number_of_ranks_loads_every_expert(checkpoint, count, tmp_path):
    path, whole, _ = checkpoint
    ranks = [load(None, path)] if count == 1 else run_ranks(__file__, count, tmp_path, "load", path)
    for rank, loaded in enumerate(ranks):
        assert loaded.keys() == whole.keys()
        for key, values in whole.items():
            expected = np.split(values, count)[rank] if is_sharded(key) else values
            assert_array_equal(loaded[key], expected, key)


if __name__ == "__main__":
    # Paddle's loader copies what it sends between ranks to a GPU, even under gloo.
    paddle.Tensor.cuda = lambda tensor: tensor.detach().clone()
    be_a_rank(lambda group, action, path: dict(save=save, load=load)[action](group, path))
