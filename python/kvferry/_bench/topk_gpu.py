"""The GPU tables of the `topk` suite. Needs PyTorch. Function names become table titles."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import geometric_mean, median
from typing import Any

import torch

from .._domains import Domains
from .._errors import Error
from .._topk import topk
from . import scores
from .graphs import GraphTimer
from .optional_peers import leaving_out_if_broken
from .results import Result, ShowProgress
from .topk_peers import Batch, installed_peers, is_exact

_ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024)
_WIDTHS = (4096, 16384, 32768, 65536, 131072, 262144)
_SHAPES = list(product(_ROWS, _WIDTHS))
_KS = (512, 2048)


def _name(rows: int, width: int, k: int) -> str:
    return f"{rows} x {width:,}, k={k}"


def _exact_seconds(timer: GraphTimer, inputs: Any, k: int, deterministic: bool = False) -> float:
    select = partial(topk, k=k, deterministic=deterministic)
    if not is_exact(inputs[0], select(inputs[0])):
        raise Error(
            f"kv.topk has selected wrongly from {_name(inputs.shape[1], inputs.shape[2], k)}"
        )
    return timer.seconds(select, inputs)


def against_peers(timer: GraphTimer, inputs: Any, k: int, floor: float) -> Result:
    """A peer that is not exact is named, and still competes."""
    _, rows, width = inputs.shape
    peers: dict[str, float] = {}
    inexact = set()
    for name, kernels in installed_peers().items():
        with leaving_out_if_broken(name):
            selects = list(kernels(Batch.of_full_rows(rows, width, k)))
            if not all(is_exact(inputs[0], select(inputs[0])) for select in selects):
                inexact.add(name)
            peers[name] = min(timer.seconds(select, inputs) for select in selects)
    times = {"floor": floor, "deterministic": _exact_seconds(timer, inputs, k, deterministic=True)}
    details: dict[str, float | str] = {f"{n} seconds": t for n, t in (times | peers).items()}
    details["not exact"] = ", ".join(sorted(inexact))
    fastest = min(peers, key=peers.__getitem__)
    seconds = _exact_seconds(timer, inputs, k)
    return Result(
        _name(rows, width, k), inputs[0].nbytes, seconds, fastest, peers[fastest], details
    )


def _summaries(results: list[Result]) -> Iterator[Result]:
    worst = max(results, key=lambda result: result.time_ratio or 0)
    yield replace(worst, case=f"worst: {worst.case}")
    details: dict[str, float | str] = {
        key: geometric_mean(float(result.details[key]) for result in results)
        for key in worst.details
        if key.endswith("seconds") and all(key in result.details for result in results)
    }
    details["not exact"] = f"in {sum(bool(r.details['not exact']) for r in results)} cells"
    yield Result(
        "geometric mean",
        round(geometric_mean(result.bytes for result in results)),
        geometric_mean(result.seconds for result in results),
        "fastest peer",
        geometric_mean(result.baseline_seconds or 1 for result in results),
        details,
    )


def cells(timer: GraphTimer, progress: ShowProgress) -> Iterator[Result]:
    """Every shape and k on normal scores, against the fastest other library."""
    results = []
    for rows, width in _SHAPES:
        progress(f"topk: {rows} x {width:,}")
        inputs = scores.normal(timer.inputs(rows, width))
        floor = timer.floor_seconds(inputs)
        results += [against_peers(timer, inputs, k, floor) for k in _KS]
    yield from (*results, *_summaries(results))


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
        floor = timer.floor_seconds([each.view(-1)[:counted] for each in filled])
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
