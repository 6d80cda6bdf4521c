"""`Store` and `Hit`: offload caches to host memory and disk, and restore them."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from . import _checks, _core, _frameworks
from ._cache import Cache, Span
from ._handle import Handle
from ._policy import CopyPolicy, native_policy
from ._spec import CacheSpec
from ._store_events import ModelUsage, PageEvents, page_event
from ._store_stats import StoreStats

Path = str | os.PathLike[str]


class Hit:
    """A leased prefix, from `Store.lookup`.

    A pickled copy can be restored through any client of the same store. Only the original releases
    the lease.
    """

    __slots__ = ("_lease", "_store")

    def __init__(self, lease: tuple[int, int, int, int, int], store: Store | None = None) -> None:
        self._lease = lease
        self._store = store

    @property
    def tokens(self) -> int:
        return self._lease[0]

    @property
    def disk_tokens(self) -> int:
        """How many of the hit's tokens the lookup had to read from disk."""
        return self._lease[3]

    @property
    def cluster_tokens(self) -> int:
        """How many others it had to read from the cluster."""
        return self._lease[4]

    def release(self) -> None:
        """Ends the lease, so that the pages may be evicted. Restores in progress continue."""
        store, self._store = self._store, None
        if store is not None:
            store._native.release(self._lease)

    def __bool__(self) -> bool:
        return self.tokens > 0

    def __enter__(self) -> Hit:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Hit, (self._lease,)

    def __repr__(self) -> str:
        return f"<kvferry.Hit of {self.tokens} tokens>"


@lru_cache(maxsize=1024)
def _native_spec(spec: CacheSpec) -> _core.CacheSpec:
    native = _core.CacheSpec(spec.model, spec.token_shard)
    for plane in spec.planes:
        native.add_plane(
            plane.name,
            plane.dtype,
            plane.item_bytes,
            plane.format,
            plane.row_shape,
            plane.layers,
            (plane.heads.start, plane.heads.stop, plane.heads.total),
            plane.tokens_per_row,
            plane.window or 0,
            plane.state,
            plane.block_tokens or 0,
        )
    return native


def _specs(specs: CacheSpec | Iterable[CacheSpec]) -> list[_core.CacheSpec]:
    if isinstance(specs, Cache):
        raise _checks.invalid_value("spec", specs, "cache.spec, or a list of those")
    listed = _checks.as_list(specs, CacheSpec, "spec")
    try:
        return [_native_spec(_checks.instance(spec, CacheSpec, "a spec")) for spec in listed]
    except (TypeError, AttributeError):
        raise _checks.invalid_value(
            "spec", specs, "fields of the types that cache.spec has"
        ) from None


def _keys(keys: Iterable[bytes]) -> list[bytes]:
    if isinstance(keys, bytes | str):
        raise _checks.invalid_value("keys", keys, "a list of bytes")
    return _checks.items(keys, "keys", "a list of bytes")


def store_options(
    page_tokens: int,
    host_bytes: int,
    disk_path: Path | None = None,
    disk_bytes: int | None = None,
    put_timeout: float = 60,
) -> _core.StoreOptions:
    return _core.StoreOptions(
        _checks.integer(page_tokens, "page_tokens"),
        _checks.integer(host_bytes, "host_bytes"),
        b"" if disk_path is None else _checks.path(disk_path, "disk_path"),
        0 if disk_bytes is None else _checks.integer(disk_bytes, "disk_bytes"),
        _checks.seconds(put_timeout, "put_timeout"),
    )


