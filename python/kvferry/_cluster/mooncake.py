"""Adapts Mooncake Store, which has only a Python interface, to the C++ class `ObjectStore`."""

import os
import re
import socket
import time
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from .._core import TierStatus
from .._errors import Error, InvalidArgument
from .shared_client import SharedClient

# Mooncake's codes. Any other failure says nothing about the object.
_FAILURES = {
    -200: TierStatus.full,
    -600: TierStatus.damaged,  # The object is larger than expected.
    -703: TierStatus.missing,  # It is still being written.
    -704: TierStatus.missing,
}
_EXISTENCE = {1: TierStatus.ok, 0: TierStatus.missing}
# Settings that the environment may override. The store retries by itself, counts failures, and
# waits for calls in progress when it stops.
_SETTINGS = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_RPC_TIMEOUT_MS": "5000",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",
    "MC_LOG_LEVEL": "ERROR",
}
MIN_LENT_BYTES = 16 << 20
_UNUSED_BUFFER_BYTES = 1 << 20
# After 60 s, Mooncake reports a transfer that is slow but alive as failed, and lets it go on. Only
# closing the client stops it from writing to memory that by then holds another page.
_MAY_GIVE_UP_SECONDS = 30.0


@dataclass(frozen=True)
class ClusterOptions:
    master: str
    """As HOST:PORT."""
    host: str = "127.0.0.1"
    lent_bytes: int = 0
    rdma_devices: str | None = None

    def __post_init__(self) -> None:
        if 0 < self.lent_bytes < MIN_LENT_BYTES:
            raise InvalidArgument(
                f"--cluster-bytes is {self.lent_bytes}; expected 0, or 16MiB or more"
            )
        if self.rdma_devices is not None:
            cards = sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))
            if not set(self.rdma_devices.split(",")) <= set(cards):
                raise InvalidArgument(
                    f"--cluster-rdma is '{self.rdma_devices}', but this host has "
                    f"{', '.join(cards) or 'no RDMA card'}"
                )


def master_of(url: str) -> str:
    match = re.fullmatch(r"mooncake://([A-Za-z0-9._-]+:([0-9]{1,5}))/?", url)
    if match is None or not 0 < int(match[2]) < 65536:
        raise InvalidArgument(f"--cluster is '{url}'; expected mooncake://MASTER:PORT")
    return match[1]


def require_own_address(host: str) -> str:
    """Returns `host` as an IPv4 address."""
    try:
        with socket.create_server((host, 0)) as probe:
            address: str = probe.getsockname()[0]
    except (OSError, TypeError, UnicodeError):
        address = "0.0.0.0"
    if ip_address(address).is_unspecified:
        raise InvalidArgument(
            f"--cluster-host is '{host}'; expected an IPv4 address or a name of this host, at "
            "which other hosts reach it"
        )
    return address


def _import_store() -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise Error(
            "a cluster needs Mooncake, from `pip install 'kvferry[cluster]'`, and the system's "
            f"libibverbs, libcurl and libnuma: {error}"
        ) from None
    return MooncakeDistributedStore


class Mooncake:
    """This host's membership of a cluster. The store's threads call its methods.

    One client lends the memory and another makes the calls, so that replacing that one loses no
    object.
    """

    def __init__(self, options: ClusterOptions) -> None:
        self._options, self._make_client = options, _import_store()
        self._lender: Any = None
        self._caller = SharedClient(self._connect_caller)
        self._pool = range(0)
        self.has_been_full = False

    def join(self, pool: int, pool_bytes: int) -> bool:
        self._pool = range(pool, pool + pool_bytes)
        if self._options.lent_bytes and self._lender is None:
            self._lender = self._connect(self._options.lent_bytes)
            if self._lender is None:
                return False
        with self._caller.use() as use:
            return use.client is not None

    def find(self, names: list[str]) -> list[TierStatus]:
        with self._caller.use() as use:
            codes = [-1] * len(names) if use.client is None else use.client.batch_is_exist(names)
        return [_EXISTENCE.get(code, TierStatus.unreachable) for code in codes]

    def get(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[TierStatus]:
        results = self._transfer("batch_get_into", names, addresses, sizes)
        return [
            _status(result) if result < 0 or result == size else TierStatus.damaged
            for result, size in zip(results, sizes, strict=True)
        ]

    def put(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[TierStatus]:
        statuses = list(map(_status, self._transfer("batch_put_from", names, addresses, sizes)))
        self.has_been_full |= TierStatus.full in statuses
        return statuses

    def replace(self, names: list[str], addresses: list[int], sizes: list[int]) -> list[TierStatus]:
        return list(map(_status, self._transfer("batch_upsert_from", names, addresses, sizes)))

    def erase(self, prefix: str) -> bool:
        """Names have no character that a regular expression would take for an operator."""
        with self._caller.use() as use:
            client = use.client
            return client is not None and client.remove_by_regex(f"^{prefix}", force=True) >= 0

    def close(self) -> None:
        self._caller.close()
        if self._lender is not None:
            self._lender.close()

    def _connect(self, lent_bytes: int) -> Any:
        options, client = self._options, self._make_client()
        failure = client.setup(
            local_hostname=options.host,
            metadata_server="P2PHANDSHAKE",
            global_segment_size=lent_bytes,
            local_buffer_size=_UNUSED_BUFFER_BYTES,
            protocol="tcp" if options.rdma_devices is None else "rdma",
            rdma_devices=options.rdma_devices or "",
            master_server_addr=options.master,
        )
        if failure:
            client.close()
            return None
        return client

    def _connect_caller(self) -> Any:
        client = self._connect(0)
        if client is not None and client.register_buffer(self._pool.start, len(self._pool)):
            client.close()
            return None
        return client

    def _transfer(
        self, method: str, names: list[str], addresses: list[int], sizes: list[int]
    ) -> list[int]:
        """Returns only when nothing touches the objects' memory any more."""
        # RDMA needs all memory registered, and a few objects lie outside the pool.
        outside = [each for each in zip(addresses, sizes, strict=True) if each[0] not in self._pool]
        with self._caller.use() as use:
            if (client := use.client) is None:
                return [-1] * len(names)
            for address, size in outside:
                client.register_buffer(address, size)
            started = time.monotonic()
            results: list[int] = getattr(client, method)(names, addresses, sizes)
            is_overdue = time.monotonic() - started > _MAY_GIVE_UP_SECONDS
            use.must_close = is_overdue and min(results, default=0) < 0
            for address, _ in () if use.must_close else outside:
                client.unregister_buffer(address)
            return results


def _status(result: int) -> TierStatus:
    return TierStatus.ok if result >= 0 else _FAILURES.get(result, TierStatus.unreachable)
