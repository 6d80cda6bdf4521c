"""What the parts of the scheduler's side have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.request import Request

from .._engine.metrics import Recorder
from .._engine.options import Options
from .._engine.orders import Rank
from ._groups import Groups
from ._naming import Naming
from ._optional import present

Tables = Sequence[Sequence[int]]
"""A request's block ids in each of vLLM's cache groups."""


@dataclass(frozen=True)
class Shared:
    config: VllmConfig
    options: Options
    ranks: Sequence[Rank]
    groups: Groups
    naming: Naming
    metrics: Recorder = field(default_factory=Recorder)
    numbers: Iterator[int] = field(default_factory=count)
    """For the orders that move blocks."""

    @property
    def transfer_config(self) -> KVTransferConfig:
        return present(self.config.kv_transfer_config)


def asks_for(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))
