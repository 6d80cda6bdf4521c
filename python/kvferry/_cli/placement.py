"""Finds out on which NUMA nodes a store's pool lands."""

import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from .. import _core
from .._store import Store

_POOL_BYTES = 32 << 20
_PIN_SECONDS = 15


def gpu_node(gpu: int) -> int | None:
    """None if the machine does not say."""
    with suppress(OSError):
        node = int(
            Path("/sys/bus/pci/devices", _core.gpu_pci_address(gpu), "numa_node").read_text()
        )
        return node if node >= 0 else None
    return None


def pool_pages_by_node(numa_maps: str) -> Counter[int]:
    pages: Counter[int] = Counter()
    for line in numa_maps.splitlines():
        if "memfd:kvferry-store" in line:
            pages.update({int(n): int(count) for n, count in re.findall(r" N(\d+)=(\d+)", line)})
    return pages


def try_pool(gpu: int) -> Counter[int]:
    """Pins a small pool through the GPU, and counts its pages by node."""
    with Store(host_bytes=_POOL_BYTES, gpu=gpu) as store, suppress(OSError):
        deadline = time.monotonic() + _PIN_SECONDS
        while not store.stats.pinned_bytes and time.monotonic() < deadline:
            time.sleep(0.01)
        return pool_pages_by_node(Path("/proc/self/numa_maps").read_text(errors="replace"))
    return Counter()
