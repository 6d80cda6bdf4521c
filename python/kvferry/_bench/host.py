"""The `host` suite: copies between host and GPU, by fragment size. It ignores `--model`."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median

from .. import _baselines
from .._cli import console
from .._policy import CopyPolicy
from .fragments import Fragments, HostAndGpuMemory
from .results import BenchSetup, Result, ShowProgress, Table, Tables
from .timing import wall_seconds

_SIZES = (256, 656, *(kib << 10 for kib in (1, 4, 16, 32, 64, 128, 256, 1024, 4096, 16384, 65536)))
# DMA takes microseconds per fragment, so it is timed on at most this many fragments.
_MAX_DMA_FRAGMENTS = 4096
# DMA takes no SM from the model, so prefer it once it reaches this share of the kernel's speed.
_MIN_DMA_SPEED_RATIO = 0.97


def _measure(fragments: Fragments) -> Result:
    memory, count = fragments.memory, fragments.count
    stats = fragments.copy(wait=True)
    fragments.check()
    plain = _baselines.HostFragments(
        fragments.sources, fragments.destinations, fragments.size, memory.stream
    )
    few = min(count, _MAX_DMA_FRAGMENTS)
    timers: dict[str, Callable[[], float]] = {
        "own": partial(memory.seconds, fragments.copy, 4),
        "our kernel": partial(
            memory.seconds, partial(fragments.copy, CopyPolicy(method="kernel")), 4
        ),
        "gather kernel": partial(memory.seconds, plain.kernel, 4),
        "batch": lambda: memory.seconds(partial(plain.batch, few), 4) * count / few,
        "a call each": lambda: memory.seconds(partial(plain.one_call_each, few), 1) * count / few,
        "alone": partial(wall_seconds, partial(fragments.copy, wait=True), "cuda"),
    }
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(3)]
    times = {name: median(each[name] for each in rounds) for name in timers}
    own = times.pop("own")
    best = min(("gather kernel", "batch", "a call each"), key=times.__getitem__)
    speeds = {f"{name} GB/s": stats.bytes / seconds / 1e9 for name, seconds in times.items()}
    details: dict[str, float | str] = {"method": stats.method, **speeds}
    return Result(console.size(fragments.size), stats.bytes, own, best, times[best], details)


def _crossover(results: list[Result]) -> int:
    """The smallest fragment size from which DMA is fast enough at every larger size."""
    found = 2 * _SIZES[-1]
    for size, result in zip(reversed(_SIZES), reversed(results), strict=True):
        dma, kernel = (float(result.details[f"{name} GB/s"]) for name in ("batch", "our kernel"))
        if dma < _MIN_DMA_SPEED_RATIO * kernel:
            break
        found = size
    return found


def _policy(tables: Tables) -> Iterator[Result]:
    for name, results in zip(
        ("dma_bytes_to_gpu", "dma_bytes_to_host"), tables.values(), strict=True
    ):
        size = _crossover(results)
        batch = float(results[_SIZES.index(min(size, _SIZES[-1]))].details["batch GB/s"])
        details: dict[str, int | float | str] = {"default bytes": getattr(CopyPolicy(), name)}
        yield Result(f"{name}={size}", size, size / batch / 1e9, details=details)


def host_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.device != "cuda":
        console.note("host: left out; it needs a GPU")
        return
    memory = HostAndGpuMemory()
    tables: Tables = {}
    for name, to_gpu in (("host to GPU", True), ("host from GPU", False)):
        progress(name)
        tables[name] = [_measure(Fragments(memory, size, to_gpu)) for size in _SIZES]
        yield name, tables[name]
    yield "host policy for this machine", list(_policy(tables))
    if find_spec("torch") is None:
        console.note("host: matrix products are left out; they need torch")
        return
    from .interference import interference_results

    progress("host: beside matrix products")
    fragments = Fragments(memory, 1 << 20, True)
    yield "host beside matrix products", list(interference_results(fragments))
