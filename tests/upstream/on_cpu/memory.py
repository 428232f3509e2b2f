"""Lets a NumPy function work as a kernel does: in place, on the memory of its tensors."""

from types import SimpleNamespace

import numpy as np
import paddle

# What some ops or releases call an argument, and what we call it.
SYNONYMS = {
    "seq_len": "seq_lens_this_time",
    "seq_len_this_time": "seq_lens_this_time",
    "pre_ids_all": "pre_ids",
    "end_tokens": "end_ids",
    "accept_nums": "accept_num",
    "step_output_len": "accept_num",
    "step_output_ids": "accept_tokens",
    "step_input_ids": "draft_tokens",
    "has_running_seqs": "not_need_stop",
    "is_paused": "is_block_step",
    "cpu_token_num": "token_num",
    "token_num_cpu": "token_num",
}

OPS = {}


def view(tensor):
    """A writable array on the tensor's own memory. A column loses its second axis."""
    dtype = np.dtype(str(tensor.dtype).split(".")[1])
    if 0 in tensor.shape:
        array = np.empty(tensor.shape, dtype)
    else:
        layout = {
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
            "typestr": dtype.str,
            "data": (tensor.data_ptr(), False),
        }
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor))
    return array[:, 0] if tensor.shape[1:] == [1] else array


class Arguments:
    """An op's arguments as attributes, with views for tensors. `in` tells the releases apart."""

    def __init__(self, named):
        self._named = {SYNONYMS.get(name, name): value for name, value in named.items()}

    def __contains__(self, name):
        return self._named.get(name) is not None

    def __getattr__(self, name):
        value = self._named[name]
        self.__dict__[name] = view(value) if isinstance(value, paddle.Tensor) else value
        return self.__dict__[name]

    @property
    def slots(self):
        """The part of the batch that this step looks at. Most buffers are longer."""
        return range(len(self.seq_lens_this_time))


def op(function):
    """Adds to OPS a function that takes `Arguments`, and returns arrays or nothing."""

    def call(**named):
        result = function(Arguments(named))
        if isinstance(result, tuple):
            return [paddle.to_tensor(array) for array in result]
        return None if result is None else paddle.to_tensor(result)

    OPS[function.__name__] = call
    return function
