"""What differs under vLLM's HiSparse, which keeps sparse attention's rows in a pool on the host.

That pool is a cache group with block ids of its own. kvferry moves it and the indexer's group.
HiSparse's other groups are GPU copies of the pool, which HiSparse fills for itself.

HiSparse writes a step's rows to the pool on another stream, and some only at the start of the next
step. From that start on, the rank's own stream is behind all of those writes. So loads begin after
their step's start, reads begin a step late, and both wait for the rank's stream.
"""

from collections.abc import Collection

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheGroupRole

from .._engine.orders import Put, Send, StepOrders
from .._errors import InvalidArgument


def has_host_pool(layout: KVCacheConfig) -> bool:
    return bool(layout.host_group_ids)


def is_copy_of_host_pool(group: KVCacheGroup) -> bool:
    return group.manager_cls in (managers.HiSparseDeviceManager, managers.HiSparseHotManager)


def require_mirroring(config: VllmConfig) -> None:
    settings = config.attention_config.hisparse_config
    if settings is not None and not settings.eager_host_mirror:
        raise InvalidArgument(
            "kvferry's connector reads HiSparse's rows from its host pool, which lacks the newest "
            "ones without eager_host_mirror; leave that setting on"
        )


def group_in_plain_engine(layout: KVCacheConfig, number: int) -> int:
    """An engine without HiSparse has the indexer's keys in the group of the rows."""
    is_indexer = layout.kv_cache_groups[number].role is KVCacheGroupRole.HISPARSE_INDEXER
    return int(layout.host_group_ids[0]) if is_indexer else number


def own_layers(config: VllmConfig, layout: KVCacheConfig, group: KVCacheGroup) -> Collection[str]:
    """The ranks of a host may share one pool, which the first of them writes. Only that rank moves
    the pool: another's stream may run ahead of the last writes, in a step with no forward pass."""
    parallel = config.parallel_config
    is_shared = group.host_resident and layout.hisparse_shared_host_pool
    return [] if is_shared and parallel.rank % parallel.local_world_size else group.kv_cache_specs


class LateReads:
    """Holds each step's sends and puts back until the next step."""

    def __init__(self) -> None:
        self._sends: list[Send] = []
        self._recalls: list[str] = []
        self._puts: list[Put] = []

    def __bool__(self) -> bool:
        return bool(self._sends or self._recalls or self._puts)

    def delay(self, orders: StepOrders) -> None:
        orders.sends, self._sends = self._sends, orders.sends
        orders.recalls, self._recalls = self._recalls, orders.recalls
        orders.puts, self._puts = self._puts, orders.puts
