"""Serves the stats of `kvferry serve` to Prometheus."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from .._errors import Error, InvalidArgument
from .._store_stats import StoreStats

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}


def parse_endpoint(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([^\[\]]+?)\]?:)?([0-9]{1,5})", text)
    if match is None or int(match[2]) > 65535:
        raise InvalidArgument(f"--metrics is '{text}'; expected PORT or HOST:PORT")
    return match[1] or "127.0.0.1", int(match[2])


class _StoreCollector(Collector):
    def __init__(self, read_stats: Callable[[], StoreStats]) -> None:
        self._read_stats = read_stats

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for field in fields(stats):
            if field.name == "pinned_bytes":  # Each client pins for itself; the server does not.
                continue
            family = _FAMILIES[field.metadata["kind"]]
            name, value = f"kvferry_store_{field.name}", getattr(stats, field.name)
            yield family(name, field.metadata["help"], value=value)


@contextmanager
def serving_metrics(endpoint: tuple[str, int], stats: Callable[[], StoreStats]) -> Iterator[str]:
    """Yields the URL at which the metrics are served."""
    host, port = endpoint
    registry = CollectorRegistry()
    registry.register(_StoreCollector(stats))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise Error(f"could not serve metrics at port {port} of '{host}': {error}") from None
    with server:
        try:
            shown = f"[{host}]" if ":" in host else host
            yield f"http://{shown}:{server.server_port}/metrics"
        finally:
            server.shutdown()
