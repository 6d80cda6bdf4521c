"""`kvferry serve`: runs a store server until SIGINT or SIGTERM."""

import resource
import signal
import threading
from contextlib import ExitStack, closing

from .. import _checks, _core
from .._store_stats import StoreStats
from .metrics import parse_endpoint, serving_metrics


def serve(address: str, options: _core.StoreOptions, metrics: str | None) -> None:
    endpoint = None if metrics is None else parse_endpoint(metrics)
    # Each connection takes two descriptors.
    _, maximum = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (maximum, maximum))
    stop = threading.Event()
    with ExitStack() as stack:
        server = stack.enter_context(
            closing(_core.StoreServer(_checks.path(address, "the address"), options))
        )
        lines = [f"serving at {address}"]
        if endpoint is not None:
            url = stack.enter_context(
                serving_metrics(endpoint, lambda: StoreStats(**server.stats()))
            )
            lines.append(f"metrics at {url}")
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda *_: stop.set())
            stack.callback(signal.signal, number, previous)
        print("\n".join(lines).encode(errors="replace").decode(), flush=True)
        # Poll: if another thread receives the signal, Python handles it only when this thread runs.
        while not stop.wait(0.2):
            pass
