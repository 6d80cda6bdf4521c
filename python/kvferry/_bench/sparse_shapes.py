"""The sizes that the CPU and GPU parts of the `sparse` suite share."""

from typing import Any

from .._cache import Cache, Plane

K, SLOTS, ROW_BYTES, TOKENS, BLOCK_TOKENS = 2048, 4096, 656, 131072, 64
REQUESTS = (1, 8, 64)
PERSISTENT_SHARE = 0.25
"""The share of a score's variance that stays from step to step."""


def latents(layers: list[Any]) -> Cache:
    return Cache([Plane("latent", layers, axes="block token dim", replicated=True)])
