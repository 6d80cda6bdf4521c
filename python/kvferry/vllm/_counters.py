"""What the workers have moved, for vLLM's log and its /metrics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_KINDS = ("send", "receive", "put", "restore")
_QUANTITIES = {
    "moves": "Moves that have ended, counted on each rank",
    "failures": "Those of them that failed or were cancelled",
    "bytes": "Bytes moved",
    "seconds": "Time spent moving them, without waiting for the peer",
}


@dataclass
class Counters(KVConnectorStats):
    def add(self, kind: str, size: int, seconds: float, failed: bool) -> None:
        amounts = {"moves": 1, "failures": int(failed), "bytes": size, "seconds": seconds}
        self._count({f"{kind}_{quantity}": amount for quantity, amount in amounts.items()})

    def _count(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            self.data[name] = self.data.get(name, 0) + amount

    def aggregate(self, other: Counters) -> Counters:
        total = Counters()
        total._count(self.data)
        total._count(other.data)
        return total

    def reduce(self) -> dict[str, float]:
        return {name: round(amount, 4) for name, amount in self.data.items() if amount}

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labels, engines)
        self._series = {}
        for quantity, meaning in _QUANTITIES.items():
            counter = self._counter_cls(
                name=f"vllm:kvferry_{quantity}", documentation=meaning, labelnames=[*labels, "move"]
            )
            for engine, values in engines.items():
                for kind in _KINDS:
                    self._series[engine, f"{kind}_{quantity}"] = counter.labels(*values, kind)

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._series[engine_idx, name].inc(amount)
