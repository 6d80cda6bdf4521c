"""Defines a connector's metrics, and collects samples for the engine's /metrics endpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._store_stats import StoreStats

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_MOVES = ("send", "receive", "put", "restore")
_LANES = ("direct", "shared_memory", "tcp", "ucx", "nixl", "mixed")
# The other fields of StoreStats describe one client, or repeat what the engine counts itself.
_STORE_WIDE_STATS = (
    "pages",
    "host_bytes",
    "host_bytes_in_use",
    "disk_bytes",
    "disk_bytes_in_use",
    "evicted_pages",
    "dropped_pages",
    "corrupt_parts",
    "disk_errors",
    "unsaved_pages",
    "late_lookups",
)


@dataclass(frozen=True)
class Metric:
    kind: Literal["counter", "gauge", "histogram"]
    meaning: str
    label: str = ""
    values: tuple[str, ...] = ("",)


STORE_METRICS = {
    f"store_{field.name}": Metric(field.metadata["kind"], field.metadata["help"])
    for field in fields(StoreStats)
    if field.name in _STORE_WIDE_STATS
}
METRICS = {
    "moves": Metric("counter", "Moves that have ended, counted on each rank.", "move", _MOVES),
    "failures": Metric("counter", "Moves that failed or were cancelled.", "move", _MOVES),
    "bytes": Metric("counter", "Bytes moved.", "move", _MOVES),
    "packed_bytes": Metric("counter", "Those that moved in 12 bits a value.", "move", _MOVES),
    "lane_bytes": Metric(
        "counter", "Bytes received, by the lane that carried them.", "lane", _LANES
    ),
    "seconds": Metric(
        "counter", "Time spent moving, without waiting for the peer.", "move", _MOVES
    ),
    "latency_seconds": Metric(
        "histogram", "From start to success, waiting included.", "move", (*_MOVES, "lookup")
    ),
    "offer_blocks": Metric("gauge", "Blocks that offers hold."),
    "offer_blocks_limit": Metric("gauge", "The most blocks that offers may hold."),
    "offers_made": Metric("counter", "Prompts that this engine has offered."),
    "offers_expired": Metric("counter", "Offers whose lease ran out."),
    "offers_withheld": Metric(
        "counter", "Prompts that were computed but not offered.", "reason", ("size", "identity")
    ),
    "offers_refused": Metric(
        "counter",
        "Offers that this engine did not take.",
        "reason",
        ("signature", "identity", "prompt", "announcement"),
    ),
    "restores_overlapped": Metric(
        "counter", "Restores whose request went on before they had ended, counted on each rank."
    ),
    "lookup_timeouts": Metric("counter", "Lookups that the store did not answer in time."),
    "store_up": Metric("gauge", "1 while the store answers."),
    **STORE_METRICS,
}

SampleData = dict[str, Any]
"""By `series_name`: a counter's increase, a gauge's value, or a histogram's list of values."""


def series_name(metric: str, label_value: str = "") -> str:
    return f"{metric}/{label_value}" if label_value else metric


def kind_of(series: str) -> str:
    return METRICS[series.partition("/")[0]].kind


def merge_samples(into: SampleData, later: SampleData) -> None:
    for series, value in later.items():
        kind = kind_of(series)
        if kind == "histogram":
            into.setdefault(series, []).extend(value)
        else:
            into[series] = value if kind == "gauge" else into.get(series, 0) + value


def bind_series(
    engine_name: str,
    metrics: Mapping[str, Metric],
    classes: tuple[Any, Any, Any],
    labels: Sequence[str],
    engines: Mapping[int, Iterable[object]],
) -> dict[tuple[int, str], Callable[[float], None]]:
    """Registers `metrics`, and returns what adds a sample, by engine and `series_name`.

    `classes` are Prometheus's counter, gauge and histogram. `engines` gives the `labels`' values.
    """
    kinds: dict[str, tuple[Any, dict[str, Any], str]] = {
        "counter": (classes[0], {}, "inc"),
        "gauge": (classes[1], {"multiprocess_mode": "mostrecent"}, "set"),
        "histogram": (classes[2], {"buckets": LATENCY_BUCKETS}, "observe"),
    }
    update = {}
    for name, metric in metrics.items():
        make, arguments, method = kinds[metric.kind]
        family = make(
            name=f"{engine_name}:kvferry_{name}",
            documentation=metric.meaning,
            labelnames=[*labels, metric.label] if metric.label else labels,
            **arguments,
        )
        for engine, own in engines.items():
            for value in metric.values:
                series = family.labels(*own, value) if value else family.labels(*own)
                update[engine, series_name(name, value)] = getattr(series, method)
    return update


class MetricsRecorder:
    """Accumulates samples until the engine's next step takes them."""

    def __init__(self) -> None:
        self._samples: SampleData = {}
        self._gauges: dict[str, float] = {}

    def count(self, metric: str, label_value: str = "", amount: float = 1) -> None:
        merge_samples(self._samples, {series_name(metric, label_value): amount})

    def observe(self, metric: str, label_value: str, value: float) -> None:
        merge_samples(self._samples, {series_name(metric, label_value): [value]})

    def set(self, gauge: str, value: float) -> None:
        if self._gauges.get(gauge) != value:
            self._gauges[gauge] = self._samples[gauge] = value

    def take(self) -> SampleData:
        samples, self._samples = self._samples, {}
        return samples