def machine_memory() -> int:
    """The machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def warn_if_pool_exceeds_memory(host_bytes: int) -> None:
    """For whoever starts a store. Its pool takes memory only as it fills, so the start succeeds."""
    memory = machine_memory()
    if host_bytes >= memory:
        warnings.warn(
            f"host_bytes is {host_bytes}, but the machine has {memory}; a full store will not fit",
            stacklevel=3,
        )


def _client_options(
    policy: CopyPolicy | None, gpu: int | None, pack: bool | None, timeout: float = 60
) -> _core.ClientOptions:
    return _core.ClientOptions(
        native_policy(policy),
        None if gpu is None else _checks.integer(gpu, "gpu", bits=32),
        _checks.seconds(timeout, "timeout"),
        None if pack is None else _checks.instance(pack, bool, "pack"),
    )


class Store:
    """Pages of caches in host memory, which any parallel layout can restore. Thread-safe.

    Args:
        page_tokens: The tokens in a page.
        host_bytes: The size of the pool. Memory is taken as it is first written or pinned.
        disk_path: A folder for the disk tier.
        disk_bytes: That tier's capacity.
        put_timeout: The seconds after which others may write the cells of an unfinished put.
        policy: How bytes move between the pool and a GPU.
        gpu: Starts pinning the pool through this GPU at once. Otherwise pinning starts with the
            first span that is on a GPU.
        pack: Whether puts pack bf16 into 12 bits a value, with no loss. By default those from a
            GPU do, unless `policy` asks for DMA.
    """

    def __init__(
        self,
        *,
        page_tokens: int = 256,
        host_bytes: int,
        disk_path: Path | None = None,
        disk_bytes: int | None = None,
        put_timeout: float = 60,
        policy: CopyPolicy | None = None,
        gpu: int | None = None,
        pack: bool | None = None,
    ) -> None:
        options = store_options(page_tokens, host_bytes, disk_path, disk_bytes, put_timeout)
        warn_if_pool_exceeds_memory(options.host_bytes)
        self._adopt(_core.Store(options, _client_options(policy, gpu, pack)))

    @classmethod
    def connect(
        cls,
        address: Path,
        *,
        timeout: float = 60,
        policy: CopyPolicy | None = None,
        gpu: int | None = None,
        pack: bool | None = None,
    ) -> Store:
        """Connects to the socket of `kvferry serve`. `timeout` limits the wait for each reply."""
        options = _client_options(policy, gpu, pack, timeout)
        store = cls.__new__(cls)
        store._adopt(_core.Store.connect(_checks.path(address, "address"), options))
        return store

    def _adopt(self, native: _core.Store) -> None:
        self._native = native
        # The finalizer also runs at exit, while the interpreter can still release the arrays.
        weakref.finalize(self, native.close)

    @property
    def page_tokens(self) -> int:
        return self._native.page_tokens

    @property
    def stats(self) -> StoreStats:
        return StoreStats(**self._native.stats())

    def usage(self) -> list[ModelUsage]:
        """The models that have any page on this host, by name."""
        return [ModelUsage(*model) for model in self._native.usage()]

    def events(self, after: int | None = None) -> PageEvents:
        """The next events after the sequence number `after`, in order.

        With no number there are none, and `last` marks the present. A store records events from the
        first such call on.
        """
        if after is not None and _checks.integer(after, "after") < 0:
            raise _checks.invalid_value("after", after, "the `last` of an earlier call")
        events, last, lost = self._native.events(None if after is None else int(after))
        return PageEvents([page_event(*event) for event in events], last, lost)

    def put(self, span: Span, keys: Iterable[bytes], *, stream: Any = None) -> Handle:
        """Stores the span's cells that the store lacks, as far as there is room.

        `keys` start at the request's first page, wherever the span starts. Nothing is read before
        the work already queued on `stream` has finished.
        """
        current = _checks.instance(span, Span, "span")._cache._current_stream
        handle = _frameworks.stream_handle(stream, current)
        return Handle(self._native.put(span._native, _keys(keys), handle), self, current)

    def peek(self, spec: CacheSpec | Iterable[CacheSpec], keys: Iterable[bytes]) -> int:
        """How many tokens this host has, in memory or on disk. Has no side effects."""
        return self._native.peek(_specs(spec), _keys(keys))

    def lookup(
        self,
        spec: CacheSpec | Iterable[CacheSpec],
        keys: Iterable[bytes],
        *,
        ttl: float = 60,
        timeout: float | None = None,
    ) -> Hit:
        """Leases the longest prefix for which the store has every cell of the spec or specs.

        Returns once that prefix is in host memory, or after `timeout` with as much of it as is. The
        default is half of the client's `timeout`. The lease ends with `Hit.release`, or after `ttl`
        seconds.
        """
        limit = None if timeout is None else _checks.seconds(timeout, "timeout")
        lease = self._native.lookup(_specs(spec), _keys(keys), _checks.seconds(ttl, "ttl"), limit)
        return Hit(lease, self)

    def restore(self, hit: Hit, span: Span, *, stream: Any = None) -> Handle:
        """Fills `span` from a hit, layer by layer.

        Nothing is written before the work already queued on `stream` has finished.
        """
        lease = _checks.instance(hit, Hit, "hit")._lease
        current = _checks.instance(span, Span, "span")._cache._current_stream
        handle = _frameworks.stream_handle(stream, current)
        return Handle(self._native.restore(lease, span._native, handle), self, current)

    def purge(self, model: str) -> bool:
        """Removes all pages of `model`, in every tier. Open hits, puts and restores continue.

        Returns False if the cluster is unreachable, or a tier has not finished within half of the
        client's `timeout`. No lookup finds the pages even then, and the store goes on by itself.
        """
        return self._native.purge(_checks.text(model, "model"))

    def flush(self) -> None:
        """Waits until the pages of finished puts are in every tier, or their writes have failed."""
        self._native.flush()

    def close(self) -> None:
        """Cancels operations that have not begun, and returns once nothing touches a cache."""
        self._native.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Store of {self.page_tokens}-token pages>"
