"""Picks each request's source, prefill's offer or the store, and gives the workers their orders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._engine import logger
from .._engine.metrics import SampleData
from .._engine.options import Options
from .._engine.orders import Orders, Rank, Report
from .._errors import InvalidArgument
from ._context import ContextReader
from ._decode import Decode
from ._engine_core import CoreLink
from ._groups import Groups
from ._naming import Naming
from ._offload import Offload
from ._prefill import Prefill
from ._shared import Shared, Tables

_NO_MEDIA = (
    "this engine would have to compute the prompt, but only prefill was given its images, sounds "
    "or videos; send the request to prefill again"
)


class Scheduler:
    def __init__(
        self, config: VllmConfig, options: Options, groups: Groups, ranks: Sequence[Rank]
    ) -> None:
        if len(ranks) != config.parallel_config.world_size:
            raise InvalidArgument(
                f"the scheduler sees {len(ranks)} of {config.parallel_config.world_size} ranks; "
                "kvferry's connector needs an executor with one scheduler for all"
            )
        self._groups, self._contexts = groups, ContextReader(config)
        self._naming = Naming(config, groups.manager.block_pool, ranks)
        self._shared = Shared(config, options, ranks, groups, self._naming)
        self._prefill, self._decode = Prefill(self._shared), Decode(self._shared)
        self._offload = Offload(self._shared) if options.store or options.own_store else None
        self._core: CoreLink | None = None
        # By request: where its last match was, and how many tokens it had before that.
        self._matches: dict[str, tuple[CacheHitSource, int]] = {}
        # The requests that hold blocks for a load: while it is under way, and until they run.
        self._loading: dict[str, Request] = {}
        self._loaded: dict[str, Request] = {}
        self._unplaced: Request | None = None  # The last match, until vLLM gives it blocks.
        self._log_start()

    def attach(self, core: Any) -> None:
        self._core = CoreLink(core, self._naming, self._free_all_blocks)

    def admit(self, request: Request) -> None:
        context = self._contexts.read(request)
        self._decode.admit(request, context)
        self._contexts.set_shifted_positions_apart(request)
        self._naming.admit(request, replace(context, salt=request.cache_salt or ""))
        self._prefill.admit(request)

    def may_load(self, request: Request) -> bool:
        if request.skip_reading_external_kv:
            return False
        restorable = self._offload is not None and self._offload.may_restore(request)
        return restorable or self._decode.has_offer(request.request_id)

    def match(self, request: Request, computed: int) -> int | None:
        """How many more tokens can be loaded; None until that is known."""
        name = request.request_id
        self._matches.pop(name, None)
        self._groups.release(name)  # vLLM asks again after a preemption or a failed load.
        self._refresh_identity()
        ready = self._naming.begin(request) and self._prefill.has_room(name)
        named = self._naming[name]
        if self._offload is not None:
            self._offload.begin(named)
        tokens: int | None = 0
        source = CacheHitSource.P2P
        if not request.skip_reading_external_kv:  # vLLM lets no connector delay those.
            if not ready or self._decode.must_wait(name):
                return None
            tokens = self._decode.offered_tokens(named)
            if not tokens and self._offload is not None:
                source, tokens = CacheHitSource.HOST, self._offload.found_tokens(request, computed)
        if tokens is None:
            return None
        from_prefill = source == CacheHitSource.P2P and tokens > computed
        start = max(tokens, computed) - (0 if from_prefill else self._groups.replay_tokens)
        if self._core is not None and self._decode.lacks_media(name, max(0, start)):
            self._core.fail_request(request, _NO_MEDIA)
            return None
        self._matches[name], self._unplaced = (source, computed), request
        return max(0, tokens - computed)

    def takes_offer(self, name: str) -> bool:
        return name in self._matches and self._matches[name][0] == CacheHitSource.P2P

    def hit_sources(self, name: str, tokens: int) -> dict[CacheHitSource, int]:
        sources = {CacheHitSource.P2P: tokens}
        if self._offload is not None and not self.takes_offer(name):
            # A prefix leaves host memory from its end, which is also the part that is loaded.
            from_disk = min(tokens, self._offload.disk_tokens(name))
            sources = {CacheHitSource.HOST: tokens - from_disk, CacheHitSource.DISK: from_disk}
        return {source: count for source, count in sources.items() if count}

    def load(self, request: Request, tables: Tables, tokens: int) -> None:
        name = request.request_id
        self._loading[name], self._unplaced = request, None
        start = self._matches[name][1]
        if self.takes_offer(name):
            self._decode.receive(name, tables, range(start, start + tokens))
        elif self._offload is not None:
            self._offload.restore(name, tables, range(start, start + tokens))

    def pass_over(self, name: str) -> None:
        """The request loads nothing through this connector, or nothing more."""
        self._unplaced = None
        if self._loaded.pop(name, None) is not None:
            self._matches.pop(name, None)
        self._naming.started(name)
        self._decode.decline(name)
        if self._offload is not None:
            self._offload.pass_over(name)

    def order(self, step: SchedulerOutput) -> Orders:
        if step.num_scheduled_tokens:
            self._refresh_identity()
        if (unplaced := self._unplaced) is not None:
            self._unplaced = None
            self._prefill.make_room_for(unplaced)
        for new in step.scheduled_new_reqs if step.has_sync_kv_loads else ():
            # kvferry loads nothing within a step, so any blocks past the local hit are another's.
            match = self._matches.get(new.req_id)
            if (
                match is not None
                and new.num_computed_tokens >= match[1] + self._groups.block_tokens
            ):
                self._distrust(new.req_id)
        self._naming.scheduled(step.num_scheduled_tokens)
        orders = Orders(self._naming.model)
        self._prefill.order(step, orders)
        self._decode.order(orders)
        if self._offload is not None:
            self._offload.order(step, orders)
        return orders

    def hear(self, output: KVConnectorOutput) -> None:
        for name in output.finished_recving or ():
            self._decode.loaded(name)
            if self._offload is not None:
                self._offload.loaded(name, failed=name in output.failed_recving)
            if (request := self._loading.pop(name, None)) is None:
                self._distrust(name)
            elif not request.is_finished():
                self._loaded[name] = request
        if isinstance(report := output.kv_connector_worker_meta, Report):
            self._prefill.hear(report)
            if self._offload is not None:
                self._offload.hear(report)
            self._naming.adapters.record_loads(report.adapters)
            if report.weights_loaded and self._core is not None:
                self._core.suspect_update()

    def finish(self, request: Request, tables: Tables) -> dict[str, Any] | None:
        name = request.request_id
        self._matches.pop(name, None)
        self._loaded.pop(name, None)
        self._decode.finish(name)
        if self._offload is not None:
            self._offload.finish(name)
        params = self._prefill.finish(request, tables)
        self._naming.finish(name)
        self._groups.release(name)
        return params

    def needs_steps(self) -> bool:
        """vLLM's pause waits until this is false, and must not wait for decode."""
        paused = self._core is not None and self._core.is_paused()
        offload = self._offload is not None and self._offload.needs_steps()
        return offload or (bool(self._prefill.holds) and not paused)

    def will_free_blocks(self) -> bool:
        return self._offload is not None and self._offload.holds.will_free_blocks()

    def purge_store(self) -> None:
        if self._offload is not None:
            self._offload.purge()

    def take_samples(self) -> SampleData:
        self._prefill.record()
        if self._offload is not None:
            self._offload.record()
        return self._shared.metrics.take()

    def close(self) -> None:
        self._naming.adapters.close()
        if self._offload is not None:
            self._offload.link.close()

    def _distrust(self, name: str) -> None:
        """Another connector has loaded its rows, and has checked no identity that kvferry knows."""
        if not self._shared.options.trust_other_connectors:
            self._naming.distrust(name)

    def _refresh_identity(self) -> None:
        if self._core is not None:
            self._core.refresh_identity()

    def _free_all_blocks(self) -> None:
        """vLLM can reset its cache only when every block is free."""
        assert self._core is not None
        self._core.drain_workers(next(self._shared.numbers))
        self._prefill.holds.release_all()
        if self._offload is not None:
            self._offload.holds.release_all()
        for name, request in (self._loading | self._loaded).items():
            # As after a failed load. vLLM reserves room to compute it, and would count that room
            # against a second load.
            self._groups.manager.free(request)
            request.num_computed_tokens, request.has_failed_kv_load = 0, True
            if self._offload is not None:
                self._offload.finish(name)

    def _log_start(self) -> None:
        naming, offload = self._naming, self._offload
        store = "no store"
        if offload is not None:
            link = offload.link
            store = f"a store at {link.address.socket} with pages of {link.page_tokens} tokens"
        addresses = ", ".join(rank.address for rank in self._shared.ranks)
        logger.info(
            "kvferry has model identity %s, address %s, and %s", naming.model, addresses, store
        )
        if naming.identity.problem:
            logger.warning(
                "kvferry cannot name the weights (%s), so this engine shares no cache with another "
                'or with its next start; to share, give them a name in the option "model"',
                naming.identity.problem,
            )
