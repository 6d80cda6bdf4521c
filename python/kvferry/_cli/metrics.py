"""Serves the stats of `kvferry serve` to Prometheus, and its health to probes."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from socketserver import ThreadingTCPServer
from threading import Thread

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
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


class _Handler(MetricsHandler):
    timeout = 10  # Otherwise a silent client would keep its thread for good.

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may hang up at any time.
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path == "/health":
            # This takes the store's lock, so a store that hangs gives no answer. A tier that fails
            # costs only hits, and is no reason for a restart.
            list(self.registry.collect())
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"ok\n")
        else:
            self.send_error(404, "only /metrics and /health are served")


@contextmanager
def serving_metrics(endpoint: tuple[str, int], stats: Callable[[], StoreStats]) -> Iterator[str]:
    """Yields the URL at which the metrics are served."""
    host, port = endpoint
    registry = CollectorRegistry()
    registry.register(_StoreCollector(stats))

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server(endpoint, _Handler.factory(registry))
    except (OSError, TypeError) as error:
        raise Error(f"could not serve metrics at port {port} of '{host}': {error}") from None
    with server:
        Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            shown = f"[{host}]" if ":" in host else host
            yield f"http://{shown}:{server.server_address[1]}/metrics"
        finally:
            server.shutdown()
