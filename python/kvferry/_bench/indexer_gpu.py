"""The `topk indexer` table: a top-k behind vLLM's indexer kernel, in DeepSeek V3.2's shape."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch

from .._errors import Error
from .._topk import topk
from .graphs import GraphTimer
from .results import Result, ShowProgress
from .sparse_shapes import BLOCK_TOKENS, REQUESTS, TOKENS, K
from .topk_peers import Batch, is_exact, select_in_vllm, vllm_selector

_HEADS, _DIM = 64, 128
_LAYERS = range(8)  # Each has keys of its own, so that none are still in the L2 cache.
_PREFILL_ROWS = 1024  # vLLM computes at most 512 MiB of scores at a time.

Indexer = Callable[[int], Any]
"""Computes a layer's scores."""


def _random_fp8(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn)


def _paged_keys(blocks: int) -> Any:
    """A block has all of its tokens' keys, and then a float32 scale for each."""
    keys = _random_fp8(blocks, BLOCK_TOKENS * _DIM).view(torch.uint8)
    scales = torch.rand(blocks, BLOCK_TOKENS, device="cuda").add_(0.5).view(torch.uint8)
    return torch.cat([keys, scales], 1).view(blocks, BLOCK_TOKENS, 1, -1)


def _decode_indexer(kernels: Any, batch: Batch) -> Indexer:
    requests, lengths = len(batch.lengths), batch.lengths[:, None]
    blocks = requests * TOKENS // BLOCK_TOKENS
    caches = [_paged_keys(blocks) for _ in _LAYERS]
    table = torch.randperm(blocks, device="cuda").int().view(requests, -1)
    queries = _random_fp8(requests, 1, _HEADS, _DIM), None
    weights = torch.randn(requests, _HEADS, device="cuda")
    schedule = kernels.get_paged_mqa_logits_metadata(lengths, BLOCK_TOKENS, kernels.get_num_sms())
    return lambda layer: kernels.fp8_fp4_paged_mqa_logits(
        queries, caches[layer], weights, lengths, table, schedule, TOKENS
    )


def _prefill_indexer(kernels: Any, batch: Batch) -> Indexer:
    keys = _random_fp8(TOKENS, _DIM), torch.rand(TOKENS, device="cuda").add_(0.5)
    queries = _random_fp8(_PREFILL_ROWS, _HEADS, _DIM), None
    weights = torch.randn(_PREFILL_ROWS, _HEADS, device="cuda")
    starts = torch.zeros_like(batch.lengths)
    return lambda _: kernels.fp8_fp4_mqa_logits(
        queries, keys, weights, starts, batch.lengths, TOKENS
    )


def _prefill_in_vllm(batch: Batch, scores: Any) -> None:
    vllm_selector("auto").forward_prefill(scores, None, batch.lengths, batch.out, K)


def _cost_of_scores(timer: GraphTimer, rows: int) -> float:
    """One launch, and the scores' way to memory and back, which a fused kernel would not need."""
    launch = timer.floor_seconds(timer.inputs(1, 4))
    return 2 * timer.floor_seconds(timer.inputs(rows, TOKENS)) - launch


def _compare(
    timer: GraphTimer,
    name: str,
    batch: Batch,
    indexer: Indexer,
    peer: Callable[[Batch, Any], object],
) -> Result:
    own = partial(topk, k=K, lengths=batch.lengths, out=batch.out)
    scores = indexer(0)
    valid = torch.arange(TOKENS, device="cuda") < batch.lengths[:, None]
    if not is_exact(scores.masked_fill(~valid, -torch.inf), own(scores)):
        raise Error(f"kv.topk has selected wrongly from the indexer's scores for {name}")

    def with_indexer(select: Callable[[Any], object]) -> float:
        return timer.seconds(lambda layer: select(indexer(layer)), _LAYERS)

    alone, ours = timer.seconds(indexer, _LAYERS), with_indexer(own)
    theirs = with_indexer(partial(peer, batch))
    details: dict[str, float | str] = {
        "deterministic seconds": with_indexer(partial(own, deterministic=True)),
        "indexer alone seconds": alone,
        "% top-k": 100 * (1 - alone / ours),
        "% top-k in vLLM": 100 * (1 - alone / theirs),
        "most that fusing saves seconds": min(ours - alone, _cost_of_scores(timer, len(scores))),
    }
    return Result(name, scores.nbytes, ours, "vLLM", theirs, details)


def indexer_table(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    kernels = import_module("vllm.utils.deep_gemm")
    if torch.cuda.get_device_capability()[0] != 9 or not kernels.is_deep_gemm_supported():
        raise Error("it needs DeepGEMM and a Hopper GPU")
    progress("topk: behind vLLM's indexer")
    for requests in REQUESTS:
        batch = Batch.of_full_rows(requests, TOKENS, K)
        indexer, peer = _decode_indexer(kernels, batch), partial(select_in_vllm, "auto")
        yield _compare(timer, f"decode, {requests} x {TOKENS:,}", batch, indexer, peer)
    batch = Batch.of_full_rows(_PREFILL_ROWS, TOKENS, K)
    batch.lengths.copy_(torch.arange(TOKENS - _PREFILL_ROWS, TOKENS) + 1)
    name = f"prefill, the last {_PREFILL_ROWS:,} of {TOKENS:,} tokens"
    yield _compare(timer, name, batch, _prefill_indexer(kernels, batch), _prefill_in_vllm)
