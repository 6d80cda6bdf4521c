"""Extracts the `KeyContext` of a vLLM request: what its cache depends on besides token ids."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta
from vllm.v1.request import Request

from .._engine.identity import digest_of, encode, unique_digest
from .._engine.keys import KeyContext, MediaItem, Tokens
from ._configuration import media_settings_digest
from ._optional import not_none


def tokens_of(request: Request) -> Tokens:
    tokens: Any = request._all_token_ids  # A buffer of int32, which vLLM types as a list.
    return np.frombuffer(tokens, np.int32).astype(np.int64)


def isolate_request(request: Request, salt: str) -> None:
    """Adds `salt`, so that the request shares blocks and pages only with others that have it."""
    request.cache_salt = encode([request.cache_salt, salt]).decode()
    request.block_hashes.clear()
    request.update_block_hashes()


def _tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(encode([str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]))
    digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _embeddings_digest(request: Request, start: int, stop: int) -> str:
    rows = not_none(request.prompt_embeds)[start:stop]
    if not len(rows):
        return ""
    if request.prompt_is_token_ids is None:
        return _tensor_digest(rows)
    return digest_of([_tensor_digest(rows), request.prompt_is_token_ids[start : start + len(rows)]])


def _content(data: Any) -> Any:
    """An item's processed inputs, with digests in place of tensors."""
    if isinstance(data, torch.Tensor):
        return _tensor_digest(data)
    if isinstance(data, Mapping):
        return {name: _content(field.data) for name, field in data.items()}
    if isinstance(data, list | tuple):
        return [_content(item) for item in data]
    return data if isinstance(data, bool | int | float | str) else unique_digest()


class ContextReader:
    """Reads requests' salts, media and embeddings, under one engine's configuration."""

    def __init__(self, config: VllmConfig) -> None:
        self._config, self._settings = config, media_settings_digest(config)
        media = config.model_config.multimodal_config
        # With the "shm" processor cache, an item's data is only an address that workers resolve.
        self._has_contents = media is not None and media.mm_processor_cache_type != "shm"
        # With the processor cache and the prefix cache both off, vLLM's item ids are counters that
        # restart from 0 in each engine.
        self._ids_are_counters = (
            media is not None
            and media.mm_processor_cache_gb == 0
            and not config.cache_config.enable_prefix_caching
        )

    def isolate_if_positions_shifted(self, request: Request) -> None:
        """vLLM lets a client shift a request's rotary positions, which changes all its rows."""
        delta = get_transferred_mrope_position_delta(self._config, request.sampling_params)
        if delta and all(each.modality == "prompt_embeds" for each in request.mm_features):
            isolate_request(request, f"positions shifted by {delta}")

    def read(self, request: Request) -> KeyContext:
        """Omits the model and the adapter, which may change while the request waits."""
        has_embeddings = request.prompt_embeds is not None
        return KeyContext(
            salt=request.cache_salt or "",
            media=tuple(map(self._media, request.mm_features)),
            embeddings=partial(_embeddings_digest, request) if has_embeddings else None,
        )

    def _media(self, feature: Any) -> MediaItem:
        content, data = "", feature.data
        if data is not None and not feature.is_metadata_only and self._has_contents:
            # vLLM's processor cache gives the same object to each request that has this item.
            if not hasattr(data, "kvferry_digest"):
                data.kvferry_digest = digest_of(_content(data))
            content = data.kvferry_digest
        name = (content or unique_digest()) if self._ids_are_counters else feature.identifier
        place = feature.mm_position
        named = digest_of([self._settings, feature.modality, name])
        return MediaItem(place.offset, place.length, named, content)
