"""`StoreStats`. Each field's metadata gives the kind and help text of its Prometheus metric."""

from dataclasses import dataclass, field
from typing import Any


def _gauge(meaning: str) -> Any:
    return field(metadata={"kind": "gauge", "help": meaning})


def _counter(meaning: str) -> Any:
    return field(metadata={"kind": "counter", "help": meaning})


@dataclass(frozen=True, match_args=False)
class StoreStats:
    """A snapshot of a store's gauges, and its counters for all clients since it started."""

    pages: int = _gauge("Pages with any part in host memory or on disk.")
    host_bytes: int = _gauge("The size of the pool.")
    host_bytes_in_use: int = _gauge("What pages take of the pool.")
    pinned_bytes: int = _gauge("What this process has pinned of the pool.")
    disk_bytes: int = _gauge("The capacity of the disk tier.")
    disk_bytes_in_use: int = _gauge("What pages take of the disk tier.")
    clients: int = _gauge("Open clients.")
    leases: int = _gauge("Hits that have neither been released nor expired.")
    moves: int = _gauge("Puts and restores that hold pages.")
    has_cluster: int = _gauge("1 if the store was given a cluster.")
    cluster_up: int = _gauge("1 while the cluster answers promptly.")
    lookups: int = _counter("Lookups.")
    lookup_tokens: int = _counter("Tokens that lookups asked for.")
    hit_tokens: int = _counter("Tokens that lookups found.")
    put_bytes: int = _counter("Bytes that puts stored.")
    restored_bytes: int = _counter("Bytes that restores read.")
    demoted_bytes: int = _counter("Bytes written to disk.")
    promoted_bytes: int = _counter("Bytes read back from disk.")
    evicted_pages: int = _counter("Pages that left host memory to make room.")
    dropped_pages: int = _counter("Pages that a put left out, because all others were held.")
    expired_leases: int = _counter("Leases that ran out of time.")
    abandoned_puts: int = _counter("Puts that failed, or whose client died, as they wrote.")
    corrupt_parts: int = _counter("Files, and objects of the cluster, that failed their checks.")
    disk_errors: int = _counter("Reads and writes that the disk refused.")
    unsaved_pages: int = _counter("Pages that left host memory before they were on disk.")
    late_lookups: int = _counter("Lookups that stopped waiting for the disk or the cluster.")
    cluster_hit_tokens: int = _counter("Tokens that lookups read from the cluster.")
    cluster_sent_bytes: int = _counter("Bytes written to the cluster.")
    cluster_received_bytes: int = _counter("Bytes read from the cluster.")
    cluster_errors: int = _counter("Questions, reads and writes that the cluster failed.")
    unshared_pages: int = _counter("Pages that the cluster refused, or that were evicted first.")
