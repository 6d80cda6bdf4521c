"""What makes two caches the same: the model, and a request's tokens with their context."""

import hashlib
import json
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request

from .._keys import page_keys


def _weights(model: Any) -> str:
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    place = model.model_weights or model.model  # The first, if it was fetched to a temporary one.
    return f"{place}@{revision}" if revision else str(place)


def model_identity(config: VllmConfig, name: str | None) -> str:
    """`name` stands for the weights, where their path differs between hosts."""
    model, speculation = config.model_config, config.speculative_config
    rope = json.dumps(getattr(model.hf_text_config, "rope_parameters", None), sort_keys=True)
    overrides = model.hf_overrides
    if callable(overrides):
        overrides = getattr(overrides, "__qualname__", type(overrides).__qualname__)
    draft = speculation and speculation.draft_model_config
    if draft is model:  # Drafts that need no model, such as n-grams, leave the cache as it is.
        draft = None
    traits = {
        "dummy": config.load_config.load_format == "dummy",
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "overrides": overrides and json.dumps(overrides, sort_keys=True, default=str),
        # These two scale positions by the length that the engine serves.
        "max_model_len": ("longrope" in rope or "dynamic" in rope) and model.max_model_len,
        "speculation": draft and (speculation.method if name else _weights(draft)),
    }
    return " ".join([name or _weights(model), *(f"{k}={v}" for k, v in traits.items() if v)])


def prompt_digest(request: Request, tokens: int) -> str:
    """Of what prefill and decode must agree on: all but an adapter's path."""
    extras, _ = generate_block_hash_extra_keys(request, 0, tokens, 0)
    context = [extra[:2] if extra[0] == "lora" else extra for extra in extras or ()]
    digest = hashlib.sha256(ascii(context).encode())
    digest.update(np.asarray(request.all_token_ids[:tokens], "<i8").tobytes())
    return digest.hexdigest()


class PageKeys:
    """A request's keys in the store, made as it grows. They do not depend on a block size."""

    def __init__(self, request: Request, page_tokens: int, lookahead: int, salt: bytes) -> None:
        self._request, self._page_tokens, self._lookahead = request, page_tokens, lookahead
        self._salt = salt
        self._keys: list[bytes] = []
        self._feature = 0

    def up_to(self, tokens: int) -> list[bytes]:
        request, size = self._request, self._page_tokens
        pages = tokens // size
        for start in range(len(self._keys) * size, pages * size, size):
            stop = start + size
            # Adapter, salt, images and embeddings, as vLLM's own prefix cache tells them apart.
            context, self._feature = generate_block_hash_extra_keys(
                request, start, stop, self._feature
            )
            # A draft model's rows depend on the tokens after them.
            following = list(request.all_token_ids[stop : stop + self._lookahead])
            self._keys += page_keys(
                request.all_token_ids[start:stop],
                size,
                salt=self._keys[-1] if self._keys else self._salt,
                extra=ascii((context, following)),
            )
        return self._keys[:pages]
