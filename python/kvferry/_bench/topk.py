"""The `topk` suite, and its CPU table. It ignores `--model`."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from .._cli import console
from .._topk import topk
from .optional_peers import leaving_out_if_broken
from .results import BenchSetup, Result, ShowProgress, Table
from .timing import medians, wall_seconds

_CPU_WIDTH = 65536


def _on_cpu(progress: ShowProgress) -> Iterator[Result]:
    progress("topk: on the CPU")
    for rows in (1, 64):
        # Use different rows for each call, or the branch predictor would learn them.
        batches = np.random.default_rng(0).standard_normal((256 // rows, rows, _CPU_WIDTH), "f4")
        for k in (512, 2048):
            calls = (partial(topk, k=k), partial(np.argpartition, kth=_CPU_WIDTH - k))
            works = [
                partial(lambda call, each: deque(map(call, each), 0), c, batches) for c in calls
            ]
            own, numpy = (t / len(batches) for t in medians(wall_seconds, works, "cpu"))
            name = f"{rows} x {_CPU_WIDTH:,}, k={k}" + (", on all threads" if rows > 1 else "")
            yield Result(name, batches[0].nbytes, own, "numpy.argpartition", numpy)


def _gpu_tables(progress: ShowProgress) -> Iterator[Table]:
    from . import topk_gpu as gpu
    from .graphs import GraphTimer
    from .indexer_gpu import indexer_table

    timer = GraphTimer()
    yield "topk", list(gpu.cells(timer, progress))
    for table in (gpu.inputs, gpu.uses, gpu.eager, gpu.domains):
        yield f"topk {table.__name__}", list(table(timer, progress))
    if find_spec("vllm") is not None:
        with leaving_out_if_broken("vLLM's indexer"):
            yield "topk indexer", list(indexer_table(timer, progress))


def topk_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.device == "cuda":
        if find_spec("torch") is None:
            console.note("topk: the GPU is left out; its benchmarks need torch")
        else:
            yield from _gpu_tables(progress)
    yield "topk cpu", list(_on_cpu(progress))
