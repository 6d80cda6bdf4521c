"""Defines a connector's metrics, and collects samples for the engine's /metrics endpoint."""

from __future__ import annotations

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
        ("signature", "identity", "prompt"),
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
