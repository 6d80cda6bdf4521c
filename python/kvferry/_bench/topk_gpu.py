"""The GPU tables of the `topk` suite. Needs PyTorch. Function names become table titles."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

import torch

from .. import _baselines
from .._domains import Domains
from .._topk import topk
from . import scores
from .graphs import GraphTimer, read_floor
from .results import Result, ShowProgress

_SHAPES = list(product((1, 8, 64, 256, 1024), (4096, 16384, 65536, 262144)))
_KS = (512, 2048)


def _name(rows: int, width: int, k: int) -> str:
    return f"{rows} x {width:,}, k={k}"


def _without_overlap(each: Any, k: int) -> None:
    rows, width = each.shape
    out, stream = each.new_empty((rows, k), dtype=torch.int32), torch.cuda.current_stream()
    _baselines.topk_without_overlap(
        each.data_ptr(), rows, width, k, out.data_ptr(), stream.cuda_stream
    )


def _peer_seconds(timer: GraphTimer, inputs: Any, k: int) -> dict[str, float]:
    times = {"torch.topk": timer.seconds(partial(torch.topk, k=k, sorted=False), inputs)}
    if find_spec("flashinfer") is None:
        return times
    # FlashInfer's call for sparse attention, which returns only indices.
    offsets = torch.zeros(inputs.shape[1], dtype=torch.int32, device="cuda")
    lengths = torch.full_like(offsets, inputs.shape[2])
    transform = import_module("flashinfer").top_k_ragged_transform

    def seconds(algorithm: str, deterministic: bool = False) -> float:
        with patch.dict(os.environ, {"FLASHINFER_TOPK_ALGO": algorithm} if algorithm else {}):
            return timer.seconds(
                lambda each: transform(each, offsets, lengths, k, deterministic=deterministic),
                inputs,
            )

    # FlashInfer's choice of algorithm is tuned for another GPU, so report the best of them.
    times["FlashInfer"] = min(map(seconds, ("", "cub", "filtered", "multi_cta")))
    times["FlashInfer deterministic"] = seconds("", deterministic=True)
    return times


def _means(results: list[Result]) -> Result:
    first = results[0]
    return Result(
        "geometric mean",
        round(geometric_mean(r.bytes for r in results)),
        geometric_mean(r.seconds for r in results),
        first.baseline,
        geometric_mean(r.baseline_seconds or 1 for r in results),
        {key: geometric_mean(float(r.details[key]) for r in results) for key in first.details},
    )


def cells(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """Every shape and k on normal scores, against a read-only kernel and other libraries."""
    results = []
    for rows, width in _SHAPES:
        progress(f"topk: {rows} x {width:,}")
        inputs = scores.normal(timer.inputs(rows, width))
        floor = timer.seconds(read_floor, inputs)
        for k in _KS:
            own = partial(topk, k=k)
            others = {"deterministic": timer.seconds(partial(own, deterministic=True), inputs)}
            others["no overlap"] = timer.seconds(partial(_without_overlap, k=k), inputs)
            others |= _peer_seconds(timer, inputs, k)
            times = {f"{name} seconds": seconds for name, seconds in others.items()}
            seconds, name = timer.seconds(own, inputs), _name(rows, width, k)
            results.append(Result(name, inputs[0].nbytes, seconds, "floor", floor, dict(times)))
    yield from (*results, _means(results))


def inputs(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """For each score distribution: the geometric mean over all shapes, and the worst shape."""
    normal: dict[str, float] = {}
    size = round(geometric_mean(4 * rows * width for rows, width in _SHAPES))
    kinds = {"normal": scores.normal, "like an indexer's": scores.indexer} | scores.HARD_CASES
    for kind, fill in kinds.items():
        progress(f"topk: scores {kind}")
        times, ordered = {}, []
        for rows, width in _SHAPES:
            filled = fill(timer.inputs(rows, width))
            for k in _KS:
                times[_name(rows, width, k)] = timer.seconds(partial(topk, k=k), filled)
                ordered.append(timer.seconds(partial(topk, k=k, deterministic=True), filled))
        normal = normal or times
        ratio, cell = max((seconds / normal[name], name) for name, seconds in times.items())
        means = geometric_mean(times.values()), geometric_mean(normal.values())
        slower = geometric_mean(ordered) / means[0]
        details: dict[str, float | str] = {
            "worst": ratio,
            "at": cell,
            "deterministic over default": slower,
        }
        yield Result(kind, size, means[0], "normal", means[1], dict(details))


def uses(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """Ragged lengths, prefill and bf16, against a kernel that reads only the valid scores."""
    progress("topk: ragged lengths, prefill and bf16")
    random = torch.Generator().manual_seed(0)

    def result(name: str, filled: Any, counted: int, **options: Any) -> Result:
        floor = timer.seconds(lambda each: read_floor(each.view(-1)[:counted]), filled)
        seconds = timer.seconds(partial(topk, k=2048, **options), filled)
        return Result(name, counted * filled.itemsize, seconds, "floor", floor)

    for rows, longest in product((8, 64, 256), (8192, 65536)):
        lengths = torch.randint(longest // 8, longest, (rows,), generator=random).int()
        name = f"{rows} x 262,144, lengths {longest // 8:,} to {longest:,}"
        filled = scores.normal(timer.inputs(rows, 262144))
        yield result(name, filled, int(lengths.sum()), lengths=lengths.cuda())
    for width in (8192, 65536):
        ends = torch.arange(width - 4095, width + 1, dtype=torch.int32, device="cuda")
        name = f"prefill, the last 4,096 of {width:,} tokens"
        filled = scores.normal(timer.inputs(4096, width))
        yield result(name, filled, int(ends.sum()), starts=torch.zeros_like(ends), ends=ends)
    for rows, width in ((8, 65536), (64, 65536), (256, 16384), (1024, 262144)):
        filled = scores.normal(timer.inputs(rows, width, torch.bfloat16))
        yield result(f"{rows} x {width:,}, bf16", filled, rows * width)


def eager(_: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """The CPU time of an eager call, while the GPU keeps up."""
    progress("topk: eager calls")
    row = torch.randn(1, 4096, device="cuda")
    lengths, out = torch.tensor([4000], device="cuda"), topk(row, 512)

    def seconds(call: Callable[[], object]) -> float:
        times = []
        for _ in range(21):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            times.append((time.perf_counter() - start) / 200)
        return median(times)

    other = seconds(lambda: torch.neg(row))
    for name, call in {
        "topk(scores, k)": lambda: topk(row, 512),
        "with lengths": lambda: topk(row, 512, lengths=lengths),
        "with lengths and out": lambda: topk(row, 512, lengths=lengths, out=out),
    }.items():
        yield Result(name, row.nbytes, seconds(call), "torch.neg", other)


def domains(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """Two strict partitions, and two balanced ones, against the whole GPU."""
    progress("topk: domains")
    choices = (None, Domains(min_scores=0), Domains(balanced=True, min_scores=0))
    shapes = ((8, 65536), (64, 65536), (256, 65536), (256, 262144), (1024, 262144))
    for (rows, width), produced in product(shapes, (False, True)):

        def call(each: Any, partitions: Domains | None, produced: bool = produced) -> None:
            topk(each.neg_() if produced else each, 2048, domains=partitions)

        filled = scores.normal(timer.inputs(rows, width))
        whole, strict, balanced = (
            timer.seconds(partial(call, partitions=partitions), filled) for partitions in choices
        )
        name = f"{rows} x {width:,}, strict" + (", with its producer" if produced else "")
        details = {"balanced over whole": balanced / whole}
        yield Result(name, filled[0].nbytes, strict, "whole", whole, dict(details))
