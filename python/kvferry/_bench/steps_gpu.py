"""The engine of the `steps` suite, which runs in a process of its own. Needs vLLM and a GPU."""

import os
import sys
from collections.abc import Callable
from itertools import count
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from .graphs import GraphTimer
from .results import Result
from .sparse_shapes import REQUESTS, TOKENS, K
from .topk_gpu import against_peers

_PREFILL_TOKENS = 2048
_DECODE_STEPS = 16

Profile = tuple[list[tuple[str, float, float]], int]
"""Each kernel's name, start and stop in seconds; and the number of steps."""


def _profile(step: Callable[[], object], steps: int) -> Profile:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    kernels = [
        (event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
        for event in profiler.events()
        if event.device_type.name == "CUDA"
    ]
    return kernels, steps


class ProfiledEngine:
    """All of its requests share a prefix, since computing each one's context would take minutes."""

    def __init__(self, folder: str, topk_mode: str) -> None:
        os.environ |= {
            "KVFERRY_TOPK": topk_mode,
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
        }
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM would log between the tables.
        from vllm import LLM

        arguments: dict[str, Any] = {
            "skip_tokenizer_init": True,
            "max_num_seqs": max(REQUESTS),
            "max_num_batched_tokens": _PREFILL_TOKENS,
            "kv_cache_memory_bytes": 2 << 30,
            "gpu_memory_utilization": 0.05,
            "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        }
        self._engine = LLM(folder, **arguments).llm_engine
        self._random, self._names = np.random.default_rng(0), map(str, count())
        self._prefix = self._tokens(TOKENS)
        self._prefill()

    def profile_steps(self) -> dict[str, Profile]:
        profiles = {
            f"decode, {requests} x {TOKENS:,}": self._decode(requests) for requests in REQUESTS
        }
        self._prefill()
        return profiles | {
            f"prefill, {_PREFILL_TOKENS:,} after {TOKENS:,}": _profile(self._prefill, 1)
        }

    def select_from_own_scores(self) -> list[Result]:
        """On the last layer's scores for the last tokens of a prefill."""
        from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

        select, kept = SparseIndexerTopk.forward_prefill, []

        def keep_and_select(selector: Any, scores: Any, *arguments: Any) -> None:
            kept.append(scores[-max(REQUESTS) :, :TOKENS].float().clone())
            select(selector, scores, *arguments)

        with patch.object(SparseIndexerTopk, "forward_prefill", keep_and_select):
            self._prefill()
        timer, results = GraphTimer(), []
        scores = next(each for each in reversed(kept) if len(each) == max(REQUESTS))
        for rows in REQUESTS:
            inputs = timer.inputs(rows, TOKENS)
            for call, each in enumerate(inputs):
                each.copy_(scores.roll(call, 0)[:rows])
            results.append(against_peers(timer, inputs, K, timer.floor_seconds(inputs)))
        return results

    def _tokens(self, length: int) -> list[int]:
        vocabulary = self._engine.model_config.get_vocab_size()
        tokens: list[int] = self._random.integers(2, vocabulary, length).tolist()
        return tokens

    def _submit(self, own_tokens: int, new_tokens: int) -> str:
        from vllm import SamplingParams

        name, prompt = next(self._names), self._prefix + self._tokens(own_tokens)
        sampling = SamplingParams(
            max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False
        )
        self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return name

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def _prefill(self) -> None:
        self._submit(_PREFILL_TOKENS, 1)
        self._finish()

    def _decode(self, requests: int) -> Profile:
        prefilling = {self._submit(8, 8 * _DECODE_STEPS) for _ in range(requests)}
        while prefilling:
            prefilling -= {output.request_id for output in self._engine.step()}
        profile = _profile(self._engine.step, _DECODE_STEPS)
        self._finish()
        return profile
