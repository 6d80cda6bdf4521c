"""The connector's scheduler side: picks each request's source, prefill's offer or the store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._engine import logger
from .._engine.announcements import Announcements
from .._engine.checkpoints import warn_if_unnamed
from .._engine.metrics import SampleData
from .._engine.options import ConnectorOptions
from .._engine.orders import RankInfo, StepOrders, WorkerReport
from .._errors import InvalidArgument
from ._context import ContextReader
from ._engine_core_hooks import EngineCoreHooks
from ._groups import CacheGroups
from ._hisparse import LateReads, has_host_pool
from ._identity_tracker import IdentityTracker
from ._offer_taker import OfferTaker
from ._offload import OffloadScheduler
from ._open_offers import OpenOffers
from ._prefill import PrefillScheduler
from ._shared_state import BlockTables, SharedState
from ._turns import offer_turn

_NO_MEDIA = (
    "this engine would have to compute the prompt, but only prefill was given its images, sounds "
    "or videos; send the request to prefill again"
)


def _has_prefill(step: SchedulerOutput) -> bool:
    drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
    return bool(step.total_num_scheduled_tokens > len(step.num_scheduled_tokens) + drafts)


class ConnectorScheduler:
    """Coordinates making offers, taking offers and offload, and builds the workers' orders."""

    def __init__(
        self,
        config: VllmConfig,
        options: ConnectorOptions,
        groups: CacheGroups,
        ranks: Sequence[RankInfo],
    ) -> None:
        if len(ranks) != config.parallel_config.world_size:
            raise InvalidArgument(
                f"the scheduler sees {len(ranks)} of {config.parallel_config.world_size} ranks; "
                "kvferry's connector needs an executor with one scheduler for all"
            )
        self._groups, self._contexts = groups, ContextReader(config)
        self._identities = IdentityTracker(config, groups.pools, ranks)
        self._shared = SharedState(
            config, options, ranks, groups, self._identities, Announcements(options)
        )
        self._offers, self._taker = OpenOffers(self._shared), OfferTaker(self._shared)
        self._prefill = PrefillScheduler(self._shared, self._offers)
        self._offload = OffloadScheduler(self._shared) if options.has_store else None
        self._late_reads = LateReads() if has_host_pool(groups.layout) else None
        self._core: EngineCoreHooks | None = None
        # By request: the source of its last match, and the tokens that it had already computed.
        self._matches: dict[str, tuple[CacheHitSource, int]] = {}
        # Requests that hold blocks for a load: during the load, and from its end until they run.
        self._loading: dict[str, Request] = {}
        self._loaded: dict[str, Request] = {}
        # The last matched request, until vLLM allocates its blocks.
        self._unallocated: Request | None = None
        self._log_start()

    def attach(self, core: Any) -> None:
        self._core = EngineCoreHooks(
            core, self._identities, self._free_all_blocks, self._after_reset
        )
        self._taker.beside_others = hasattr(core.scheduler.get_kv_connector(), "sub_connectors")

    def set_addresses(self, ranks: Sequence[RankInfo]) -> None:
        """The ranks' addresses change when the engine sleeps."""
        self._offers.set_addresses(ranks)
        logger.info("kvferry now has address %s", ", ".join(rank.address for rank in ranks))

    def add_request(self, request: Request) -> None:
        context = self._contexts.read(request)
        self._taker.add_request(request, context)
        self._contexts.isolate_if_positions_shifted(request)
        self._identities.add_request(request, replace(context, salt=request.cache_salt or ""))
        self._prefill.add_request(request)
        if self._offload is not None:
            self._offload.add_request(request.request_id)

    def may_load(self, request: Request) -> bool:
        if request.skip_reading_external_kv:
            return False
        restorable = self._offload is not None and self._offload.may_restore(request)
        return restorable or self._taker.has_offer(request.request_id)

    def match(self, request: Request, computed: int) -> int | None:
        """How many tokens beyond `computed` can be loaded; None until that is known."""
        request_id = request.request_id
        self._matches.pop(request_id, None)
        self._groups.release(request_id)  # vLLM asks again after a preemption or a failed load.
        self._refresh_identity()
        self._prefill.restart(request_id)
        if not self._taker.poll_announcement(request, self._identities[request_id].context):
            return None
        ready = self._identities.prepare_request(request) and self._prefill.has_room(request_id)
        identity = self._identities[request_id]
        if self._offload is not None:
            ready = ready and not self._offload.is_connecting(request_id)
            self._offload.prepare_request(identity)
        tokens: int | None = 0
        source = CacheHitSource.P2P
        # vLLM does not let a connector delay a request that skips loading.
        if not request.skip_reading_external_kv:
            if not ready or self._taker.must_wait(request_id):
                return None
            tokens = self._taker.offered_tokens(identity)
            if not tokens and self._offload is not None:
                source, tokens = CacheHitSource.HOST, self._offload.found_tokens(request, computed)
        if tokens is None:
            return None
        from_prefill = source == CacheHitSource.P2P and tokens > computed
        start = max(tokens, computed) - (0 if from_prefill else self._groups.replay_tokens)
        if self._core is not None and self._taker.lacks_media(request_id, max(0, start)):
            self._core.fail_request(request, _NO_MEDIA)
            return None
        self._matches[request_id], self._unallocated = (source, computed), request
        return max(0, tokens - computed)

    def takes_offer(self, request_id: str) -> bool:
        return request_id in self._matches and self._matches[request_id][0] == CacheHitSource.P2P

    def hit_sources(self, request_id: str, tokens: int) -> dict[CacheHitSource, int]:
        sources = {CacheHitSource.P2P: tokens}
        if self._offload is not None and not self.takes_offer(request_id):
            sources = self._offload.hit_sources(request_id, tokens)
        return {source: count for source, count in sources.items() if count}

    def load(self, request: Request, tables: BlockTables, tokens: int) -> None:
        request_id = request.request_id
        self._loading[request_id], self._unallocated = request, None
        start = self._matches[request_id][1]
        if self.takes_offer(request_id):
            self._taker.receive(request_id, tables, range(start, start + tokens))
        elif self._offload is not None:
            self._offload.restore(request_id, tables, range(start, start + tokens))

    def skip_load(self, request_id: str) -> None:
        """vLLM has allocated blocks for the request, with nothing more for kvferry to load."""
        self._unallocated = None
        if self._loaded.pop(request_id, None) is not None:
            self._matches.pop(request_id, None)
        self._identities.on_started(request_id)
        self._taker.decline(request_id)
        self._prefill.on_started(request_id)
        if self._offload is not None:
            self._offload.skip_load(request_id)

    def build_orders(self, step: SchedulerOutput) -> StepOrders:
        if step.num_scheduled_tokens:
            self._refresh_identity()
        if (unallocated := self._unallocated) is not None:
            self._unallocated = None
            self._offers.make_room_for(unallocated)
        for new in step.scheduled_new_reqs if step.has_sync_kv_loads else ():
            # kvferry never loads within a step, so another connector filled any blocks past the
            # local hit.
            match = self._matches.get(new.req_id)
            if (
                match is not None
                and new.num_computed_tokens >= match[1] + self._groups.block_tokens
            ):
                self._note_foreign_load(new.req_id)
        self._identities.on_scheduled(step.num_scheduled_tokens)
        orders = StepOrders(
            self._identities.model,
            computes=step.total_num_scheduled_tokens > 0,
            prefills=_has_prefill(step),
            copies_blocks=bool(step.kv_cache_block_copies),
        )
        self._prefill.add_orders(step, orders)
        self._offers.add_orders(orders)
        self._taker.add_orders(orders)
        if self._offload is not None:
            alone = len(self._loading) == 1 and not (orders.computes or self._loaded)
            self._offload.add_orders(step, orders, alone)
        if self._late_reads is not None:
            self._late_reads.delay(orders)
        return orders

    def handle_output(self, output: KVConnectorOutput) -> None:
        for request_id in output.finished_recving or ():
            self._taker.on_load_finished(request_id)
            if self._offload is not None:
                self._offload.on_load_finished(
                    request_id, failed=request_id in output.failed_recving
                )
            if (request := self._loading.pop(request_id, None)) is None:
                self._note_foreign_load(request_id)
            elif not request.is_finished():
                self._loaded[request_id] = request
        if isinstance(report := output.kv_connector_worker_meta, WorkerReport):
            self._offers.handle_report(report)
            if self._offload is not None:
                self._offload.handle_report(report)
            self._identities.adapters.record_loads(report.adapters)
            if report.weights_loaded and self._core is not None:
                self._core.note_possible_update()

    def finish_request(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        request_id = request.request_id
        self._matches.pop(request_id, None)
        self._loaded.pop(request_id, None)
        self._taker.finish_request(request_id)
        if self._offload is not None:
            self._offload.remove_request(request)
        if request_id in self._prefill:
            params = self._prefill.finish_request(request, tables)
        else:
            params = offer_turn(self._shared, self._offers, request, tables)
        self._identities.finish_request(request_id)
        self._groups.release(request_id)
        return params

    def needs_steps(self) -> bool:
        """Whether the engine must keep stepping.

        vLLM's pause waits until this is false, so open offers do not count during a pause.
        """
        paused = self._core is not None and self._core.is_paused()
        offload = self._offload is not None and self._offload.needs_steps()
        return offload or bool(self._late_reads) or (bool(self._offers.holds) and not paused)

    def try_to_free_blocks(self) -> bool:
        """For a running request that lacks a block. Whether one will be free without preemption."""
        if self._offload is not None and self._offload.holds.will_free_blocks():
            return True
        return self._offers.recall_oldest_turn()

    def purge_store(self) -> None:
        if self._offload is not None:
            self._offload.purge()

    def take_events(self) -> list[KVCacheEvent]:
        events = None if self._offload is None else self._offload.events
        return [] if events is None else list(events.take_events())

    def take_samples(self) -> SampleData:
        self._offers.record_metrics()
        if self._offload is not None:
            self._offload.record_metrics()
        return self._shared.metrics.take()

    def close(self) -> None:
        self._identities.adapters.close()
        self._shared.announcements.close()
        if self._offload is not None:
            self._offload.stores.close()

    def _note_foreign_load(self, request_id: str) -> None:
        """Another connector has loaded the request, and kvferry cannot check what computed that."""
        if not self._shared.options.trust_other_connectors:
            self._identities.mark_unshareable(request_id)

    def _refresh_identity(self) -> None:
        if self._core is not None:
            self._core.refresh_identity()

    def _free_all_blocks(self) -> None:
        """Ends all moves and frees their blocks. vLLM resets its cache only if all are free."""
        assert self._core is not None
        self._core.drain_workers(next(self._shared.numbers))
        self._offers.holds.release_all()
        if self._offload is not None:
            self._offload.release_blocks()
        for request_id, request in (self._loading | self._loaded).items():
            # Treat it as a failed load. vLLM reserves room to compute the request, and would count
            # that room against a second load.
            self._groups.manager.free(request)
            request.num_computed_tokens, request.has_failed_kv_load = 0, True
            if self._offload is not None:
                self._offload.finish_request(request_id)

    def _after_reset(self) -> None:
        """vLLM tells routers that all blocks are gone, but the store still has its own."""
        if self._offload is not None and self._offload.events is not None:
            self._offload.events.tracker.tell_again()

    def _log_start(self) -> None:
        identities, offload = self._identities, self._offload
        store = "no store"
        if offload is not None and (tokens := offload.stores.page_tokens):
            socket = next(iter(offload.stores.connections.values())).status().socket
            store = f"a store at {socket} with pages of {tokens} tokens"
        elif offload is not None:
            store = f"will use a store at {self._shared.options.store}"
        addresses = ", ".join(rank.address for rank in self._shared.ranks)
        logger.info(
            "kvferry has model identity %s, address %s, and %s", identities.model, addresses, store
        )
        warn_if_unnamed(identities.model_identity.problem)
