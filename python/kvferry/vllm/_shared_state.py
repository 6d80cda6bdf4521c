"""The state that the prefill, decode and offload schedulers share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.request import Request

from .._engine.metrics import MetricsRecorder
from .._engine.options import ConnectorOptions
from .._engine.orders import RankInfo
from ._groups import CacheGroups
from ._identity_tracker import IdentityTracker
from ._optional import not_none

BlockTables = Sequence[Sequence[int]]
"""A request's block ids in each of vLLM's cache groups."""


@dataclass(frozen=True)
class SharedState:
    config: VllmConfig
    options: ConnectorOptions
    ranks: Sequence[RankInfo]
    groups: CacheGroups
    identities: IdentityTracker
    metrics: MetricsRecorder = field(default_factory=MetricsRecorder)
    numbers: Iterator[int] = field(default_factory=count)
    """The source of `MoveOrder.number`."""

    @property
    def transfer_config(self) -> KVTransferConfig:
        return not_none(self.config.kv_transfer_config)


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))
