"""DeepSeek V4's cache, in the fp8 format that vLLM uses by default."""

from .._checks import invalid_value
from . import planes
from .config import Config
from .shapes import Layers, Planes, PlaneShape

BLOCK_TOKENS = 256
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
"""The tokens in one compressed row, by layer type. Layers with 0 have only the window."""

_HEAD_DIM = 512
_ROPE_DIM = 64
# Rotary values stay in bf16 and the rest are fp8, with one scale byte for every 64 and a pad byte.
_ROW_BYTES = (_HEAD_DIM - _ROPE_DIM) + 2 * _ROPE_DIM
_SCALE_BYTES = 8


def layer_planes(layers: Layers, ratio: int, window: int = 128, index_dim: int = 128) -> Planes:
    found = _latent("window", layers, window=window)
    if ratio:
        name = f"c{ratio}"
        found += (*_latent(name, layers, ratio), _compressor(name, layers, ratio, _HEAD_DIM))
    if ratio == 4:
        found += planes.indexer(layers, index_dim, ratio)
        found += (_compressor("index", layers, ratio, index_dim),)
    return found


def _latent(name: str, layers: Layers, ratio: int = 1, window: int | None = None) -> Planes:
    return (
        PlaneShape(name, layers, _ROW_BYTES, None, "uint8", ratio, window),
        PlaneShape(
            f"{name}_scale", layers, _SCALE_BYTES, None, "uint8", ratio, window, follows=name
        ),
    )


def _compressor(name: str, layers: Layers, ratio: int, dim: int) -> PlaneShape:
    """A value and a score for each of the last tokens, from which the next row is compressed."""
    # At 4:1 a token counts in two rows, which doubles both the tokens kept and their width.
    overlap = 2 if ratio == 4 else 1
    tokens, width = overlap * ratio, 2 * overlap * dim
    return planes.state(f"{name}_compressor", layers, tokens * width, None, "float32")


def layer_types(config: Config, count: int) -> list[str]:
    by_ratio = {ratio: kind for kind, ratio in RATIOS.items()}
    ratios = config.items("compress_ratios")
    if len(ratios) < count:  # The ratios of draft layers may follow.
        raise invalid_value("compress_ratios", ratios, f"a list of {count} or more")
    return config.decode("compress_ratios", ratios[:count], by_ratio)


def read(kind: str, config: Config, layers: Layers) -> Planes:
    # The row format and the compressor's kernels exist for these values only.
    config.expect("head_dim", _HEAD_DIM)
    config.expect("qk_rope_head_dim", _ROPE_DIM)
    config.expect("partial_rotary_factor", _ROPE_DIM / _HEAD_DIM)
    config.expect("num_key_value_heads", 1)
    config.expect("compress_rates", {name: ratio for name, ratio in RATIOS.items() if ratio})
    window, index_dim = config.count("sliding_window"), config.count("index_head_dim")
    return layer_planes(layers, RATIOS[kind], window, index_dim)
