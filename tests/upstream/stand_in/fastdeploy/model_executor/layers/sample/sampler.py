"""Copies the Python wrappers on import. Each sampler binds its `forward` when it is built."""

import enum
import os
from types import SimpleNamespace

import numpy as np
import paddle
from fastdeploy.model_executor.graph_optimization import utils  # noqa: F401
from fastdeploy.model_executor.layers.sample.ops import (
    apply_penalty_multi_scores,
    apply_speculative_penalty_multi_scores,
    min_p_sampling,
    top_k_top_p_sampling,
)
from fastdeploy.model_executor.ops import gpu
from fastdeploy.worker.output import LogprobsTensors, SamplerOutput
from upstream.originals.arrays import best_first, column, make, read, softmax

FD_SAMPLING_CLASS = os.environ.get("FD_SAMPLING_CLASS", "base")
VerifyStrategy = enum.IntEnum("VerifyStrategy", {"TOPP": 0, "GREEDY": 1, "TARGET_MATCH": 2})
SpecMethod = enum.Enum("SpecMethod", {name: name.lower() for name in ("NAIVE", "MTP", "NGRAM")})


def _log_softmax(rows):
    shifted = rows - rows.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _edits(md):
    penalties = md.repetition_penalties, md.frequency_penalties, md.presence_penalties
    return *penalties, md.temperature, md.bad_words_token_ids, md.bad_words_token_len


def _table(rows, count, token_ids):
    rows = np.float32(np.maximum(rows, np.finfo("float32").min))
    ids = np.hstack([np.reshape(token_ids, (-1, 1)), best_first(rows)[:, :count]])
    values = np.take_along_axis(rows, ids, 1)
    parts = (ids, "int64"), (values, "float32"), ((rows >= values[:, :1]).sum(1), "int64")
    return LogprobsTensors(*(make(*part, paddle.CPUPlace()) for part in parts))


def _add_mask(output, probs, top_p, top_k):
    """Each filter also keeps the tokens that tie with its last."""
    order = best_first(probs)
    ranked, top_p = np.take_along_axis(probs, order, 1), top_p[:, None]
    in_k = ranked >= np.take_along_axis(ranked, top_k[:, None] - 1, 1)
    shares = ranked * in_k / (ranked * in_k).sum(1, keepdims=True)
    in_p = (shares.cumsum(1) - shares <= top_p) | (top_p >= 1)
    mask = in_k & (shares >= np.where(in_p, shares, 1).min(1, keepdims=True))
    width, host = mask.sum(1).max(), paddle.CPUPlace()
    windows = make(order[:, :width], "int64", host), make(mask[:, :width], "bool", host)
    output.sampling_mask = *windows, len(probs)
    output.logz_per_batch = make(np.log((ranked * mask).sum(1) + 1e-10), "float32")


class Sampler(paddle.nn.Layer):
    def __init__(self, fd_config=None, logprobs_mode="raw_logprobs"):
        super().__init__()
        self.forward = self.forward_cuda
        self.guided_decoding = SimpleNamespace(
            apply_token_mask=lambda logits, _: logits, logits_processors=[None]
        )
        self.logprobs_mode = fd_config.model_config.logprobs_mode if fd_config else logprobs_mode

    def _compute_logprobs(self, logits, md):
        def switched_on(name):
            switches = getattr(md, name)
            is_read = switches is not None and getattr(md, f"{name}_flag")
            return column(switches, len(logits)) if is_read else np.zeros(len(logits), bool)

        is_scaled = switched_on("temp_scaled_logprobs")
        temperature = np.where(is_scaled, column(md.temperature, len(logits)), 1)
        rows = _log_softmax(read(logits) / temperature[:, None])
        top_p = column(md.top_p, len(rows))
        for i in np.flatnonzero(switched_on("top_p_normalized_logprobs") & (top_p != 1)):
            names = "seq_lens_this_time", "seq_lens_encoder", "seq_lens_decoder"
            if sum(column(md.share_inputs[name])[i] for name in names) > 0:
                order = best_first(rows[i])
                probs = np.exp(rows[i, order])
                rows[i, order[probs.cumsum() - probs > top_p[i]]] = -np.inf
                rows[i : i + 1] = _log_softmax(rows[i : i + 1])
        return rows

    def compute_logprobs(self, logits, sampling_metadata=None):
        return make(_log_softmax(read(logits)), "float32")

    def gather_logprobs(self, logprobs, num_logprobs, token_ids):
        return _table(read(logprobs), num_logprobs, read(token_ids))

    def forward_cuda(self, logits, sampling_metadata, p_done_idxs=()):
        md, rows = sampling_metadata, None
        stage, _, kind = self.logprobs_mode.partition("_")

        def reported(at):
            if md.max_num_logprobs is None or stage != at:
                return rows
            return read(logits) if kind == "logits" else self._compute_logprobs(logits, md)

        logits = self.guided_decoding.apply_token_mask(logits, p_done_idxs)
        rows = reported("raw")
        for processor in md.logits_processors or []:
            logits = processor.apply(logits)
        limits = md.step_idx, md.min_dec_lens, md.eos_token_ids
        logits = apply_penalty_multi_scores(
            md.token_ids_all, logits, *_edits(md), md.prompt_lens, *limits
        )
        rows = reported("processed")
        probs = min_p_sampling(make(softmax(read(logits)), "float32"), md.min_p, md.min_p_list)
        _, ids = top_k_top_p_sampling(probs, md.top_p, md.top_k, md.top_k_list, topp_seed=md.seed)
        table = None if rows is None else _table(rows, md.max_num_logprobs, read(ids))
        output = SamplerOutput(sampled_token_ids=ids, logprobs_tensors=table, logits=logits)
        if md.keep_sampling_mask:
            _add_mask(output, read(probs), column(md.top_p, len(ids)), column(md.top_k, len(ids)))
        return output


