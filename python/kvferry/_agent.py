"""`Agent`: sends and receives spans between processes."""

from __future__ import annotations

import inspect
import math
import os
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from . import _checks, _core, _frameworks
from ._cache import Span
from ._handle import SIGNAL_CHECK_SECONDS, Handle
from ._libraries import packaged_nixl
from ._log import LogRelay


@dataclass(frozen=True, match_args=False)
class AgentStats:
    """A snapshot of an agent's resources."""

    arena_bytes: int
    """The total size of the agent's staging arenas."""
    arena_bytes_in_use: int
    connections: int
    open_transfers: int


def _library(path: str | os.PathLike[str], name: str) -> str:
    return _checks.text(os.fspath(path) if isinstance(path, os.PathLike) else path, name)


def _native_options(**given: Any) -> _core.AgentOptions:
    """Takes all of `Agent`'s arguments, and checks their types."""
    path, arena_bytes, secret = given["path"], given["arena_bytes"], given["secret"]
    if _checks.text(path, "path") not in _core.Path.__members__:
        raise _checks.invalid_value("path", path, '"auto", "direct" or "staged"')
    if arena_bytes is not None and _checks.integer(arena_bytes, "arena_bytes") <= 0:
        raise _checks.invalid_value("arena_bytes", arena_bytes, "a positive size")
    ucx, nixl = given["ucx_library"], given["nixl_library"]
    advertise, pack = given["advertise"], given["pack"]
    return _core.AgentOptions(
        _checks.text(given["listen"], "listen"),
        "" if secret is None else _checks.secret(secret),
        _core.Path[path],
        _checks.text(given["transport"], "transport"),
        int(arena_bytes or 0),
        _checks.seconds(given["timeout"], "timeout"),
        _library("" if ucx is None else ucx, "ucx_library"),
        _library(packaged_nixl() if nixl is None else nixl, "nixl_library"),
        _checks.instance(given["checksum"], bool, "checksum"),
        "" if advertise is None else _checks.text(advertise, "advertise"),
        None if pack is None else _checks.instance(pack, bool, "pack"),
    )


def check_agent_arguments(**given: Any) -> None:
    """Checks `Agent`'s arguments without starting one, except for addresses and libraries."""
    bound = inspect.signature(Agent).bind(**given)
    bound.apply_defaults()
    _native_options(**bound.arguments).check()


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
        advertise: "host" or "host:port" for `address`, if peers reach the agent elsewhere.
        secret: Must be equal on both sides, which prove it to each other by TLS. Without a secret,
            the agent admits only its own user.
        path: "auto" reads directly from a source whose GPU memory can be mapped, and otherwise
            stages. With "direct", a receive that would need staging fails. With "staged", no peer
            may map this agent's caches.
        transport: The lanes for staged chunks. "auto" takes shared memory within a host, else RDMA
            through UCX, else TCP. "ucx" and "nixl" try that lane first. "tcp" takes only TCP.
        arena_bytes: The size of each staging arena, which is made on first use.
        timeout: The seconds that a transfer may wait for its peer without progress.
        checksum: Compares checksums of the cells on both sides of every transfer.
        pack: Whether bf16 is packed into 12 bits a value, with no loss, on the lanes between hosts.
            Both agents must want that. By default, an agent does for a cache on a GPU.
        ucx_library: A libucp.so to load for RDMA in place of the system's.
        nixl_library: A libnixl_capi.so to load in place of the nixl wheel's.
    """

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1",
        advertise: str | None = None,
        secret: str | None = None,
        path: Literal["auto", "direct", "staged"] = "auto",
        transport: Literal["auto", "tcp", "ucx", "nixl"] = "auto",
        arena_bytes: int | None = None,
        timeout: float = 30,
        checksum: bool = False,
        pack: bool | None = None,
        ucx_library: str | os.PathLike[str] | None = None,
        nixl_library: str | os.PathLike[str] | None = None,
    ) -> None:
        options = _native_options(
            listen=listen,
            advertise=advertise,
            secret=secret,
            path=path,
            transport=transport,
            arena_bytes=arena_bytes,
            timeout=timeout,
            checksum=checksum,
            pack=pack,
            ucx_library=ucx_library,
            nixl_library=nixl_library,
        )
        lines = _core.LogQueue()
        self._native = _core.Agent(options, lines)
        try:
            self._log = LogRelay(lines, self.address)
        except BaseException:
            self._native.close()  # A traceback would otherwise keep the port open.
            raise
        # The finalizer also runs at exit, while the interpreter can still release the arrays.
        weakref.finalize(self, _close, self._native, self._log)

    @property
    def address(self) -> str:
        """The address that receivers pass in `sources`."""
        return self._native.address

    @property
    def stats(self) -> AgentStats:
        return AgentStats(**self._native.stats())

    def metrics(self) -> str:
        """The agent's counters, histograms and gauges, in Prometheus's text format."""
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
        """Offers `span` under a key that is used only once.

        The send ends when all receivers are done with it, or after `ttl` seconds. With a larger
        `max_ttl`, each `renew` restarts `ttl`, up to `max_ttl` seconds after this call. Nothing is
        read before the work already queued on `stream` has finished. With `ready=False`, cells are
        read only after `Handle.ready` has named them. Receivers get `meta` as `Handle.meta`.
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
        wait_for_send: float = 0,
        may_stage: bool = False,
    ) -> Handle:
        """Fills `span` from what the agents at `sources` send under `key`, now or later.

        `receivers` is the number of ranks that name these sources for this key, this rank included.
        Nothing is written before the work already queued on `stream` has finished. The sends may
        take `wait_for_send` seconds to come, or the agent's `timeout` if that is longer. With
        `may_stage`, the receive may be staged although the agent's `path` is "direct".
        """
        handle = _stream(stream, span)
        count = _checks.integer(receivers, "receivers", bits=32)
        seconds = _checks.seconds(wait_for_send, "wait_for_send")
        native = self._native.receive(
            _checks.text(key, "key"),
            span._native,
            _addresses(sources),
            count,
            handle,
            seconds,
            _checks.instance(may_stage, bool, "may_stage"),
        )
        return Handle(native, self)

    def decline(self, key: str, sources: str | Iterable[str], *, receivers: int = 1) -> None:
        """Tells `sources` that this agent, one of `receivers`, will not read `key`."""
        count = _checks.integer(receivers, "receivers", bits=32)
        self._native.decline(_checks.text(key, "key"), _addresses(sources), count)

    def renew(self, key: str, sources: str | Iterable[str]) -> None:
        """Tells `sources` that a receiver still wants `key`. There is no reply."""
        self._native.renew(_checks.text(key, "key"), _addresses(sources))

    def recall(self, key: str) -> None:
        """Cancels this agent's send of `key`, unless a receiver has asked for it or renewed it."""
        self._native.recall(_checks.text(key, "key"))

    def drain(self, timeout: float | None = None) -> bool:
        """Refuses new sends and receives from now on, and waits for the open ones to end.

        Returns whether they all ended within `timeout`. Unlike `close`, it cancels nothing.
        """
        left = math.inf if timeout is None else _checks.seconds(timeout, "timeout")
        deadline = time.monotonic() + left
        while not self._native.drain(max(0, min(left, SIGNAL_CHECK_SECONDS))):
            if (left := deadline - time.monotonic()) <= 0:
                return False
        return True

    def close(self) -> None:
        """Cancels open transfers, and returns once nothing touches a cache or an arena."""
        _close(self._native, self._log)
        self._log.flush()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Agent at {self.address}>"
