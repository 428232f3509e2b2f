"""A real FastDeploy server answers alike with the README's switch off and on, and on uses our ops.

Each setup starts two servers, one after the other, and sends both the same requests. The tests
then read their answers and their workers' logs.
"""

import functools
import json
import math
import os
import re
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from upstream.checkpoints import ENDING, write_checkpoint
from upstream.declarations import read_version
from upstream.server import Server, readme_switch

pytestmark = [pytest.mark.real_fastdeploy, pytest.mark.host]


class Setup(NamedTuple):
    family: str
    speculation: str = ""
    logprobs: bool = True
    grammar: bool = False

    @property
    def variables(self):
        if self.family == "deepseek":
            return {"FD_ATTENTION_BACKEND": "MLA_ATTN", "FD_DISABLE_CHUNKED_PREFILL": "1"}
        # Verifying against a draw is the default since 2.6. Before, it is among top-p candidates.
        return {"SPECULATE_VERIFY_USE_TARGET_SAMPLING": "1"} if self.logprobs else {}

    def speculative_options(self, model):
        config = {"method": self.speculation, "num_speculative_tokens": 3}
        if self.speculation == "mtp":
            config.update(model=str(model), num_model_steps=3)
        return {"speculative-config": json.dumps(config)} if self.speculation else {}

    def __str__(self):
        extras = self.speculation, "logprobs" * self.logprobs, "grammar" * self.grammar
        return "-".join(filter(None, [self.family, *extras]))


# A server takes half a minute to start, so each tries as much as goes together.
SETUPS = [
    Setup("qwen3", grammar=True),
    Setup("glm"),
    Setup("deepseek"),
    Setup("qwen3", "ngram", logprobs=False),
    Setup("glm", "mtp", logprobs=False),
    Setup("ernie", "mtp"),
]

# Before 2.6, a temperature of 0 alone still draws.
GREEDY = {"prompt": "Hello", "temperature": 0, "top_p": 0, "max_tokens": 32}
SAMPLED = {**GREEDY, "temperature": 1, "top_p": 1, "seed": 7}
BANNED = string.ascii_uppercase[10:20]
PATTERN = "[A-F]{4}[0-7]{3}"

OPTIONS = {
    "another_context": {"prompt": "Zero"},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "frequency_penalty": {"frequency_penalty": 0.7},
    "presence_penalty": {"presence_penalty": 1.5},
    "bad_words": {"bad_words": list(BANNED)},
}
GREEDY_REQUESTS = {
    "plain": GREEDY,
    **{name: {**GREEDY, **option} for name, option in OPTIONS.items()},
    "two_blocks": {**GREEDY, "prompt": string.ascii_letters},
    "ending": {**GREEDY, "prompt": "Bye" + ENDING[0]},
    "min_tokens": {**GREEDY, "prompt": "Bye" + ENDING[0], "min_tokens": 10},
}
FILTERS = {"top_k": 3, "top_p": 0.4, "min_p": 0.2}
SAMPLED_REQUESTS = {
    "unfiltered": SAMPLED,
    "same_seed": SAMPLED,
    "another_seed": {**SAMPLED, "seed": 8},
    "only_the_best": {**SAMPLED, "top_k": 1},
    **{name: {**SAMPLED, name: value} for name, value in FILTERS.items()},
}
# More than the server has slots. Not bad words: 2.4 bans those of the first row in all.
TOGETHER = [name for name in GREEDY_REQUESTS if name != "bad_words"]


class Run(NamedTuple):
    answers: dict
    together: dict
    starting: str  # the worker's log up to the first request
    serving: str

    def text(self, name):
        return self.answers[name]["text"]

    def originals(self):
        return set(re.findall(r"\[upstream\] (\w+)", self.serving))


