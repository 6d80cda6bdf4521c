"""A model's cache, described without any memory or parallel layout."""

from collections.abc import Sequence
from dataclasses import dataclass

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "uint8": 1}

Layers = Sequence[int]
"""Layer numbers, in ascending order."""


@dataclass(frozen=True)
class PlaneShape:
    name: str
    layers: Layers
    dim: int
    heads: int | None = None
    """None for a replicated plane."""
    dtype: str = "bfloat16"
    tokens_per_row: int = 1
    window: int | None = None
    state: bool = False
    follows: str | None = None
    """In a planar block, the plane whose rows come before this one's."""


Planes = tuple[PlaneShape, ...]


@dataclass(frozen=True)
class Model:
    name: str
    planes: Planes
    block_tokens: int = 16
    min_layers: int = 0
    """The last layers may have no cache, but pipeline stages count them too."""

    @property
    def layers(self) -> int:
        return max(self.min_layers, *(plane.layers[-1] + 1 for plane in self.planes))
