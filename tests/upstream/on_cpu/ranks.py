"""The collectives of Paddle's tensor-parallel layers, which have no CPU kernels, over gloo."""

import paddle
import paddle.distributed as dist

from upstream.library import traced


def identity(tensor, group=None, skip_c_identity_dynamic=False):
    return tensor


def all_reduce(tensor, group=None, **_):
    """Paddle's own asks for the calculation stream, which gloo lacks."""
    dist.all_reduce(tensor, group=group)
    return tensor


def concat(tensor, group=None):
    shards = []
    dist.all_gather(shards, tensor, group=group)
    return paddle.concat(shards, axis=-1)


@traced
def gather_logits(tensor, group=None):
    return concat(tensor, group)


def patch(mp_ops):
    mp_ops._c_identity, mp_ops._mp_allreduce, mp_ops._c_concat = identity, all_reduce, gather_logits


def leave_out_of_the_trace(mtp_linear):
    """MTP's input projection is the only layer besides the heads that gathers its output."""
    from unittest import mock

    untraced = mock.patch("paddle.distributed.fleet.layers.mpu.mp_ops._c_concat", concat)
    projection = mtp_linear.ParallelEHProjection
    projection.forward = untraced(projection.forward)
