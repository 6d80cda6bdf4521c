"""The scheduler's side of prefill: follows a prompt that decode wants, and offers it."""

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from .._engine import logger
from .._engine.keys import media_contents, media_names, prompt_digest
from .._engine.offer import Offer
from .._engine.orders import SendProgress, StepOrders
from .._errors import InvalidArgument
from ._context import tokens_of
from ._open_offers import OfferState, OpenOffer, OpenOffers
from ._optional import not_none
from ._shared_state import BlockTables, SharedState, asks_for, has_completed, shared_id

# A step that computes fewer of a request's tokens sends them at its end, and not layer by layer.
_MIN_TOKENS_BY_LAYER = 512


def require_text_only(config: VllmConfig) -> None:
    """With `offer_early`, decode has a request before it can learn which tokens stand for images.

    It could then take another image's blocks from its own prefix cache.
    """
    model = config.model_config
    if model.supports_multimodal_inputs or model.enable_prompt_embeds:
        raise InvalidArgument(
            "offer_early is for prompts of text, but this engine also takes media or embeddings; "
            "drop the option, or use --language-model-only and no --enable-prompt-embeds"
        )


@dataclass
class _Prompt:
    request: Request
    tokens: int
    blocks: int | None
    """How many blocks the offer will hold; None if there will be no offer."""
    last_offer: OpenOffer | None = None
    allocated: bool = False
    """Whether the request has all its blocks, and should be offered in its first step."""

    @property
    def open_offer(self) -> OpenOffer | None:
        offer = self.last_offer
        return None if offer is None or offer.state is OfferState.ENDED else offer


