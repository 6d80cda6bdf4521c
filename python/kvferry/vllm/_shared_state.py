"""The state that the parts of the connector's scheduler share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.request import Request, RequestStatus

from .._engine.announcements import Announcements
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
    announcements: Announcements
    metrics: MetricsRecorder = field(default_factory=MetricsRecorder)
    numbers: Iterator[int] = field(default_factory=count)
    """The source of `MoveOrder.number`."""

    @property
    def transfer_config(self) -> KVTransferConfig:
        return not_none(self.config.kv_transfer_config)


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def shared_id(request: Request) -> str:
    """The request's id without the random suffix that each engine adds."""
    name = request.request_id
    return name if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else name.rpartition("-")[0]


def has_completed(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def tokens_at_end(request: Request) -> int:
    """How many tokens a finished request's blocks are sure to have. Its last was only sampled."""
    return min(request.num_computed_tokens, request.num_tokens - 1) if has_completed(request) else 0
