"""The scheduler's side of transfers: prefill offers a request, and decode takes the offer."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request, RequestStatus

from .._errors import Mismatch
from ._groups import Groups
from ._identity import images_digest, prompt_digest, set_apart
from ._messages import Decline, Orders, Rank, Receive, Send, Sources
from ._offer import Offer
from ._options import Options

logger = init_logger("vllm.kvferry")

_REMEMBERED_KEYS = 16384
_COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def _asks(request: Request, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


class Prefill:
    def __init__(
        self, config: VllmConfig, options: Options, groups: Groups, ranks: Sequence[Rank]
    ) -> None:
        self._config, self._options, self._groups = config, options, groups
        self._sources: Sources = defaultdict(list)
        for rank in ranks:
            for section in rank.specs:
                self._sources[section.name].append(rank.address)
        self._tokens: dict[str, int] = {}  # How many each request will offer.
        self._sends: list[Send] = []

    def admit(self, request: Request) -> None:
        config = self._config
        if not _asks(request, "do_remote_decode") or request.skip_reading_external_kv:
            return
        if not config.kv_transfer_config.is_kv_producer:
            logger.warning_once("kvferry offers no prefill, since kv_role is kv_consumer")
            return
        # Decode computes at least the last token, for its logits.
        tokens = request.num_prompt_tokens - max(1, config.num_reprefillable_tokens)
        if tokens <= 0:
            return
        self._tokens[request.request_id] = tokens
        if self._groups.forget:
            self._stop_at(request, tokens)

    def _stop_at(self, request: Request, tokens: int) -> None:
        """State cannot be wound back, nor a window's freed block be had again."""
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:tokens]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        del request._all_token_ids[tokens:]
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        request.truncate_block_hashes(
            self._groups.layout.hash_block_size, self._config.num_hash_lookahead_tokens
        )

    def finish(self, request: Request, tables: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        """The `kv_transfer_params` for decode, if the blocks are now on offer."""
        tokens = self._tokens.pop(request.request_id, None)
        if tokens is None or request.status not in _COMPLETED:
            return None
        computed = request.num_computed_tokens
        if computed < tokens or (self._groups.forget and computed != tokens):
            return None
        key = secrets.token_hex(16)
        places = self._groups.held(request.request_id, self._groups.sections, tables, range(tokens))
        self._sends.append(Send(request.request_id, key, places))
        starts = {place.section.name: place.tokens.start for place in places}
        digests = prompt_digest(request, tokens), images_digest(request)
        offer = Offer(key, tokens, *digests, dict(self._sources), starts)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._config.kv_transfer_config.engine_id,
            "remote_request_id": request.request_id,
            "kvferry": offer.write(self._options.secret),
        }

    def order(self, orders: Orders) -> None:
        orders.sends, self._sends = self._sends, []


class Decode:
    def __init__(self, options: Options, groups: Groups) -> None:
        self._options, self._groups = options, groups
        self._offers: dict[str, Offer] = {}  # By request, until each is taken or declined.
        self._loading: set[str] = set()
        # An offer serves one request, but parallel samples all bring the same.
        self._takers: dict[str, str] = {}
        self._behind: dict[str, str] = {}
        self._without_images: dict[str, int] = {}  # The tokens that each cannot compute.
        self._receives: list[Receive] = []
        self._declines: list[Decline] = []

    def admit(self, request: Request) -> None:
        if not _asks(request, "do_remote_prefill"):
            return
        name, text = request.request_id, request.kv_transfer_params.get("kvferry")
        if text is None:
            logger.warning_once("kvferry leaves offers of another connector's prefill alone")
            return
        try:
            offer = Offer.read(text, self._options.secret)
        except Mismatch as error:
            logger.warning("kvferry leaves request %s to be computed here: %s", name, error)
            return
        fits = (
            offer.tokens < request.num_tokens
            and offer.prompt == prompt_digest(request, offer.tokens)
            and images_digest(request) in (offer.images, "")
        )
        if fits and offer.images and not request.mm_features:
            # It has only the images' placeholders, which are the same for other images.
            set_apart(request, offer.key)
            self._without_images[name] = offer.tokens
        if not fits and not request.abort_immediately:
            logger.warning(
                "kvferry leaves request %s to be computed here: prefill had another prompt, "
                "image, adapter or cache salt",
                name,
            )
        if offer.key in self._takers:
            if fits:
                self._behind[name] = self._takers[offer.key]
            return
        self._takers[offer.key] = name
        if len(self._takers) > _REMEMBERED_KEYS:
            del self._takers[next(iter(self._takers))]
        self._offers[name] = offer
        if not fits:
            self.decline(name)

    def offered_tokens(self, name: str) -> int:
        return self._offers[name].tokens if name in self._offers else 0

    def must_wait(self, name: str) -> bool:
        """For the request that takes its offer, whose blocks the prefix cache will then have."""
        taker = self._behind.get(name)
        return taker != name and (taker in self._offers or taker in self._loading)

    def receive(self, name: str, tables: Sequence[Sequence[int]], tokens: range) -> None:
        offer = self._offers.pop(name)
        starts = {section: offer.starts.get(section.name, 0) for section in self._groups.sections}
        places = self._groups.to_load(name, starts, tables, tokens)
        self._receives.append(Receive(name, offer.key, offer.sources, places))
        self._loading.add(name)

    def decline(self, name: str) -> None:
        if (offer := self._offers.pop(name, None)) is not None:
            self._declines.append(Decline(offer.key, offer.sources))

    def will_compute(self, name: str, start: int) -> None:
        """vLLM gives a connector no way to end such a request."""
        if start < self._without_images.get(name, 0):
            logger.error("kvferry: request %s is computed without its images, so wrongly", name)

    def loaded(self, name: str) -> None:
        self._loading.discard(name)

    def finish(self, name: str) -> None:
        self.decline(name)
        self._behind.pop(name, None)
        self._without_images.pop(name, None)

    def order(self, orders: Orders) -> None:
        orders.receives, self._receives = self._receives, []
        orders.declines, self._declines = self._declines, []
