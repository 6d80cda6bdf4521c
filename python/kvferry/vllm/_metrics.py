"""Adapts the connector's metric samples to vLLM's log and its /metrics endpoint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._engine.metrics import (
    METRICS,
    SampleData,
    bind_series,
    kind_of,
    merge_samples,
)


@dataclass
class Samples(KVConnectorStats):
    def aggregate(self, other: KVConnectorStats) -> Samples:
        merge_samples(self.data, other.data)
        return self

    def reduce(self) -> dict[str, float]:
        return {
            series: round(value, 4)
            for series, value in self.data.items()
            if kind_of(series) == "counter" and value
        }

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labels, engines)
        classes = (self._counter_cls, self._gauge_cls, self._histogram_cls)
        self._update = bind_series("vllm", METRICS, classes, labels, engines)

    def observe(self, transfer_stats_data: SampleData, engine_idx: int = 0) -> None:
        for series, sample in transfer_stats_data.items():
            for value in sample if kind_of(series) == "histogram" else [sample]:
                self._update[engine_idx, series](value)
