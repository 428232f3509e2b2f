"""A real server on two tensor-parallel ranks answers alike with the README's switch off and on.

The ranks are two worker processes, joined by gloo. A server starts when a test first asks for it.
"""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from upstream.checkpoints import TOKENS, write_checkpoint
from upstream.fastdeploys import RELEASE, TREE
from upstream.server import Server, readme_switch
from upstream.test_server import GREEDY_REQUESTS, SAMPLED_REQUESTS, Setup, assert_alike

pytestmark = [pytest.mark.real_fastdeploy, pytest.mark.host]

VOCABULARY = 80  # with more padding, the first rank would hold all the letters
SETUPS = [Setup("qwen3"), Setup("qwen3", "ngram", logprobs=False), Setup("ernie", "mtp")]

# The ranks and the environment of each server.
SERVERS = {
    "one_rank": (1, {}),
    "off": (2, {}),
    "on": (2, readme_switch()),
    "sharded": (2, {**readme_switch(), "PADDLE_FUSED_INSTALL": "default,sharded"}),
}
SWAPPED = ["on", "sharded"]

# Not bad words: in a batch, 2.4 bans those of the first row in all.
GREEDY = {name: request for name, request in GREEDY_REQUESTS.items() if name != "bad_words"}
SAMPLED = {name: SAMPLED_REQUESTS[name] for name in ("unfiltered", "top_k", "top_p", "min_p")}
REQUESTS = {**GREEDY, **SAMPLED}


class Step(NamedTuple):
    """One pass through the target model or the MTP model."""

    requests: int
    originals: set  # with "gather_logits" if the head gathered its shards


class Run(NamedTuple):
    alone: dict
    together: dict
    starting: list  # each rank's log up to the first request
    serving: list

    def steps(self, rank):
        _, *parts = re.split(r"(\d+) requests in a step", self.serving[rank])
        return [
            Step(int(requests), set(re.findall(r"\[upstream\] (\w+)", log)))
            for requests, log in zip(parts[::2], parts[1::2])
        ]


def run_server(folder, model, setup, ranks, variables):
    options = {"model": model, "tensor-parallel-size": ranks, "max-num-seqs": len(REQUESTS)}
    requests = REQUESTS
    if setup.logprobs:
        options["enable-logprob"] = True
        requests = {name: {**request, "logprobs": 20} for name, request in requests.items()}
    options.update(setup.speculative_options(model))

    with Server(TREE, folder, options, {**setup.variables, **variables}) as server:
        starting = [server.worker_log(rank) for rank in range(ranks)]
        alone = {name: server.complete(request) for name, request in requests.items()}
        with ThreadPoolExecutor(len(requests)) as pool:
            together = dict(zip(requests, pool.map(server.complete, requests.values())))
        serving = [server.worker_log(rank)[len(log) :] for rank, log in enumerate(starting)]
        return Run(alone, together, starting, serving)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Gives a future, so that a failure too is waited for only once."""

    def run(setup, server):
        new = tmp_path_factory.mktemp
        model = write_checkpoint(setup.family, new(setup.family), VOCABULARY)
        return run_server(new(f"{setup}-{server}"), model, setup, *SERVERS[server])

    with ThreadPoolExecutor(1) as pool:
        yield functools.cache(functools.partial(pool.submit, run))


@pytest.fixture
def run_of(start, setup):
    return lambda server: start(setup, server).result()


def setups(wanted=lambda setup: True):
    return pytest.mark.parametrize("setup", list(filter(wanted, SETUPS)), ids=str)


def servers(*names):
    return pytest.mark.parametrize("server", names)


@setups(lambda setup: setup.logprobs)
def test_two_ranks_give_the_greedy_answers_of_one(run_of):
    for name in GREEDY:
        assert_alike(run_of("off").alone[name], run_of("one_rank").alone[name])


@servers(*SWAPPED)
@setups()
def test_greedy_answers_agree(run_of, setup, server):
    for name in GREEDY:
        assert bool(run_of("off").alone[name]["logprobs"]) == setup.logprobs
        assert_alike(run_of(server).alone[name], run_of("off").alone[name])


@setups()
def test_both_shards_of_the_head_hold_winners(run_of):
    text = "".join(run_of("off").alone[name]["text"] for name in GREEDY)
    assert {TOKENS.index(token) // (VOCABULARY // 2) for token in text} == {0, 1}


@servers("off", *SWAPPED)
@setups()
def test_requests_at_once_get_the_answers_that_they_get_alone(run_of, server):
    run = run_of(server)
    assert max(step.requests for step in run.steps(0)) >= 8
    for name in GREEDY:
        assert_alike(run.together[name], run.alone[name])


@servers(*SWAPPED)
@setups(lambda setup: RELEASE.verifies_by_strategy or not setup.speculation)
def test_our_seeded_draws_do_not_depend_on_the_batch(run_of, server):
    run = run_of(server)
    for name in SAMPLED:
        assert run.alone[name]["text"] != run.alone["plain"]["text"]
        assert_alike(run.together[name], run.alone[name])


@servers("off", *SWAPPED)
@setups(lambda setup: setup.speculation)
def test_drafts_are_accepted_and_rejected_on_both_ranks(run_of, server):
    for log in run_of(server).serving:
        steps = set(re.findall(r"(\d) of (\d) drafts accepted", log))
        assert {("0", "3"), ("1", "3"), ("3", "3")} <= steps


@servers("off", "on")
@setups()
def test_the_head_gathers_its_shards_in_every_step(run_of, setup, server):
    # 2.5 also packs a speculative step's outputs, so the log announces that step twice.
    real = slice(1, None, 2) if setup.speculation and RELEASE.name == "2.5" else slice(None)
    for rank in range(2):
        # The log may end within the last step.
        steps = [step for step in run_of(server).steps(rank)[real][:-1] if step.requests]
        assert {"gather_logits" in step.originals for step in steps} == {True}


@setups(lambda setup: RELEASE.verifies_by_strategy or not setup.speculation)
def test_with_the_part_sharded_the_head_never_gathers_and_seeds_give_the_same_text(run_of):
    run = run_of("sharded")
    for rank in range(2):
        assert not any(step.originals for step in run.steps(rank))
        assert "leaves the logits sharded over 2 ranks" in run.starting[rank] + run.serving[rank]
        assert "Sampler.forward_cuda goes to the original" not in run.serving[rank]
    for name in SAMPLED:
        assert_alike(run.together[name], run_of("on").together[name])


@servers(*SWAPPED)
@setups()
def test_with_the_switch_our_ops_serve_on_both_ranks(run_of, server):
    off, on = run_of("off"), run_of(server)
    for rank in range(2):
        assert any("moe_expert_dispatch" in step.originals for step in off.steps(rank))
        assert all(step.originals <= {"gather_logits"} for step in on.steps(rank))
        log = on.starting[rank] + on.serving[rank]
        assert "INFO: moe_expert_dispatch runs on our kernels" in log
        assert not re.findall(r"\[paddle_fused \d+\] (?!INFO).*", log)
