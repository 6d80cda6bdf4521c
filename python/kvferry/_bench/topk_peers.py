"""Other libraries' exact top-k kernels for the GPU, each called as its engine calls it."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from .optional_peers import broken_peers

Select = Callable[[Any], Any]
"""Takes scores of shape [rows, width], and returns indices of shape [rows, k]."""


class Batch(NamedTuple):
    """What an engine has at hand before it selects."""

    width: int
    k: int
    lengths: Any
    out: Any

    @classmethod
    def of_full_rows(cls, rows: int, width: int, k: int) -> "Batch":
        lengths = torch.full((rows,), width, dtype=torch.int32, device="cuda")
        return cls(width, k, lengths, lengths.new_empty((rows, k)))


def is_exact(scores: Any, indices: Any) -> bool:
    """Whether each row of `indices` names distinct scores, and no other score is higher."""
    ordered = indices.long().sort().values
    if ordered.min() < 0 or ordered.max() >= scores.shape[1] or (ordered.diff() == 0).any():
        return False
    picked = scores.gather(1, ordered).sort(descending=True).values
    return torch.equal(picked, scores.topk(indices.shape[1]).values)


def _sglang(batch: Batch) -> Iterator[Select]:
    kernels = import_module("sglang.kernels.ops.attention.dsv4.topk")
    plan = kernels.plan_topk_v2(batch.lengths)  # All layers of a step share it, so it is not timed.

    def select(scores: Any) -> Any:
        kernels.topk_transform_paged_v2(scores, batch.lengths, None, batch.out, 1, plan)
        return batch.out

    yield select


def _deep_select(batch: Batch) -> Iterator[Select]:
    kernels = import_module("sglang.kernels.ops.attention.deep_select")
    yield lambda scores: kernels.topk(scores, batch.k, output_idx=batch.out)[1]


@cache
def vllm_selector(backend: str) -> Any:
    workspace = import_module("vllm.v1.worker.workspace")
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("cuda"))
    return import_module("vllm.model_executor.layers.indexer_topk").SparseIndexerTopk(backend)


def select_in_vllm(backend: str, batch: Batch, scores: Any) -> Any:
    vllm_selector(backend)(scores, batch.lengths[:, None], 1, batch.out, batch.k, batch.width)
    return batch.out


def _vllm(batch: Batch) -> Iterator[Select]:
    """vLLM's default is its cooperative kernel, wherever that one can run."""
    for backend in ("auto", "persistent", "per_row"):
        yield partial(select_in_vllm, backend, batch)


def _flashinfer(batch: Batch, deterministic: bool = False) -> Iterator[Select]:
    """Its own choice of algorithm is tuned for another GPU, so this tries each."""
    transform = import_module("flashinfer").top_k_ragged_transform
    offsets = torch.zeros_like(batch.lengths)

    def select(algorithm: str, scores: Any) -> Any:
        with patch.dict(os.environ, {"FLASHINFER_TOPK_ALGO": algorithm} if algorithm else {}):
            return transform(scores, offsets, batch.lengths, batch.k, deterministic=deterministic)

    for algorithm in ("",) if deterministic else ("", "cub", "filtered", "multi_cta"):
        yield partial(select, algorithm)


def _torch(batch: Batch) -> Iterator[Select]:
    yield lambda scores: scores.topk(batch.k, sorted=False).indices


_PEERS: list[tuple[str, str, Callable[[Batch], Iterator[Select]]]] = [
    ("SGLang", "sglang", _sglang),
    ("DeepSelect", "sglang", _deep_select),
    ("vLLM", "vllm", _vllm),
    ("FlashInfer", "flashinfer", _flashinfer),
    ("FlashInfer deterministic", "flashinfer", partial(_flashinfer, deterministic=True)),
    ("torch.topk", "torch", _torch),
]


def installed_peers() -> dict[str, Callable[[Batch], Iterator[Select]]]:
    """For each peer, a function that gives all of its kernels."""
    return {
        name: kernels
        for name, package, kernels in _PEERS
        if name not in broken_peers and find_spec(package) is not None
    }
