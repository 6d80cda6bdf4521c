"""What an SGLang request's cache depends on, and what kvferry remembers about the request."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sglang.srt.managers.req import _unescape_causal_extra_key

from .._engine.identity import digest_of, encode
from .._engine.keys import KeyContext, MediaItem, Tokens


@dataclass
class Provenance:
    """Where a request's rows come from. It is the request's member `kvferry_provenance`."""

    epoch: int
    """The weights' epoch when the request last held no rows."""
    is_stale: bool = False


def tokens_of(request: Any) -> Tokens:
    parts = (request.origin_input_ids, request.output_ids)
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def media_of(request: Any) -> list[Any]:
    return [] if request.multimodal_inputs is None else request.multimodal_inputs.mm_items


def key_context(request: Any, adapter: str | None) -> KeyContext | None:
    """All but the model. None if the request's rows depend on something that keys cannot name."""
    items = media_of(request)
    if (
        adapter is None
        or request.input_embeds is not None
        or request.positional_embed_overrides is not None
        or request.bidir_prefix_len >= 0
        or request.session is not None  # A session may rewrite its tokens.
        or any(item.cache_key is None or not item.offsets for item in items)
    ):
        return None
    # With media, SGLang's salt has whatever their rows depend on besides what precedes them.
    salt = (request.cache_salt if items else request._user_cache_salt) or ""
    extra_key = (_unescape_causal_extra_key(request.extra_key) or "").removesuffix(
        request.lora_id or ""
    )
    media = tuple(
        MediaItem(int(first), int(last - first + 1), digest_of(item.cache_key), "")
        for item in items
        for first, last in item.offsets
    )
    if extra_key:
        salt = encode([salt, extra_key]).decode()
    return KeyContext(adapter=adapter, salt=salt, media=media)
