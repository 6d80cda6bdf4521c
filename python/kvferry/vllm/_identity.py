"""What makes two caches the same: the model, and a request's tokens with their context."""

import hashlib
import json
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request

from .._keys import page_keys

_PROVENANCE = ("_name_or_path", "transformers_version")


def _weights(model: Any) -> str:
    revision = getattr(model.revision, "resolved", model.revision)  # The commit, not the branch.
    place = model.model_weights or model.model  # The first, if it was fetched to a temporary one.
    return f"{place}@{revision}" if revision else str(place)


def _overrides(model: Any) -> str:
    if not callable(model.hf_overrides):
        return json.dumps(model.hf_overrides, sort_keys=True, default=str)
    # A function is known by its result: closures and lambdas share their names.
    result = {k: v for k, v in model.hf_config.to_dict().items() if k not in _PROVENANCE}
    return hashlib.sha256(json.dumps(result, sort_keys=True, default=str).encode()).hexdigest()


def model_identity(config: VllmConfig, name: str | None) -> str:
    """`name` stands for the weights, where their path differs between hosts."""
    model, speculation = config.model_config, config.speculative_config
    rope = json.dumps(getattr(model.hf_text_config, "rope_parameters", None), sort_keys=True)
    draft = speculation and speculation.draft_model_config
    if draft is model:  # Drafts that need no model, such as n-grams, leave the cache as it is.
        draft = None
    traits = {
        "dummy": config.load_config.load_format == "dummy",
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "overrides": model.hf_overrides and _overrides(model),
        # These two scale positions by the length that the engine serves.
        "max_model_len": ("longrope" in rope or "dynamic" in rope) and model.max_model_len,
        "speculation": draft and (speculation.method if name else _weights(draft)),
    }
    return " ".join([name or _weights(model), *(f"{k}={v}" for k, v in traits.items() if v)])


def prompt_digest(request: Request, tokens: int) -> str:
    """Of what prefill and decode must agree on: all but an adapter's path, and the images."""
    extras, _ = generate_block_hash_extra_keys(request, 0, tokens, 0)
    context = [e[:2] if e[0] == "lora" else e for e in extras or () if e[0] != "mm"]
    digest = hashlib.sha256(ascii(context).encode())
    digest.update(np.asarray(request.all_token_ids[:tokens], "<i8").tobytes())
    return digest.hexdigest()


def images_digest(request: Request) -> str:
    """Of its images, sounds and videos; empty if it has none."""
    images = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    return hashlib.sha256(ascii(images).encode()).hexdigest() if images else ""


def set_apart(request: Request, salt: str) -> None:
    """From then on it shares blocks and pages only with requests that were given this salt."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()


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