class PrefillScheduler:
    """Decides when each prompt is offered, and what prefill answers about it."""

    def __init__(self, shared: SharedState, offers: OpenOffers) -> None:
        self._shared, self._groups, self._offers = shared, shared.groups, offers
        self._prompts: dict[str, _Prompt] = {}
        self._ticket = shared.announcements.ticket() if shared.options.offer_early else None

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._prompts

    def add_request(self, request: Request) -> None:
        config, limit = self._shared.config, self._offers.budget.limit
        if (
            not asks_for(request, "do_remote_decode")
            or not self._shared.transfer_config.is_kv_producer
        ):
            return
        # Decode computes at least the last token, for its logits.
        tokens = request.num_prompt_tokens - max(1, config.num_reprefillable_tokens)
        prompt = self._prompts[request.request_id] = _Prompt(request, max(0, tokens), None)
        if self._ticket is not None:
            self._shared.announcements.promise(request.request_id, shared_id(request))
        if tokens <= 0 or request.skip_reading_external_kv:
            return
        if (blocks := self._groups.blocks_to_offer(tokens)) > limit:
            reason = f"it needs {blocks} blocks, and offer_share allows {limit}"
            return self._withhold(prompt, "size", reason)
        prompt.blocks = blocks
        if self._groups.drops_old_tokens:
            self._stop_at(request, tokens)

    def has_room(self, request_id: str) -> bool:
        """Whether the request may start. It waits while its offer would not fit the budget."""
        prompt = self._prompts.get(request_id)
        if prompt is None or prompt.blocks is None or prompt.open_offer is not None:
            return True
        return self._offers.reserve(request_id, prompt.blocks)

    def on_started(self, request_id: str) -> None:
        """vLLM has allocated the blocks for the request's first step."""
        prompt = self._prompts.get(request_id)
        if prompt is not None and prompt.blocks is not None and self._ticket is not None:
            prompt.allocated = self._groups.allocate_ahead(request_id, prompt.tokens)

    def restart(self, request_id: str) -> None:
        """The request has no blocks. After a preemption, it will never fill those on offer."""
        if (prompt := self._prompts.get(request_id)) is not None:
            prompt.allocated = False
            self._cancel_if_filling(prompt)

    def add_orders(self, step: SchedulerOutput, orders: StepOrders) -> None:
        for request_id in step.preempted_req_ids or ():
            self.restart(request_id)
        for request_id in step.num_scheduled_tokens.keys() & self._prompts.keys():
            self._follow(self._prompts[request_id], step.num_scheduled_tokens[request_id], orders)

    def finish_request(self, request: Request, tables: BlockTables) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for decode, if there is anything to tell."""
        request_id = request.request_id
        prompt = self._prompts.pop(request_id)
        completed, computed = has_completed(request), request.num_computed_tokens
        self._cancel_if_filling(prompt)
        # Recurrent state cannot be rewound, and a window's freed blocks cannot be recovered.
        has_all = (
            computed == prompt.tokens
            if self._groups.drops_old_tokens
            else computed >= prompt.tokens
        )
        if completed and has_all:
            self._offer(prompt, tables)
        self._offers.budget.cancel(request_id)
        if not completed:
            if prompt.open_offer is not None:
                self._offers.recall(prompt.open_offer)
            self._shared.announcements.withdraw(request_id)
            return None
        self._announce(prompt)
        # Even with no blocks to take, decode must learn which tokens stand for images.
        if prompt.open_offer is None and not request.mm_features and self._ticket is None:
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._shared.transfer_config.engine_id,
            "remote_request_id": request_id,
            "kvferry": self._signed_offer(prompt),
            **self._fields_for_concurrent_routers(),
        }

    def _fields_for_concurrent_routers(self) -> dict[str, Any]:
        """vllm-router keeps these, and from then on sends a request to both engines at once."""
        if self._ticket is None:
            return {}
        host, _, port = self._shared.announcements.address.rpartition(":")
        return {
            "transfer_mode": "push",
            "remote_engine_id": self._ticket,
            "remote_host": host,
            "remote_port": int(port),
        }

    def _follow(self, prompt: _Prompt, scheduled: int, orders: StepOrders) -> None:
        """Adds the orders for a step that computes `scheduled` tokens of the prompt."""
        request = prompt.request
        request_id, computed = request.request_id, request.num_computed_tokens + scheduled
        # Offer in the prompt's last step at the latest: an idle engine takes no further step.
        is_last = request.max_tokens == 1 and computed == request.num_prompt_tokens
        if prompt.allocated or is_last:
            tables = self._groups.manager.get_block_ids(request_id)
            self._offer(prompt, tables, ready=not prompt.allocated)
            prompt.allocated = False
            self._announce(prompt)
        if not self._shared.identities[request_id].shareable:
            self._cancel_if_filling(prompt)
        if (offer := prompt.last_offer) is not None and offer.state is OfferState.FILLING:
            tokens = min(computed, prompt.tokens)
            if tokens == prompt.tokens:
                offer.enter(OfferState.READY)
            by_layer = scheduled >= _MIN_TOKENS_BY_LAYER
            orders.progress.append(SendProgress(offer.number, tokens, by_layer))

    def _cancel_if_filling(self, prompt: _Prompt) -> None:
        if (offer := prompt.last_offer) is not None and offer.state is OfferState.FILLING:
            self._offers.cancel(offer)
            prompt.last_offer = None

    def _announce(self, prompt: _Prompt) -> None:
        announcements, request_id = self._shared.announcements, prompt.request.request_id
        if announcements.is_promised(request_id):
            announcements.announce(request_id, self._signed_offer(prompt))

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

    def _decode_has_answered(self, prompt: _Prompt) -> bool:
        """Decode may read or decline an announced offer before the request has finished here."""
        offer = prompt.last_offer
        has_ended = offer is not None and offer.state is OfferState.ENDED and not offer.expired
        return has_ended and self._ticket is not None

    def _offer(self, prompt: _Prompt, tables: BlockTables, ready: bool = True) -> None:
        if prompt.blocks is None or prompt.open_offer or self._decode_has_answered(prompt):
            return
        request_id = prompt.request.request_id
        if not self._shared.identities[request_id].shareable:
            reason = "its adapter or its weights have changed; reset the prefix cache after that"
            return self._withhold(prompt, "identity", reason)
        prompt.last_offer = self._offers.open(request_id, tables, prompt.tokens, ready=ready)
        if prompt.last_offer is None:
            self._withhold(prompt, "size", "other offers hold all that offer_share allows")

    def _withhold(self, prompt: _Prompt, label: str, reason: str) -> None:
        request_id, prompt.blocks = prompt.request.request_id, None
        self._offers.budget.cancel(request_id)
        self._shared.metrics.count("offers_withheld", label)
        logger.warning("kvferry does not offer request %r: %s", request_id, reason)

    def _signed_offer(self, prompt: _Prompt) -> str:
        context = self._shared.identities[prompt.request.request_id].context
        offer = Offer(
            tokens=prompt.tokens,
            prompt=prompt_digest(context, tokens_of(prompt.request)[: prompt.tokens]),
            media=media_names(context),
            media_contents=media_contents(context),
            media_end=max((item.start + item.length for item in context.media), default=0),
        )
        return self._offers.sign(offer, context, prompt.open_offer, self._shared.options.ttl)