def run_server(tree, folder, model, setup, switch):
    options, requests = {"model": model}, {**GREEDY_REQUESTS, **SAMPLED_REQUESTS}
    if setup.grammar:
        options["guided-decoding-backend"] = "xgrammar"
        requests["grammar"] = {**GREEDY, "guided_regex": PATTERN}
    if setup.logprobs:
        options["enable-logprob"] = True
        requests = {name: {**request, "logprobs": 20} for name, request in requests.items()}
    options.update(setup.speculative_options(model))

    with Server(tree, folder, options, {**setup.variables, **switch}) as server:
        starting = server.worker_log()
        answers = {name: server.complete(requests[name]) for name in requests}
        with ThreadPoolExecutor(len(TOGETHER)) as pool:
            together = dict(zip(TOGETHER, pool.map(server.complete, map(requests.get, TOGETHER))))
        return Run(answers, together, starting, server.worker_log()[len(starting) :])


@pytest.fixture(scope="module")
def tree():
    return Path(os.environ["FASTDEPLOY"]).resolve()


@pytest.fixture(scope="module")
def release(tree):
    return tuple(map(int, read_version(tree).split(".")[:2]))


@pytest.fixture
def needs(setup, release):
    """Skips a test of an option that this server's speculative step ignores."""
    ignored = {"min_p"} if setup.speculation else set()
    if setup.speculation and release < (2, 6) and not setup.logprobs:
        ignored |= {"seed", "top_k"}
    if setup.speculation and release == (2, 5):
        ignored |= {"top_k"}

    def needs(option):
        if option in ignored:
            pytest.skip(f"FastDeploy's speculative step ignores {option} here")

    return needs


@pytest.fixture(scope="module")
def run_both(tree, tmp_path_factory):
    """Gives a future, so that a failure too is waited for only once."""

    def run(setup):
        new = tmp_path_factory.mktemp
        model = write_checkpoint(setup.family, new(setup.family))
        off = run_server(tree, new(f"{setup}-off"), model, setup, {})
        return off, run_server(tree, new(f"{setup}-on"), model, setup, readme_switch())

    with ThreadPoolExecutor(1) as pool:
        yield functools.cache(lambda setup: pool.submit(run, setup))


@pytest.fixture
def off(run_both, setup):
    return run_both(setup).result()[0]


@pytest.fixture
def on(run_both, setup):
    return run_both(setup).result()[1]


def setups(wanted=lambda setup: True):
    return pytest.mark.parametrize("setup", list(filter(wanted, SETUPS)), ids=str)


def possible(logprobs):
    """Banned tokens tie for the last places. On the CPU, Paddle's log-softmax lifts them to -64."""
    return {token: logprob for token, logprob in logprobs.items() if logprob > -64}


def assert_alike(ours, theirs):
    assert (ours["text"], ours["finish_reason"]) == (theirs["text"], theirs["finish_reason"])
    if theirs["logprobs"]:
        # Two layers in float32 differ by a few rounding steps of their logits.
        alike = functools.partial(pytest.approx, abs=1e-4)
        ours, theirs = ours["logprobs"], theirs["logprobs"]
        assert ours["tokens"] == theirs["tokens"]
        assert ours["token_logprobs"] == alike(theirs["token_logprobs"])
        for mine, other in zip(ours["top_logprobs"], theirs["top_logprobs"]):
            assert possible(mine) == alike(possible(other))


@setups()
def test_greedy_answers_agree(off, on, setup):
    for name in GREEDY_REQUESTS:
        assert bool(off.answers[name]["logprobs"]) == setup.logprobs
        assert_alike(on.answers[name], off.answers[name])


@setups()
def test_each_option_changes_the_text(on):
    texts = [on.text(name) for name in ["plain", *OPTIONS]]
    assert len(set(texts)) == len(texts), texts


@setups()
def test_bad_words_never_appear(on):
    assert set(BANNED) & set(on.text("plain"))
    assert not set(BANNED) & set(on.text("bad_words"))


@setups()
def test_min_tokens_put_off_the_end(on):
    assert (on.text("ending"), on.answers["ending"]["finish_reason"]) == (ENDING[1:], "stop")
    assert len(on.text("min_tokens")) >= 10


