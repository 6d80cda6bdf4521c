"""A store's stats for Prometheus."""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread

from .._errors import Error, InvalidArgument
from .._store_stats import StoreStats


def parse_endpoint(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([^\[\]]+?)\]?:)?([0-9]{1,5})", text)
    if match is None or int(match[2]) > 65535:
        raise InvalidArgument(f"--metrics is '{text}'; expected PORT or HOST:PORT")
    return match[1] or "127.0.0.1", int(match[2])


def exposition(stats: StoreStats) -> str:
    lines = []
    for field in fields(stats):
        if field.name == "pinned_bytes":  # Clients pin, each for itself.
            continue
        kind = field.metadata["kind"]
        name = f"kvferry_store_{field.name}{'_total' if kind == 'counter' else ''}"
        lines.append(f"# HELP {name} {field.metadata['help']}\n# TYPE {name} {kind}\n")
        lines.append(f"{name} {getattr(stats, field.name)}\n")
    return "".join(lines)


@contextmanager
def serving_metrics(endpoint: tuple[str, int], stats: Callable[[], StoreStats]) -> Iterator[str]:
    """Yields their URL."""
    host, port = endpoint

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/metrics":
                self.send_error(404, "only /metrics is served")
                return
            body = exposition(stats()).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server(endpoint, Handler)
    except (OSError, TypeError) as error:
        raise Error(f"could not serve metrics at port {port} of '{host}': {error}") from None
    with server:
        Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            shown = f"[{host}]" if ":" in host else host
            yield f"http://{shown}:{server.server_address[1]}/metrics"
        finally:
            server.shutdown()
