"""`kvferry replay --hosts`: deals a trace to several hosts, with and without a cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from .._errors import Error
from .._store import Store
from .local_fleet import LocalFleet

Serve = Callable[[Store, list[int]], object]

# The replay runs far faster than the trace, so a lease must be shorter by as much. The master
# otherwise evicts 5% at a time once it is 90% full.
_MASTER_OPTIONS = (
    "--default_kv_lease_ttl=250",
    "--eviction_high_watermark_ratio=0.98",
    "--eviction_ratio=0.01",
)
_POOL_SLOT_BYTES = 256


def _hit_pages(requests: list[list[int]], stores: Sequence[Store], serve: Serve) -> int:
    dealt = np.random.default_rng(0).integers(len(stores), size=len(requests))
    for pages, host in zip(requests, dealt, strict=True):
        if pages:
            serve(stores[host], pages)
            stores[host].flush()  # A conversation's turns are many seconds apart.
    return sum(store.stats.hit_tokens for store in stores)


def unshared_hit_pages(
    requests: list[list[int]], hosts: int, capacity: int, page_bytes: int, serve: Serve
) -> int:
    """Each host has its share of `capacity` as a store of its own."""
    size = max(1, capacity // hosts) * page_bytes
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(page_tokens=1, host_bytes=size)) for _ in range(hosts)]
        return _hit_pages(requests, stores, serve)


def cluster_hit_pages(
    requests: list[list[int]], hosts: int, capacity: int, page_bytes: int, serve: Serve
) -> int:
    """Each host lends its share of `capacity`, and has a pool for only the longest request."""
    pool = max(map(len, requests)) * (page_bytes + _POOL_SLOT_BYTES)
    lent = max(1, capacity // hosts) * page_bytes
    with LocalFleet(hosts) as fleet:
        fleet.start_master(_MASTER_OPTIONS)
        for host in fleet.hosts:
            host.serve("--page-tokens", 1, "--host-bytes", pool, "--cluster-bytes", lent)
        stores = [fleet.enter_context(Store.connect(host.socket)) for host in fleet.hosts]
        if not all(store.stats.cluster_up for store in stores):
            raise Error(f"a host that lends {lent} B could not join the cluster")
        return _hit_pages(requests, stores, serve)
