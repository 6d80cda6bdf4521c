"""The `sparse` suite, and its hit rates, which need no GPU. It ignores `--model`."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np

from .._cli import console
from .._hot_cache import HotCache
from .._topk import topk
from .results import BenchSetup, Result, ShowProgress, Table
from .sparse_shapes import BLOCK_TOKENS, PERSISTENT_SHARE, ROW_BYTES, SLOTS, TOKENS, K, latents

_STEPS = 100


def _selections(correlation: float) -> list[Any]:
    """Each step's top-k indices, for scores with a persistent part and a drifting part."""
    random = np.random.default_rng(0)
    persistent, drifting = random.standard_normal((2, 1, TOKENS), "f4")
    selections = []
    for _ in range(_STEPS):
        drifting *= correlation
        drifting += (1 - correlation**2) ** 0.5 * random.standard_normal(TOKENS, "f4")
        selections.append(
            topk(PERSISTENT_SHARE**0.5 * persistent + (1 - PERSISTENT_SHARE) ** 0.5 * drifting, K)
        )
    return selections


def _exact_hit_rate(selections: list[list[int]]) -> float:
    """The hit rate of exact LRU. In each step, hits are touched before misses evict any row."""
    present: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for rows in selections:
        hits += sum(row in present for row in rows)
        for row in sorted(rows, key=lambda row: row not in present):
            present[row] = None
            present.move_to_end(row)
        while len(present) > SLOTS:
            present.popitem(last=False)
    return hits / (K * len(selections))


def _hit_rates(
    host: Any, to_device: Callable[[Any], Any], progress: ShowProgress
) -> Iterator[Result]:
    progress("sparse: hit rates")
    blocks = TOKENS // BLOCK_TOKENS
    batch = {
        "lengths": to_device(np.array([TOKENS])),
        "block_table": to_device(np.arange(blocks)[None]),
    }
    for correlation in (0.05, 0.8, 0.88, 0.95, 0.99):
        selections = _selections(correlation)
        slots = to_device(np.zeros((1, SLOTS, ROW_BYTES), np.uint8))
        hot = HotCache(latents([host]), latents([slots]), slots=SLOTS, k=K)
        placed = [to_device(indices) for indices in selections]
        start = time.perf_counter()
        for indices in placed:
            hot.fetch(0, indices, **batch)
        stats = hot.stats()
        seconds = (time.perf_counter() - start) / _STEPS
        rows = [indices[0].tolist() for indices in selections]
        overlap = np.mean([len(set(a) & set(b)) / K for a, b in pairwise(rows)])
        details: dict[str, int | float | str] = {
            "% hits": 100 * stats.hit_rate,
            "% by exact LRU": 100 * _exact_hit_rate(rows),
            "context, times its memory": TOKENS
            * ROW_BYTES
            / (slots.nbytes + stats.bookkeeping_bytes),
        }
        size = stats.misses * ROW_BYTES // _STEPS
        yield Result(f"{overlap:.0%} of rows selected again", size, seconds, details=details)


def sparse_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.device == "cuda" and find_spec("torch") is not None:
        from . import sparse_gpu as gpu

        bench = gpu.SparseBench()
        yield "sparse", list(bench.fetches(progress))
        yield "sparse step", list(bench.steps(progress))
        yield "sparse hits", list(_hit_rates(bench.arrays[0], gpu.to_device, progress))
        return
    console.note("sparse: only hit rates; the other tables need a GPU and torch")
    host = np.ones((TOKENS // BLOCK_TOKENS, BLOCK_TOKENS, ROW_BYTES), np.uint8)
    yield "sparse hits", list(_hit_rates(host, np.asarray, progress))
