"""The scheduler's side of a prefill engine: it offers a computed prompt to decode."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from .._engine import logger
from .._engine.keys import media_contents, media_names, prompt_digest
from .._engine.offer import Offer
from .._engine.offer_budget import OfferBudget
from .._engine.orders import RankInfo, Send, SourceAddresses, StepOrders, WorkerReport
from ._context import tokens_of
from ._holds import BlockHolds
from ._optional import not_none
from ._shared_state import BlockTables, SharedState, asks_for

_COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
# A router forwards an offer in far less than this. An older, unclaimed offer may be recalled.
_GRACE_SECONDS = 3


@dataclass
class _PrefillRequest:
    request: Request
    tokens: int
    blocks: int | None
    """How many blocks the offer will hold; None if there will be no offer."""
    send: int | None = None
    """The number of the `Send` order, once there is one."""


@dataclass
class _OpenOffer:
    key: str
    starts: dict[str, int]
    blocks: list[int]
    made_at: float
    recalled: bool = False
    expired: bool = False


class PrefillScheduler:
    """Makes offers within the `OfferBudget`, and recalls unclaimed ones when room runs out."""

    def __init__(self, shared: SharedState) -> None:
        self._shared, self._groups = shared, shared.groups
        pool = shared.groups.manager.block_pool
        self.holds = BlockHolds(pool, len(shared.ranks))
        self._budget = OfferBudget(int(shared.options.offer_share * (pool.num_gpu_blocks - 1)))
        self.set_addresses(shared.ranks)
        self._prompts: dict[str, _PrefillRequest] = {}
        self._open: dict[int, _OpenOffer] = {}  # By the send's number, oldest first.
        self._sends: list[Send] = []
        self._recalls: list[str] = []
        self._lacks_room = False
        shared.metrics.set("offer_blocks_limit", self._budget.limit)

    def set_addresses(self, ranks: Sequence[RankInfo]) -> None:
        """Offers name these from now on."""
        self._sources: SourceAddresses = defaultdict(list)
        for rank in ranks:
            for section in rank.specs:
                self._sources[section.name].append(rank.address)

    def add_request(self, request: Request) -> None:
        config = self._shared.config
        if (
            not asks_for(request, "do_remote_decode")
            or not self._shared.transfer_config.is_kv_producer
        ):
            return
        # Decode computes at least the last token, for its logits.
        tokens = request.num_prompt_tokens - max(1, config.num_reprefillable_tokens)
        prompt = self._prompts[request.request_id] = _PrefillRequest(request, max(0, tokens), None)
        if tokens <= 0 or request.skip_reading_external_kv:
            return
        if (blocks := self._groups.blocks_to_offer(tokens)) > self._budget.limit:
            self._withhold(
                prompt,
                "size",
                f"it needs {blocks} blocks, and offer_share allows {self._budget.limit}",
            )
            return
        prompt.blocks = blocks
        if self._groups.drops_old_tokens:
            self._stop_at(request, tokens)

    def has_room(self, request_id: str) -> bool:
        """Whether the request may start. It waits while its offer would not fit the budget."""
        prompt = self._prompts.get(request_id)
        if prompt is None or prompt.blocks is None or prompt.send in self._open:
            return True
        fits = self._budget.reserve(request_id, prompt.blocks)
        self._lacks_room |= not fits
        return fits

    def make_room_for(self, request: Request) -> None:
        """For a request that vLLM did not start: if it lacks blocks, recalls unclaimed offers."""
        free = self._groups.manager.block_pool.get_num_free_blocks()
        self._lacks_room |= bool(self._open) and free < self._groups.blocks_to_offer(
            request.num_tokens
        )

    def add_orders(self, step: SchedulerOutput, orders: StepOrders) -> None:
        for request_id in step.num_scheduled_tokens.keys() & self._prompts.keys():
            # Offer in the prompt's last step, because an engine that goes idle takes no further
            # step.
            request = self._prompts[request_id].request
            computed = request.num_computed_tokens + step.num_scheduled_tokens[request_id]
            if request.max_tokens == 1 and computed == request.num_prompt_tokens:
                self._offer(
                    self._prompts[request_id], self._groups.manager.get_block_ids(request_id)
                )
        if self._lacks_room:
            self._lacks_room, now = False, time.monotonic()
            for offer in self._open.values():
                if now - offer.made_at < _GRACE_SECONDS:
                    break
                self._recall(offer)
        orders.sends, self._sends = self._sends, []
        orders.recalls, self._recalls = self._recalls, []

    def handle_report(self, report: WorkerReport) -> None:
        for number in report.expired & self._open.keys():
            self._open[number].expired = True
        self.holds.handle_report(report.ended)

    def record_metrics(self) -> None:
        self._shared.metrics.set("offer_blocks", self._budget.held_blocks)

    def finish_request(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for decode, or None if there is nothing to tell it."""
        request_id = request.request_id
        if (prompt := self._prompts.pop(request_id, None)) is None:
            return None
        completed, computed = request.status in _COMPLETED, request.num_computed_tokens
        # Recurrent state cannot be rewound, and a window's freed blocks cannot be recovered.
        has_all = (
            computed == prompt.tokens
            if self._groups.drops_old_tokens
            else computed >= prompt.tokens
        )
        if completed and has_all:
            self._offer(prompt, tables)
        self._budget.cancel(request_id)
        held = None if prompt.send is None else self._open.get(prompt.send)
        if held is not None and not completed:
            self._recall(held)
        # Even with no blocks to take, decode must learn which tokens stand for images.
        if not completed or (held is None and not request.mm_features):
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._shared.transfer_config.engine_id,
            "remote_request_id": request_id,
            "kvferry": self._describe(prompt, held).write(self._shared.options.secret.for_offers),
        }

    def _stop_at(self, request: Request, tokens: int) -> None:
        """Truncates the prompt, so that state and windows end just before decode's first token."""
        if request.prompt_token_ids is not None:
            del request.prompt_token_ids[tokens:]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        del request._all_token_ids[tokens:]
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        request.truncate_block_hashes(
            not_none(self._groups.layout.hash_block_size),
            self._shared.config.num_hash_lookahead_tokens,
        )

    def _offer(self, prompt: _PrefillRequest, tables: BlockTables) -> None:
        if prompt.blocks is None or prompt.send in self._open:
            return
        request_id = prompt.request.request_id
        identity = self._shared.identities[request_id]
        if not identity.shareable:
            reason = "its adapter or its weights have changed; reset the prefix cache after that"
            return self._withhold(prompt, "identity", reason)
        span_specs = self._groups.spans_to_offer(request_id, tables, prompt.tokens)
        blocks = list(
            dict.fromkeys(b for span_spec in span_specs for b in self._groups.blocks_of(span_spec))
        )
        if not self._budget.hold(request_id, blocks):
            return self._withhold(prompt, "size", "other offers hold all that offer_share allows")
        key, number = secrets.token_hex(16), next(self._shared.numbers)
        starts = {span_spec.section.name: span_spec.tokens.start for span_spec in span_specs}
        prompt.send, self._open[number] = number, _OpenOffer(key, starts, blocks, time.monotonic())
        self.holds.add(number, blocks, self._close)
        self._sends.append(Send(number, span_specs, key, identity.adapter))
        self._shared.metrics.count("offers_made")

    def _withhold(self, prompt: _PrefillRequest, label: str, reason: str) -> None:
        request_id, prompt.blocks = prompt.request.request_id, None
        self._budget.cancel(request_id)
        self._shared.metrics.count("offers_withheld", label)
        logger.warning("kvferry does not offer request %r: %s", request_id, reason)

    def _recall(self, offer: _OpenOffer) -> None:
        if not offer.recalled:
            offer.recalled = True
            self._recalls.append(offer.key)

    def _close(self, number: int) -> None:
        offer = self._open.pop(number)
        self._budget.release(offer.blocks)
        if offer.expired:
            self._shared.metrics.count("offers_expired")

    def _describe(self, prompt: _PrefillRequest, held: _OpenOffer | None) -> Offer:
        context = self._shared.identities[prompt.request.request_id].context
        offer = Offer(
            tokens=prompt.tokens,
            prompt=prompt_digest(context, tokens_of(prompt.request)[: prompt.tokens]),
            media=media_names(context),
            media_contents=media_contents(context),
            media_end=max((item.start + item.length for item in context.media), default=0),
        )
        if held is None:
            return offer
        return replace(
            offer,
            key=held.key,
            model=context.model,
            adapter=context.adapter,
            lease=self._shared.options.ttl,
            sources=dict(self._sources),
            starts=held.starts,
        )
