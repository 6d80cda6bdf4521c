"""The `copy` and `planning` suites, which need only one process."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from .. import _baselines
from .._cli.cluster import Scenario, require_host_memory
from .._cli.geometry import RankGeometry
from .._cli.rank import SyntheticRank
from .._copy import copy, plan
from .results import BenchSetup, Result, ShowProgress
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


def elected_sources(scenario: Scenario) -> list[RankGeometry]:
    """The prefill ranks that the first decode rank reads from."""
    spans = [SyntheticRank(source, None).span for source in scenario.sources]
    shares = plan(spans, SyntheticRank(scenario.destinations[0], None).span).source_bytes
    return [source for source, share in zip(scenario.sources, shares, strict=True) if share]


def _measure_copy(scenario: Scenario, device: str) -> Result:
    geometries = elected_sources(scenario)
    require_host_memory([*geometries, *[scenario.destinations[0]] * 3], device)
    sources = [SyntheticRank(geometry, device) for geometry in geometries]
    destination = SyntheticRank(scenario.destinations[0], device)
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
    return Result(
        scenario.name, destination.span.bytes, seconds, "plain copy", baseline, dict(details)
    )


def copy_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    for scenario in setup.scenarios(*_CASES):
        progress(f"copy: {scenario.name}")
        yield _measure_copy(scenario, setup.device)


def planning_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    progress("planning")
    for scenario in setup.scenarios(*_CASES):
        sources = [SyntheticRank(source, None).span for source in scenario.sources]
        destination = SyntheticRank(scenario.destinations[0], None).span
        natives = [source._native for source in sources]
        seconds = median(
            _baselines.planning_seconds(natives, destination._native) for _ in range(201)
        )
        size = plan(sources, destination).plan_bytes
        yield Result(scenario.name, destination.bytes, seconds, details={"plan bytes": size})
