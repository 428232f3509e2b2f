"""A real server's sampling masks, entropies and prompt logprobs, from a head in bfloat16.

Only the samplers are swapped, so that both servers round the very same logits.
"""

import functools
import json
import math
import re
from typing import NamedTuple

import numpy as np
import pytest

from upstream.checkpoints import TOKENS, write_checkpoint
from upstream.fastdeploys import RELEASE, TREE
from upstream.server import Server, readme_switch

pytestmark = [pytest.mark.real_fastdeploy, pytest.mark.host]

HAS_MASKS = RELEASE.name != "develop"
STARTS_WITH_ENTROPY = RELEASE.name in (
    "2.4",
    "2.5",
)  # later ones squeeze an axis that their lengths lack
NUM_LOGPROBS = 20
SETUPS = ["plain", *["mtp"] * RELEASE.verifies_by_strategy]

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12, "seed": 7}
CHAT.update(logprobs=True, top_logprobs=NUM_LOGPROBS)
GREEDY = {**CHAT, "temperature": 1, "top_p": 1e-5, "top_k": 1}
REQUESTS = {
    "unfiltered": {**CHAT, "temperature": 0.7, "top_p": 1},
    "greedy": GREEDY,
    "nucleus": {**CHAT, "temperature": 1.2, "top_p": 0.6},
    "top_k": {**CHAT, "temperature": 0.9, "top_p": 0.9, "top_k": 4},
}


class Run(NamedTuple):
    answers: dict
    entropies: dict
    log: str


def run_server(folder, model, setup, switch):
    options = {"model": model, "enable-logprob": True}
    options.update({"enable-entropy": True} if switch or STARTS_WITH_ENTROPY else {})
    options.update({"enable-keep-sampling-mask": True} if HAS_MASKS else {})
    variables, requests = {"UPSTREAM_HEAD_DTYPE": "bfloat16", **switch}, dict(REQUESTS)
    if setup == "mtp":
        drafts = {"num_speculative_tokens": 3, "num_model_steps": 3}
        options["speculative-config"] = json.dumps({"method": "mtp", "model": str(model), **drafts})
    else:
        variables["FD_USE_GET_SAVE_OUTPUT_V1"] = "1"  # which prompt logprobs need
        requests["prompt"] = {"prompt": "HelloWorld", "max_tokens": 1, "prompt_logprobs": 3}

    with Server(TREE, folder, options, variables) as server:
        answers = {
            name: server.complete({**request, "request_id": name})
            for name, request in requests.items()
        }
        entropies = re.findall(r"req_id: \w+-([a-z]+)\S*, entropy: (\S+)", server.all_logs())
        return Run(answers, {name: float(value) for name, value in entropies}, server.worker_log())


@pytest.fixture(scope="module")
def run_both(tmp_path_factory):
    def run(setup):
        new = tmp_path_factory.mktemp
        model = write_checkpoint("glm", new("glm"))
        on = {**readme_switch(), "PADDLE_FUSED_INSTALL": "sampler,speculative"}
        return [run_server(new(setup), model, setup, switch) for switch in ({}, on)]

    return functools.cache(run)


each_setup = pytest.mark.parametrize("setup", SETUPS)
with_masks = pytest.mark.skipif(not HAS_MASKS, reason="it has no sampling mask")


def steps(answer):
    """Each token's id and logprob, and the best logprobs by id. The last stands for the limit."""
    return [
        (
            TOKENS.index(step["token"]),
            step["logprob"],
            {
                TOKENS.index(top["token"]): top["logprob"]
                for top in step["top_logprobs"]
                if top["token"] in TOKENS
            },
        )
        for step in answer["logprobs"]["content"][:-1]
    ]


@each_setup
def test_every_step_is_ours_and_reads_the_heads_own_logits(run_both, setup):
    log = run_both(setup)[1].log
    assert not re.findall(r"goes to the original: (?!this is the profile).*", log)
    assert "GPUModelRunner.execute_model leaves the logits in the model's type" in log
    assert "calculate_logits_entropy runs on our kernels" in log
    assert ("MTPProposer._run_impl leaves the logits" in log) == (setup == "mtp")


@each_setup
def test_a_greedy_request_gets_the_same_tokens_logprobs_and_masks(run_both, setup):
    off, on = (run.answers["greedy"] for run in run_both(setup))
    assert on["message"]["content"] == off["message"]["content"] and len(steps(on)) > 8
    masks = [answer.get("sampling_mask") or [[]] * 12 for answer in (on, off)]
    for ours, theirs, mask, their_mask in zip(steps(on), steps(off), *masks):
        assert mask == [ours[0]] * HAS_MASKS and set(mask) <= set(their_mask)
        shift = math.log(max(len(their_mask), 1))  # upstream's mask has all that tie for the best
        assert ours[1] == pytest.approx(theirs[1] + shift, abs=1e-5)
        expected = np.sort([*theirs[2].values()]) + shift
        assert np.sort([*ours[2].values()])[-8:] == pytest.approx(expected[-8:], abs=1e-5)


@with_masks
@pytest.mark.parametrize("name", ["nucleus", "top_k"])
@each_setup
def test_a_drawn_tokens_mask_is_what_its_filters_keep(run_both, setup, name):
    (off, on), request = (run.answers[name] for run in run_both(setup)), REQUESTS[name]
    assert set(on["sampling_mask"][0]) <= set(off["sampling_mask"][0])
    for (token, _, best), mask in zip(steps(on), on["sampling_mask"]):
        assert token in mask
        if len(mask) >= len(best) or not set(mask) <= set(best):
            continue
        assert [best[each] for each in mask] == sorted(best.values())[::-1][: len(mask)]
        if "top_k" in request:
            assert len(mask) <= request["top_k"]
        if setup == "mtp":  # whose logprobs are after the temperature, and now over the mask
            assert sum(math.exp(best[each]) for each in mask) == pytest.approx(1, abs=1e-5)
    assert max(map(len, on["sampling_mask"])) > 1


@each_setup
def test_the_logged_entropy_is_that_of_the_servers_own_logprobs(run_both, setup):
    """The best tokens leave little of it open. Upstream's is far off, for the padding's -inf."""
    off, on = run_both(setup)
    bounds = []
    for step in on.answers["greedy"]["logprobs"]["content"]:
        logprobs = np.array([top["logprob"] for top in step["top_logprobs"]])
        weights = np.exp(logprobs)
        for others in 0, len(TOKENS) - NUM_LOGPROBS:
            probs = np.r_[weights, [weights.min()] * others]
            probs /= probs.sum()
            bounds.append(-(probs * np.log(probs)).sum())
    least, most = np.reshape(bounds, (-1, 2)).mean(axis=0)
    assert least < on.entropies["greedy"] < most
    assert not STARTS_WITH_ENTROPY or not least < off.entropies["greedy"] < most


def test_prompt_logprobs_agree(run_both):
    off, on = (run.answers["prompt"]["prompt_logprobs"][1:] for run in run_both("plain"))
    assert len(on) == len("HelloWorld") - 1
    for ours, theirs, character in zip(on, off, "elloWorld"):
        own = str(TOKENS.index(character))
        assert ours[own]["rank"] == theirs[own]["rank"]
        values = [sorted(each["logprob"] for each in step.values()) for step in (ours, theirs)]
        assert values[0] == pytest.approx(values[1], abs=1e-5)
