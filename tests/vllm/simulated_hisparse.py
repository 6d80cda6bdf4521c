"""A simulated engine under HiSparse: vLLM's own layout, pools and scheduler-side connector.

HiSparse's worker needs a GPU, so `HostMirror` stands in for it. It writes all of a step's rows to
the host pool only when the next step starts, which is as late as the real one writes any.
"""

from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from simulated_engine import SimulatedEngine, SimulatedRank
from vllm.distributed.kv_transfer.kv_connector.v1.hisparse import connector as hisparse_connector
from vllm.platforms import current_platform
from vllm.v1.hisparse import layout as hisparse_layout
from vllm.v1.hisparse.binding import allocate_hisparse_kv_caches


class HostMirror(Mock):
    """Does nothing in those methods of `HiSparseConnectorWorker` that it lacks."""

    def __init__(self, *_):
        super().__init__()
        self.writes, self._transfers = [], []

    def _get_child_mock(self, **_):
        return lambda *_: None

    def start_step(self, metadata, *_, **__):
        while self.writes:
            cache, rows = self.writes.pop(0)
            cache.write(*rows)
        assert not metadata.host_cow_copies
        self._transfers += [each.transfer_id for each in metadata.command.page_transfers]

    def take_transfer_updates(self):
        ended, self._transfers = self._transfers, []
        return ended, ended

    def take_completed_host_cow_copies(self):
        return []


def _zeros(size):
    return torch.zeros(size, dtype=torch.int8)


class HiSparseRank(SimulatedRank):
    def __init__(self, *arguments, allocate_shared):
        super().__init__(*arguments)
        self._allocate_shared = allocate_shared

    def _allocate(self, order):
        layout = self.layout
        allocate = self._allocate_shared if layout.hisparse_shared_host_pool else _zeros
        sizes = [group.block_size for group in layout.kv_cache_groups]
        tensors = allocate_hisparse_kv_caches(
            layout, torch.device("cpu"), order, sizes, SimpleNamespace(allocate=allocate)
        )
        return {path: tensors[path] for path in self.layouts}

    def _write(self, group, cache, *rows):
        if self.layout.kv_cache_groups[group].host_resident:
            self._connector.sub_connectors[-1].connector_worker.writes.append((cache, rows))
        else:
            cache.write(*rows)


class HiSparseEngine(SimulatedEngine):
    def __init__(self, *arguments, shared_pool=False, **more):
        allocate_shared = cache(_zeros)
        self.make_rank = lambda *each: HiSparseRank(*each, allocate_shared=allocate_shared)
        with _without_hisparse_kernels(shared_pool):
            super().__init__(*arguments, **more)

    def _compose(self, connector):
        """kvferry comes first, as with `auto_total_host_mem_gib`, and so is called first."""
        hisparse = {
            "kv_connector": "HiSparseConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"host_pool_gib": 1 / 64},
        }
        return {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [connector, hisparse]},
        }

    def evict_index(self):
        """As a GPU that runs out of blocks does, long before the host pool is full."""
        self.run_until_idle()
        assert self.pools[1].reset_prefix_cache()


@contextmanager
def _without_hisparse_kernels(shared_pool):
    replacements = [
        patch.object(type(current_platform), "get_hisparse_backend_cls"),
        patch.object(hisparse_layout, "use_shared_hisparse_host_pool", return_value=shared_pool),
        patch.object(hisparse_connector, "HiSparseConnectorWorker", HostMirror),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        yield
