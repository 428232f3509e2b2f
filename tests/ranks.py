"""Runs a function on several ranks: in real processes, or in threads that take turns."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
from paddle.distributed.communication.group import Group
from processes import python_path


def free_endpoints(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in listeners:
            listener.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def run_ranks(script, count, folder, *arguments, backend="gloo"):
    """What each process of a script that calls `be_a_rank` found."""
    endpoints, processes = free_endpoints(count), []
    try:
        for rank, endpoint in enumerate(endpoints):
            environment = dict(
                os.environ,
                PADDLE_DISTRI_BACKEND=backend,
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM=str(count),
                PADDLE_CURRENT_ENDPOINT=endpoint,
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
                GLOO_SOCKET_IFNAME="lo",
                PYTHONPATH=python_path(),
            )
            if backend == "nccl":  # it lets ranks share a card if it takes them for two hosts
                environment.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
                environment.update(NCCL_IB_DISABLE="1", FLAGS_selected_gpus="0")
            command = [sys.executable, script, folder / str(rank), *arguments]
            processes.append(subprocess.Popen(command, env=environment))
        statuses = [process.wait(timeout=180) for process in processes]
        assert not any(statuses), f"the ranks ended with {statuses}"
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def be_a_rank(work):
    on_host = os.environ["PADDLE_DISTRI_BACKEND"] == "gloo"
    paddle.set_device("cpu" if on_host else "gpu")
    results = work(paddle.distributed.init_parallel_env(), *sys.argv[2:])
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)
    if on_host:
        paddle.distributed.barrier()  # rank 0 hosts the store, so it must not leave first
        os._exit(0)  # a rank has rarely segfaulted after its work, for a reason not yet found


class ThreadRank:
    """NCCL's two collectives as Paddle calls them. It needs none of Paddle's kernels, and
    serves the emulator too."""

    def __init__(self, rank, posts, barrier, turn):
        self.rank, self.posts, self.barrier, self.turn = rank, posts, barrier, turn
        self.received = []  # each call's name, and the bytes that came from other ranks

    def name(self):
        return "NCCL"

    def _meet(self):
        self.turn.release()
        try:
            self.barrier.wait(timeout=60)
        finally:
            self.turn.acquire()

    def _exchange(self, name, out, parts):
        self.posts[self.rank] = parts
        self._meet()
        got = [post[self.rank] for post in self.posts]
        self._meet()
        self.received.append((name, sum(part.nbytes for part in got) - got[self.rank].nbytes))
        address = out.data_ptr()
        out.copy_(paddle.to_tensor(np.concatenate(got).reshape(out.shape)), True)
        assert out.data_ptr() == address
        return got

    def all_gather_into_tensor_on_calc_stream(self, out, own):
        self._exchange("all_gather", out, [own.numpy()] * len(self.posts))

    def all_to_all_single_on_calc_stream(self, out, own, out_sizes, in_sizes):
        assert sum(in_sizes) == len(own) and sum(out_sizes) == len(out)
        got = self._exchange("all_to_all", out, np.split(own.numpy(), np.cumsum(in_sizes)[:-1]))
        assert list(map(len, got)) == out_sizes


def run_threads(count, work):
    """What `work(group)` returns for each rank."""
    shared = [None] * count, threading.Barrier(count), threading.Lock()
    device = paddle.get_device()

    def be(rank):
        with shared[2]:
            paddle.set_device(device)
            try:
                return work(Group(rank, 99, list(range(count)), ThreadRank(rank, *shared)))
            except BaseException:
                shared[1].abort()
                raise

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(be, rank) for rank in range(count)]
    futures_by_blame = sorted(
        futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError)
    )
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]
