"""Where a prefill engine's agents are. It serves that over HTTP, on SGLang's bootstrap port.

Entries are signed, so that decode's agents connect only where an engine with the secret says.
"""

import json
import socket
import threading
import time
import urllib.request
from collections import defaultdict
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..._engine.offer import sign, verified
from ..._errors import Mismatch, PeerLost, Timeout
from .plan import Message

_PATH = "/kvferry"
_MAX_ENTRY_BYTES = 4096
_MAX_BYTES = 16 << 20
_RETRY_SECONDS = 0.1
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class PrefillRank(Message):
    address: str
    sections: list[str]
    group: int
    groups: int
    index: int
    group_size: int
    stages: int
    follows_room: bool
    """Whether a request that names no group goes to the one that its room gives."""
    page_size: int
    segment_tokens: int
    http_port: int

    @property
    def has_outcome(self) -> bool:
        """Only the last pipeline stage knows the first token."""
        return self.index == self.group_size - self.group_size // self.stages


PrefillGroups = list[list[PrefillRank]]
"""By group and index."""


class DirectoryServer:
    def __init__(self, host: str, port: int, secret: bytes) -> None:
        entries: dict[tuple[int, int], str] = {}

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                self._reply(HTTPStatus.OK, list(entries.values()) if self.path == _PATH else [])

            def do_PUT(self) -> None:
                try:
                    size = min(max(0, int(self.headers["Content-Length"])), _MAX_ENTRY_BYTES)
                    text = self.rfile.read(size).decode()
                    rank = PrefillRank.decode(verified(text, secret).encode())
                except (Mismatch, LookupError, TypeError, ValueError):
                    return self._reply(HTTPStatus.FORBIDDEN, "expected a signed entry")
                entries[rank.group, rank.index] = text
                self._reply(HTTPStatus.OK, "listed")

            def _reply(self, status: int, value: object) -> None:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

            def log_message(self, *_: Any) -> None:
                pass

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            request_queue_size = 1024

        self._server = Server((host, port), Handler)
        threading.Thread(
            target=self._server.serve_forever, name="kvferry-http", daemon=True
        ).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def register(server: str, rank: PrefillRank, secret: bytes, timeout: float) -> None:
    """Raises OSError if the server is not there, or refuses."""
    entry = sign(rank.encode().decode(), secret).encode()
    request = urllib.request.Request(f"http://{server}{_PATH}", entry, method="PUT")
    _opener.open(request, timeout=timeout).close()


def fetch(server: str, secret: bytes, timeout: float) -> PrefillGroups:
    """Waits until all ranks are listed."""
    deadline = time.monotonic() + timeout
    while True:
        ranks = _read(server, secret, timeout)
        if ranks and len(ranks) == ranks[0].groups * ranks[0].group_size:
            groups = defaultdict(list)
            for rank in sorted(ranks, key=lambda rank: (rank.group, rank.index)):
                groups[rank.group].append(rank)
            return list(groups.values())
        if time.monotonic() > deadline:
            raise Timeout(f"only {len(ranks)} of prefill's ranks are listed at {server}")
        time.sleep(_RETRY_SECONDS)


def _read(server: str, secret: bytes, timeout: float) -> list[PrefillRank]:
    try:
        with _opener.open(f"http://{server}{_PATH}", timeout=timeout) as response:
            entries = json.loads(response.read(_MAX_BYTES))
        return [PrefillRank.decode(verified(text, secret).encode()) for text in entries]
    except Mismatch:
        raise Mismatch(f"the prefill engine at {server} has another secret") from None
    except (OSError, HTTPException, LookupError, TypeError, ValueError) as error:
        raise PeerLost(
            f"no prefill engine with the transfer back end kvferry answers at {server}: {error}"
        ) from None
