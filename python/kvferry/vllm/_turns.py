"""Offers a finished conversation to the prefill of its next turn."""

from typing import Any

from vllm.utils.math_utils import round_down
from vllm.v1.request import Request

from .._engine.keys import PREFIX_STEP_TOKENS, prefix_digests
from .._engine.offer import Offer
from ._context import tokens_of
from ._open_offers import OpenOffers
from ._shared_state import BlockTables, SharedState, asks_for, tokens_at_end

# A next prompt most likely diverges from a turn near the end of its prompt, or of its reply.
_PREFIXES_AT_EACH_END = 16


def offer_turn(
    shared: SharedState, offers: OpenOffers, request: Request, tables: BlockTables
) -> dict[str, Any] | None:
    """Returns the `kv_transfer_params` for the next turn, if the request is offered."""
    seconds, step = shared.options.keep_turn_seconds, PREFIX_STEP_TOKENS
    # A window or a state cannot be rewound to where the next prompt diverges.
    if seconds is None or shared.groups.drops_old_tokens or request.resumable:
        return None
    lookahead = shared.config.num_hash_lookahead_tokens
    tokens = round_down(min(tokens_at_end(request), request.num_tokens - lookahead), step)
    if tokens <= 0 or not asks_for(request, "do_remote_prefill"):
        return None
    identity = shared.identities[request.request_id]
    if not identity.shareable:
        return None
    held = offers.open(request.request_id, tables, tokens, keep_seconds=seconds)
    if held is None:
        shared.metrics.count("offers_withheld", "size")
        return None
    ends = (tokens, min(tokens, round_down(request.num_prompt_tokens, step)))
    lengths = {end - back * step for end in ends for back in range(_PREFIXES_AT_EACH_END)}
    prefixes = prefix_digests(identity.context, tokens_of(request), sorted(lengths), lookahead)
    offer = Offer(tokens, prompt="", media="", media_contents="", media_end=0, prefixes=prefixes)
    return {
        "do_remote_prefill": False,
        "do_remote_decode": True,
        "kvferry": offers.sign(offer, identity.context, held, seconds),
    }
