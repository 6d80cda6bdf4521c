"""Publishes the connector's metrics at SGLang's /metrics endpoint."""

from collections.abc import Callable

from sglang.srt.runtime_context import get_observability, get_serving

from .._engine.metrics import METRICS, MetricsRecorder, bind_series, series_name

_OF_OFFERS = ("offer_blocks", "offer_blocks_limit", "offers_made", "offers_expired")
_LACKING = (*_OF_OFFERS, "offers_withheld", "restores_overlapped")


class Metrics(MetricsRecorder):
    """Each rank writes its own samples at once, and Prometheus's client adds the processes up."""

    def __init__(self, data_parallel_rank: int) -> None:
        super().__init__()
        self._series: dict[tuple[int, str], Callable[[float], None]] = {}
        if get_observability().enable_metrics:
            # Only now has SGLang told the client where the processes share their samples.
            from prometheus_client import Counter, Gauge, Histogram

            self._series = bind_series(
                "sglang",
                {name: metric for name, metric in METRICS.items() if name not in _LACKING},
                (Counter, Gauge, Histogram),
                ("model_name", "dp_rank"),
                {0: (get_serving().served_model_name, data_parallel_rank)},
            )

    def count(self, metric: str, label_value: str = "", amount: float = 1) -> None:
        self.observe(metric, label_value, amount)

    def set(self, gauge: str, value: float) -> None:
        self.observe(gauge, "", value)

    def observe(self, metric: str, label_value: str, value: float) -> None:
        if self._series:
            self._series[0, series_name(metric, label_value)](value)
