"""`kvferry serve`: runs a store server until SIGINT or SIGTERM."""

import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from .. import _checks, _core
from .._cluster.mooncake import ClusterOptions, Mooncake
from .._errors import InvalidArgument
from .._store import machine_memory, warn_if_pool_exceeds_memory
from .._store_stats import StoreStats
from .metrics import parse_endpoint, serving_metrics

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _restore_handlers(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _say(text: str) -> None:
    print(f"kvferry: {text}", file=sys.stderr, flush=True)


def _make_folder(address: str) -> None:
    if address.endswith("/"):
        raise InvalidArgument(f"the address is '{address}'; expected a socket's path, not a folder")
    folder = Path(address).parent
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"the socket's folder '{folder}' cannot be made: {error}") from None


def _check_cluster(cluster: ClusterOptions, host_bytes: int) -> None:
    limit = _core.memory_limit(b"/")
    if limit is not None and host_bytes < limit <= host_bytes + cluster.lent_bytes:
        raise InvalidArgument(
            f"--host-bytes and --cluster-bytes are {host_bytes + cluster.lent_bytes} B together, "
            f"but this process's cgroup has a memory limit of {limit} B"
        )
    memory = machine_memory()
    if host_bytes < memory <= host_bytes + cluster.lent_bytes:
        _say(f"--host-bytes and --cluster-bytes together are over this machine's {memory} B")
    master_host = cluster.master.rpartition(":")[0]
    if cluster.lent_bytes and _is_loopback(cluster.host) and not _is_loopback(master_host):
        raise InvalidArgument(
            f"--cluster-host is {cluster.host}, so other hosts' writes to the memory that this one "
            "lends would fail; give the address at which they reach this host"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(socket.gethostbyname(host)).is_loopback
    except (OSError, UnicodeError):  # A master's name may come to exist later.
        return False


def _log_changes(
    cluster: ClusterOptions, adapter: Mooncake, read_stats: Callable[[], StoreStats]
) -> Callable[[], None]:
    was_up, was_full = True, False

    def check() -> None:
        nonlocal was_up, was_full
        if (is_up := bool(read_stats().cluster_up)) != was_up:
            state = "answers again" if is_up else "does not answer; going on without it"
            _say(f"the cluster at {cluster.master} {state}")
            was_up = is_up
        if adapter.has_been_full and not was_full:
            _say("the cluster has refused a page: it is full, or no host has --cluster-bytes")
            was_full = True

    return check


def serve(
    address: str, options: _core.StoreOptions, cluster: ClusterOptions | None, metrics: str | None
) -> None:
    endpoint = None if metrics is None else parse_endpoint(metrics)
    path = _checks.path(address, "the address")
    # Each connection takes two descriptors.
    _, maximum = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (maximum, maximum))
    stop = threading.Event()
    with ExitStack() as stack:
        previous = {number: signal.signal(number, lambda *_: stop.set()) for number in _SIGNALS}
        stack.callback(_restore_handlers, previous)
        adapter = None
        if cluster is not None:
            _check_cluster(cluster, options.host_bytes)
            adapter = stack.enter_context(closing(Mooncake(cluster)))
        _make_folder(address)
        warn_if_pool_exceeds_memory(options.host_bytes)
        server = stack.enter_context(closing(_core.StoreServer(path, options, adapter)))

        def read_stats() -> StoreStats:
            return StoreStats(**server.stats())

        lines = [f"serving at {address}"]
        if endpoint is not None:
            lines.append(f"metrics at {stack.enter_context(serving_metrics(endpoint, read_stats))}")
        print("\n".join(lines).encode(errors="replace").decode(), flush=True)
        stack.callback(_restore_handlers, previous)  # So that a second signal ends a slow shutdown.
        check_cluster = cluster and adapter and _log_changes(cluster, adapter, read_stats)
        # Poll: if another thread receives the signal, Python handles it only when this thread runs.
        while not stop.wait(0.2):
            if check_cluster:
                check_cluster()
