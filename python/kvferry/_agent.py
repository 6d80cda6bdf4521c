from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from . import _checks, _core, _frameworks
from ._cache import Span
from ._handle import Handle


@dataclass(frozen=True)
class AgentStats:
    """What an agent holds at one moment."""

    arena_bytes: int
    arena_bytes_in_use: int
    connections: int


def packaged_ucx() -> str:
    """The libucx wheel's library; without that wheel, empty, which means the system's."""
    spec = find_spec("libucx")
    if spec is None or spec.origin is None:
        return ""
    return str(Path(spec.origin).parent / "lib" / "libucp.so.0")


def _addresses(sources: str | Iterable[str]) -> list[str]:
    return [_checks.text(s, "a source") for s in _checks.listed(sources, str, "sources")]


def _stream(stream: Any, span: Span) -> int:
    _checks.instance(span, Span, "span")
    return _frameworks.stream_handle(stream, span._cache._current_stream)


class Agent:
    """One rank's end of transfers, with a thread of its own. Thread-safe.

    Args:
        listen: "host" or "host:port". Any address but loopback needs `secret`.
        secret: Must be equal on both sides. It keeps out mistakes, not attackers.
        path: "auto" is direct from a source on the same GPU, and otherwise staged. With "direct"
            a receive fails where it cannot be. With "staged" no peer may map this agent's caches.
        transport: "ucx" lets UCX choose among all that it has; "tcp" holds it to TCP.
        arena_bytes: The size of each staging arena, which is made on first use.
        timeout: The seconds that a transfer may wait for its peer without progress.
        ucx_library: A libucp.so to load in place of the libucx wheel's.
    """

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1",
        secret: str | None = None,
        path: Literal["auto", "direct", "staged"] = "auto",
        transport: Literal["ucx", "tcp"] = "ucx",
        arena_bytes: int | None = None,
        timeout: float = 30,
        ucx_library: str | os.PathLike[str] | None = None,
    ) -> None:
        if _checks.text(path, "path") not in _core.Path.__members__:
            raise _checks.wrong("path", path, '"auto", "direct" or "staged"')
        if arena_bytes is not None and _checks.integer(arena_bytes, "arena_bytes") <= 0:
            raise _checks.wrong("arena_bytes", arena_bytes, "a positive size")
        if isinstance(ucx_library, os.PathLike):
            ucx_library = os.fspath(ucx_library)
        self._native = _core.Agent(
            _checks.text(listen, "listen"),
            "" if secret is None else _checks.secret(secret),
            _core.Path[path],
            _checks.text(transport, "transport"),
            int(arena_bytes or 0),
            _checks.seconds(timeout, "timeout"),
            _checks.text(packaged_ucx() if ucx_library is None else ucx_library, "ucx_library"),
        )
        # Also at exit, while the interpreter can still take its arrays back.
        weakref.finalize(self, self._native.close)

    @property
    def address(self) -> str:
        """What receivers name as a source."""
        return self._native.address

    @property
    def stats(self) -> AgentStats:
        return AgentStats(*self._native.stats())

    def send(self, key: str, span: Span, *, ttl: float | None = None, stream: Any = None) -> Handle:
        """Offers `span` under a key that is used once.

        It ends when all receivers are done with it, or after `ttl` seconds (300 by default).
        Nothing is read before the work now on `stream` has finished.
        """
        handle = _stream(stream, span)
        lifetime = None if ttl is None else _checks.seconds(ttl, "ttl")
        return Handle(
            self._native.send(_checks.text(key, "key"), span._native, lifetime, handle), self
        )

    def receive(
        self,
        key: str,
        span: Span,
        sources: str | Iterable[str],
        *,
        receivers: int = 1,
        stream: Any = None,
    ) -> Handle:
        """Fills `span` from what the agents at `sources` send under `key`, now or later.

        `receivers` ranks name these sources for this key, this one included. Nothing is written
        before the work now on `stream` has finished.
        """
        handle = _stream(stream, span)
        count = _checks.integer(receivers, "receivers", bits=32)
        native = self._native.receive(
            _checks.text(key, "key"), span._native, _addresses(sources), count, handle
        )
        return Handle(native, self)

    def decline(self, key: str, sources: str | Iterable[str], *, receivers: int = 1) -> None:
        """Counts as one of `receivers` that is done with `key`, without reading it."""
        count = _checks.integer(receivers, "receivers", bits=32)
        self._native.decline(_checks.text(key, "key"), _addresses(sources), count)

    def close(self) -> None:
        """Cancels what is open, and returns once nothing touches a cache or an arena."""
        self._native.close()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Agent at {self.address}>"
