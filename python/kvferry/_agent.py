from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from . import _checks, _core, _frameworks
from ._cache import Span
from ._handle import SIGNAL_CHECK_SECONDS, Handle
from ._log import LogRelay


@dataclass(frozen=True, match_args=False)
class AgentStats:
    """What an agent holds at one moment."""

    arena_bytes: int
    """Of all its arenas together."""
    arena_bytes_in_use: int
    connections: int
    open_transfers: int


def packaged_ucx() -> str:
    """The libucx wheel's library; without that wheel, empty, which means the system's."""
    spec = find_spec("libucx")
    if spec is None or spec.origin is None:
        return ""
    return str(Path(spec.origin).parent / "lib" / "libucp.so.0")


def packaged_nixl() -> str:
    """Likewise of the nixl wheel, which is not imported."""
    for package in ("nixl_cu13", "nixl_cu12"):
        spec = find_spec(package)
        if spec is not None and spec.origin is not None:
            folder = Path(spec.origin).parents[1] / f".{package}.mesonpy.libs"
            return str(folder / "libnixl_capi.so")
    return ""


def _library(path: str | os.PathLike[str], name: str) -> str:
    return _checks.text(os.fspath(path) if isinstance(path, os.PathLike) else path, name)


def _close(native: _core.Agent, log: LogRelay) -> None:
    native.close()
    log.close()


def _addresses(sources: str | Iterable[str]) -> list[str]:
    return [_checks.text(s, "a source") for s in _checks.as_list(sources, str, "sources")]


def _stream(stream: Any, span: Span) -> int:
    _checks.instance(span, Span, "span")
    return _frameworks.stream_handle(stream, span._cache._current_stream)


class Agent:
    """One rank's end of transfers, with a thread of its own. Thread-safe.

    Args:
        listen: "host" or "host:port". Any address but loopback needs `secret`.
        secret: Must be equal on both sides. It keeps out mistakes, not attackers.
        path: "auto" is direct from a source whose GPU memory can be mapped, and otherwise staged.
            With "direct" a receive fails where it cannot be. With "staged" no peer may map this
            agent's caches.
        transport: "ucx" lets UCX choose among all that it has; "tcp" holds it to TCP; with
            "nixl", which peers must use too, NIXL carries the chunks.
        arena_bytes: The size of each staging arena, which is made on first use.
        timeout: The seconds that a transfer may wait for its peer without progress.
        checksum: Compares checksums of the cells on both sides of each of its transfers.
        ucx_library: A libucp.so to load in place of the libucx wheel's.
        nixl_library: A libnixl_capi.so to load in place of the nixl wheel's.
    """

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1",
        secret: str | None = None,
        path: Literal["auto", "direct", "staged"] = "auto",
        transport: Literal["ucx", "tcp", "nixl"] = "ucx",
        arena_bytes: int | None = None,
        timeout: float = 30,
        checksum: bool = False,
        ucx_library: str | os.PathLike[str] | None = None,
        nixl_library: str | os.PathLike[str] | None = None,
    ) -> None:
        if _checks.text(path, "path") not in _core.Path.__members__:
            raise _checks.invalid_value("path", path, '"auto", "direct" or "staged"')
        if arena_bytes is not None and _checks.integer(arena_bytes, "arena_bytes") <= 0:
            raise _checks.invalid_value("arena_bytes", arena_bytes, "a positive size")
        lines = _core.LogQueue()
        self._native = _core.Agent(
            _checks.text(listen, "listen"),
            "" if secret is None else _checks.secret(secret),
            _core.Path[path],
            _checks.text(transport, "transport"),
            int(arena_bytes or 0),
            _checks.seconds(timeout, "timeout"),
            _library(packaged_ucx() if ucx_library is None else ucx_library, "ucx_library"),
            _library(packaged_nixl() if nixl_library is None else nixl_library, "nixl_library"),
            _checks.instance(checksum, bool, "checksum"),
            lines,
        )
        self._log = LogRelay(lines, self.address)
        # Also at exit, while the interpreter can still take its arrays back.
        weakref.finalize(self, _close, self._native, self._log)

    @property
    def address(self) -> str:
        """What receivers name as a source."""
        return self._native.address

    @property
    def stats(self) -> AgentStats:
        return AgentStats(**self._native.stats())

    def metrics(self) -> str:
        """Its counters, histograms and gauges, in Prometheus's text format."""
        return self._native.metrics()

    def send(
        self,
        key: str,
        span: Span,
        *,
        ttl: float = 300,
        max_ttl: float = 0,
        stream: Any = None,
        ready: bool = True,
        meta: bytes | None = None,
    ) -> Handle:
        """Offers `span` under a key that is used once.

        It ends when all receivers are done with it, or after `ttl` seconds. With a larger
        `max_ttl`, each `renew` starts `ttl` again, up to `max_ttl` seconds after this call.
        Nothing is read before the work now on `stream` has finished, nor, without `ready`, before
        a `Handle.ready` that names it. The receivers find `meta` on their handles.
        """
        handle = _stream(stream, span)
        native = self._native.send(
            _checks.text(key, "key"),
            span._native,
            _checks.seconds(ttl, "ttl"),
            _checks.seconds(max_ttl, "max_ttl"),
            handle,
            _checks.instance(ready, bool, "ready"),
            _checks.meta(meta),
        )
        return Handle(native, self, span._cache._current_stream)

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

    def renew(self, key: str, sources: str | Iterable[str]) -> None:
        """Tells `sources` that a receiver still wants `key`. Nothing is answered."""
        self._native.renew(_checks.text(key, "key"), _addresses(sources))

    def recall(self, key: str) -> None:
        """Cancels this agent's send of `key`, unless a receiver has asked for it or renewed it."""
        self._native.recall(_checks.text(key, "key"))

    def drain(self, timeout: float | None = None) -> bool:
        """Refuses new sends and receives from now on, and waits for the open ones to end.

        Returns whether they have within `timeout`. It cancels nothing; `close` does.
        """
        left = math.inf if timeout is None else _checks.seconds(timeout, "timeout")
        deadline = time.monotonic() + left
        while not self._native.drain(max(0, min(left, SIGNAL_CHECK_SECONDS))):
            if (left := deadline - time.monotonic()) <= 0:
                return False
        return True

    def close(self) -> None:
        """Cancels what is open, and returns once nothing touches a cache or an arena."""
        _close(self._native, self._log)
        self._log.flush()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Agent at {self.address}>"