class SpeculativeSampler(paddle.nn.Layer):
    """Without the reasoning constraint, the naive method and the logprobs' options."""

    def __init__(self, fd_config):
        super().__init__()
        self.forward = self.forward_cuda
        config = fd_config.speculative_config
        self.logprobs_mode = fd_config.model_config.logprobs_mode
        self.spec_method, self.verify_strategy = config.method, config.verify_strategy
        self.speculative_max_candidate_len = config.max_candidate_len
        self.speculative_benchmark_mode = config.benchmark_mode
        self.enf_gen_phase_tag = config.enf_gen_phase_tag
        self.config_accept_all = config.accept_policy == "accept_all"
        self.config_reject_all = config.accept_policy == "reject_all"

    def forward_cuda(
        self,
        logits,
        sampling_metadata,
        max_model_len,
        share_inputs,
        token_num_output_cpu,
        increment_value,
        accept_all_drafts=False,
        reject_all_drafts=False,
        real_bsz=0,
    ):
        md, shared = sampling_metadata, share_inputs
        lengths, starts = shared["seq_lens_this_time"], shared["cu_seqlens_q_output"]
        row_map = shared["batch_id_per_token_output"]
        apply_speculative_penalty_multi_scores(
            *(md.token_ids_all, md.prompt_lens, logits, *_edits(md), md.step_idx, md.min_dec_lens),
            *(md.eos_token_ids, lengths, row_map, starts, max_model_len),
        )
        probs = make(softmax(read(logits)), "float32")
        targets = scores = candidates = lens = None
        if self.verify_strategy is VerifyStrategy.TARGET_MATCH:
            top_p, top_k, seeds = gpu.build_sampling_params(
                md.top_p, md.top_k, md.seed, lengths, starts, token_num_output_cpu, increment_value
            )
            _, targets = top_k_top_p_sampling(probs, top_p, top_k, md.top_k_list, topp_seed=seeds)
        elif self.verify_strategy is VerifyStrategy.GREEDY:
            targets = make(read(probs).argmax(1), "int64")
        else:
            scores, candidates, lens = gpu.top_p_candidates(
                probs, md.top_p, row_map, self.speculative_max_candidate_len, max_model_len
            )
        gpu.verify_draft_tokens(
            *(shared["accept_tokens"], shared["accept_num"], shared["draft_tokens"], targets),
            *(candidates, scores, lens, md.top_p, shared["stop_flags"], shared["seq_lens_encoder"]),
            *(lengths, md.eos_token_ids, shared["is_block_step"], starts),
            *(shared["reasoning_status"], shared["max_dec_len"], shared["step_idx"]),
            *(max_model_len, 2, self.verify_strategy.value),
            self.config_reject_all or reject_all_drafts or self.speculative_benchmark_mode,
            self.config_accept_all or accept_all_drafts,
        )
        output = SamplerOutput(
            sampled_token_ids=shared["accept_tokens"],
            logprobs_tensors=None,
            token_num_per_batch=shared["accept_num"],
            logits=logits,
        )
        counts = column(shared["accept_num"], len(lengths))
        owners, places = np.nonzero(np.arange(shared["accept_tokens"].shape[1]) < counts[:, None])
        rows = read(logits)[column(starts)[owners] + places]
        if md.max_num_logprobs is not None:
            tokens = read(shared["accept_tokens"])[owners, places]
            output.logprobs_tensors = _table(_log_softmax(rows), md.max_num_logprobs, tokens)
            output.cu_batch_token_offset = make(np.cumsum([0, *counts]), "int32", paddle.CPUPlace())
        if md.keep_sampling_mask:
            _add_mask(output, softmax(rows), column(md.top_p)[owners], column(md.top_k)[owners])
        return output


class MTPSampler(paddle.nn.Layer):
    """Without logprobs."""

    def __init__(self, fd_config):
        super().__init__()
        self.forward = self.forward_cuda
        self.enable_draft_logprob = fd_config.speculative_config.enable_draft_logprob

    def forward_cuda(self, logits, sampling_metadata, max_model_len, share_inputs):
        counts = share_inputs["batch_token_num"][: len(share_inputs["seq_lens_this_time"])]
        output = SamplerOutput(None, None, counts, share_inputs["cu_batch_token_offset"])
        return make(read(logits).argmax(1), "int64"), output
