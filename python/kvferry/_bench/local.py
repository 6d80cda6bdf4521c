"""The suites that need only one process."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from .. import _baselines
from .._cli.cluster import Move, require_room
from .._cli.geometry import Geometry
from .._cli.rank import Rank
from .._copy import copy, plan
from .results import Result, Setup, Step
from .timing import PlainCopy, medians, sustained_seconds, wall_seconds

_CASES = (
    ("minimax-m3", "dep2", "tep2"),
    ("minimax-m3", "dep2", "tep2,hnd"),
    ("minimax-m3", "tep2", "dep2"),
    ("minimax-m3", "tep2", "dep2,hnd"),
    ("llama-3-70b", "tp4", "tp8"),
    ("llama-3-70b", "tp4", "tp8,hnd"),
    ("deepseek-v3.2", "dep2", "tep2"),
    ("deepseek-v3.2-fp8", "dep2", "tep2"),
)


def elected_sources(move: Move) -> list[Geometry]:
    """The prefill ranks that the first decode rank reads from."""
    spans = [Rank(source, None).span for source in move.sources]
    shares = plan(spans, Rank(move.destinations[0], None).span).source_bytes
    return [source for source, share in zip(move.sources, shares, strict=True) if share]


def _measure_copy(move: Move, device: str) -> Result:
    geometries = elected_sources(move)
    require_room([*geometries, *[move.destinations[0]] * 3], device)
    sources = [Rank(geometry, device) for geometry in geometries]
    destination = Rank(move.destinations[0], device)
    for source in sources:
        source.fill()
    destination.clear()
    work = partial(copy, [source.span for source in sources], destination.span)
    plain = PlainCopy(destination.span.bytes, device)
    if device == "cuda":
        seconds, baseline = medians(sustained_seconds, [work, plain], device)
        alone, plain_alone = medians(wall_seconds, [work, plain], device)
        details = {"speed ratio of one call alone": plain_alone / alone}
    else:
        seconds, baseline, threaded = medians(
            wall_seconds, [work, plain, plain.on_all_threads], device
        )
        details = {"speed ratio to memcpy on all threads": threaded / seconds}
    destination.check()
    return Result(move.name, destination.span.bytes, seconds, "plain copy", baseline, dict(details))


def copy_suite(setup: Setup, step: Step) -> Iterator[Result]:
    for move in setup.moves(*_CASES):
        step(f"copy: {move.name}")
        yield _measure_copy(move, setup.device)


def planning_suite(setup: Setup, step: Step) -> Iterator[Result]:
    step("planning")
    for move in setup.moves(*_CASES):
        sources = [Rank(source, None).span for source in move.sources]
        destination = Rank(move.destinations[0], None).span
        natives = [source._native for source in sources]
        seconds = median(
            _baselines.planning_seconds(natives, destination._native) for _ in range(201)
        )
        size = plan(sources, destination).plan_bytes
        yield Result(move.name, destination.bytes, seconds, details={"plan bytes": size})