@setups(lambda setup: setup.grammar)
def test_a_grammar_is_obeyed(off, on):
    assert re.fullmatch(PATTERN, on.text("grammar"))
    assert_alike(on.answers["grammar"], off.answers["grammar"])


@setups()
def test_requests_at_once_get_the_answers_that_they_get_alone(off, on):
    for run in off, on:
        assert max(map(int, re.findall(r"(\d+) requests in a step", run.serving))) > 2
        for name in TOGETHER:
            assert_alike(run.together[name], run.answers[name])


def filters_passed(answer):
    """For each token drawn, the filters that would have kept it.

    The first is left out, where the end is banned, and the last, which stands for the limit.
    """
    logprobs = answer["logprobs"]
    for drawn, top in list(zip(logprobs["token_logprobs"], logprobs["top_logprobs"]))[1:-1]:
        better = [math.exp(each) for each in top.values() if each > drawn]
        yield {
            "top_k": len(better) < FILTERS["top_k"],
            "top_p": sum(better) < FILTERS["top_p"],
            "min_p": math.exp(drawn) >= FILTERS["min_p"] * max(better, default=0),
        }


@pytest.mark.parametrize("name", FILTERS)
@setups(lambda setup: setup.logprobs)
def test_draws_stay_within_a_filter(off, on, needs, name):
    needs(name)
    for run in off, on:
        assert all(passed[name] for passed in filters_passed(run.answers[name]))
        assert not all(passed[name] for passed in filters_passed(run.answers["unfiltered"]))
        assert run.text(name) != run.text("plain")


@setups()
def test_a_seed_repeats_its_draws(off, on, needs):
    needs("seed")
    for run in off, on:
        assert run.text("unfiltered") == run.text("same_seed") != run.text("another_seed")


@setups()
def test_a_top_k_of_one_is_greedy(off, on, needs):
    needs("top_k")
    for run in off, on:
        assert run.text("only_the_best") == run.text("plain") != run.text("unfiltered")


@setups(lambda setup: setup.speculation)
def test_drafts_are_accepted_and_rejected(off, on):
    for run in off, on:
        steps = set(re.findall(r"(\d) of (\d) drafts accepted", run.serving))
        assert {("0", "3"), ("1", "3"), ("3", "3")} <= steps


@setups()
def test_without_the_switch_the_originals_serve(off, setup):
    penalties = "speculate_" * bool(setup.speculation) + "get_token_penalty_multi_scores"
    assert {penalties, "moe_expert_dispatch", "moe_expert_reduce"} <= off.originals()
    assert "[paddle_fused" not in off.starting + off.serving


@setups()
def test_with_the_switch_our_ops_serve_every_step(on, setup, release):
    log = on.starting + on.serving
    served = set(re.findall(r"INFO: (\S+) runs on our kernels", log))
    assert {"moe_expert_dispatch", "moe_expert_reduce"} <= served
    assert ("get_moe_scores" in served) == (setup.family in ("glm", "deepseek"))
    assert not re.findall(r"\[paddle_fused \d+\] (?!INFO).*", log)

    step = "Speculative" * bool(setup.speculation) + "Sampler.forward_cuda"
    fallbacks = set(re.findall(r"INFO: (\S+) goes to the original: (?!this is the profile)", log))
    if release == (2, 4):
        # Its worker leaves gradients on, and a `swiglu` that needs one stays Paddle's.
        fallbacks.remove("swiglu")
    else:
        assert "fused_bias_act" in served
    runners = {
        "GPUModelRunner.execute_model",
        *["MTPProposer._run_impl"] * (setup.speculation == "mtp"),
    }
    assert not on.originals()
    if setup.speculation and release < (2, 6):
        assert {"speculate_get_token_penalty_multi_scores", "top_p_candidates"} <= served
        assert fallbacks == runners
    else:
        assert step in served and not fallbacks
        assert ("MTPSampler.forward_cuda" in served) == (setup.speculation == "mtp")
        assert set(re.findall(r"INFO: (\S+) leaves the logits in the model's type", log)) == runners
