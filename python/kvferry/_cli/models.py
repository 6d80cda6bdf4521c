"""The shapes of models' caches."""

from collections.abc import Sequence
from dataclasses import dataclass

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "uint8": 1}


@dataclass(frozen=True)
class PlaneShape:
    name: str
    layers: Sequence[int]
    dim: int
    heads: int | None = None
    """None for a replicated plane."""
    dtype: str = "bfloat16"
    tokens_per_row: int = 1
    window: int | None = None
    state: bool = False
    follows: str | None = None
    """In a planar block, the plane whose rows come before this one's."""


@dataclass(frozen=True)
class Model:
    name: str
    planes: tuple[PlaneShape, ...]
    block_tokens: int = 16

    @property
    def layers(self) -> int:
        return max(plane.layers[-1] for plane in self.planes) + 1


def attention(layers: int, heads: int, dim: int, dtype: str = "bfloat16") -> tuple[PlaneShape, ...]:
    return tuple(PlaneShape(name, range(layers), dim, heads, dtype) for name in "kv")


def indexer(layers: range, dim: int = 128, tokens_per_row: int = 1) -> tuple[PlaneShape, ...]:
    """DeepSeek's planar block: fp8 keys, then their scales."""
    return (
        PlaneShape("index_key", layers, dim, None, "float8_e4m3fn", tokens_per_row),
        PlaneShape("index_scale", layers, 1, None, "float32", tokens_per_row, follows="index_key"),
    )


def _v4_latent(
    name: str, layers: range, ratio: int = 1, window: int | None = None
) -> tuple[PlaneShape, ...]:
    return (
        PlaneShape(name, layers, 576, None, "uint8", ratio, window),
        PlaneShape(f"{name}_scale", layers, 8, None, "uint8", ratio, window, follows=name),
    )


def state(name: str, layers: Sequence[int], dim: int, heads: int | None, dtype: str) -> PlaneShape:
    return PlaneShape(name, layers, dim, heads, dtype, state=True)


_MODELS = (
    Model("minimax-m3", (*attention(60, 4, 128), PlaneShape("index_key", range(3, 60), 128)), 128),
    Model("llama-3-70b", attention(80, 8, 128)),
    Model("deepseek-v3.2", (PlaneShape("latent", range(61), 576), *indexer(range(61))), 64),
    Model(
        "deepseek-v3.2-fp8",
        (PlaneShape("latent", range(61), 656, dtype="uint8"), *indexer(range(61))),
        64,
    ),
    Model(
        "deepseek-v4-pro",
        (
            *_v4_latent("c4", range(1, 61, 2), ratio=4),
            *indexer(range(1, 61, 2), tokens_per_row=4),
            *_v4_latent("c128", range(0, 61, 2), ratio=128),
            *_v4_latent("window", range(61), window=128),
            state("compressor", range(61), 16384, None, "float32"),
        ),
        256,
    ),
    Model(
        "gated-deltanet",
        (
            state("ssm", range(48), 128 * 128, 48, "float32"),
            state("conv_q", range(48), 3 * 128, 16, "bfloat16"),
            state("conv_k", range(48), 3 * 128, 16, "bfloat16"),
            state("conv_v", range(48), 3 * 128, 48, "bfloat16"),
        ),
    ),
)
PRESETS = {model.name: model for model in _MODELS}
