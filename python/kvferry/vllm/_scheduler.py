"""Picks each request's source, prefill's offer or the store, and gives the workers their orders."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._errors import InvalidArgument
from ._groups import Groups
from ._handoff import Decode, Prefill
from ._messages import Orders, Rank, Report
from ._offload import Offload
from ._options import Options
from ._store_link import StoreLink


class Scheduler:
    def __init__(
        self, config: VllmConfig, options: Options, groups: Groups, ranks: Sequence[Rank]
    ) -> None:
        if len(ranks) != config.parallel_config.world_size:
            raise InvalidArgument(
                f"the scheduler sees {len(ranks)} of {config.parallel_config.world_size} ranks; "
                "kvferry's connector needs an executor with one scheduler for all"
            )
        self._groups = groups
        self._prefill = Prefill(config, options, groups, ranks)
        self._decode = Decode(options, groups)
        self.offload: Offload | None = None
        if options.store is not None or options.embedded:
            self.offload = Offload(config, StoreLink(options, groups, ranks), groups, ranks)
        # By request: where its last match was, and how many tokens it had before that.
        self._matches: dict[str, tuple[CacheHitSource, int]] = {}

    def admit(self, request: Request) -> None:
        self._prefill.admit(request)
        self._decode.admit(request)
        if self.offload is not None:
            self.offload.admit(request)

    def match(self, request: Request, computed: int) -> int | None:
        """How many more tokens can be loaded; None until that is known."""
        name = request.request_id
        self._matches.pop(name, None)
        self._groups.release(name)  # vLLM asks again after a preemption or a failed load.
        if request.skip_reading_external_kv:
            return 0
        if self._decode.must_wait(name):
            return None
        tokens: int | None = self._decode.offered_tokens(name)
        source = CacheHitSource.P2P
        if not tokens and self.offload is not None:
            source, tokens = CacheHitSource.HOST, self.offload.found_tokens(request, computed)
        if tokens is None:
            return None
        self._matches[name] = (source, computed)
        self._decode.will_compute(name, max(tokens, computed))
        return max(0, tokens - computed)

    def source(self, request: Request) -> CacheHitSource:
        match = self._matches.get(request.request_id)
        return CacheHitSource.EXTERNAL_UNSPECIFIED if match is None else match[0]

    def load(self, name: str, tables: Sequence[Sequence[int]], tokens: int) -> None:
        source, start = self._matches[name]
        if source == CacheHitSource.P2P:
            self._decode.receive(name, tables, range(start, start + tokens))
        elif self.offload is not None:
            self.offload.restore(name, tables, range(start, start + tokens))

    def pass_over(self, name: str) -> None:
        self._decode.decline(name)
        if self.offload is not None:
            self.offload.pass_over(name)

    def order(self, step: SchedulerOutput) -> Orders:
        orders = Orders()
        self._prefill.order(orders)
        self._decode.order(orders)
        if self.offload is not None:
            self.offload.order(step, orders)
        return orders

    def hear(self, output: KVConnectorOutput) -> None:
        for name in output.finished_recving or ():
            self._decode.loaded(name)
            if self.offload is not None:
                self.offload.loaded(name, failed=name in output.failed_recving)
        if self.offload is not None and isinstance(output.kv_connector_worker_meta, Report):
            self.offload.hear(output.kv_connector_worker_meta)

    def finish(self, request: Request, tables: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        name = request.request_id
        self._matches.pop(name, None)
        self._decode.finish(name)
        if self.offload is not None:
            self.offload.finish(name)
        params = self._prefill.finish(request, tables)
        self._groups.release(name)
        return params
