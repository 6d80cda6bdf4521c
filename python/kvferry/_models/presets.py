"""Models that `--model` knows by name."""

from . import deepseek_v4
from .planes import attention, delta_net, indexer, merge
from .shapes import Model, PlaneShape

_V4_PRO = (
    *deepseek_v4.layer_planes(range(2, 61, 2), ratio=4),
    *deepseek_v4.layer_planes((0, *range(1, 61, 2)), ratio=128),
)
_MODELS = (
    Model(
        "minimax-m3",
        (*attention(range(60), 4, 128), PlaneShape("index_key", range(3, 60), 128)),
        128,
    ),
    Model("llama-3-70b", attention(range(80), 8, 128)),
    Model("qwen3-4b", attention(range(36), 8, 128)),
    Model("deepseek-v3.2", (PlaneShape("latent", range(61), 576), *indexer(range(61))), 64),
    Model(
        "deepseek-v3.2-fp8",
        (PlaneShape("latent", range(61), 656, dtype="uint8"), *indexer(range(61))),
        64,
    ),
    Model("deepseek-v4-pro", merge(_V4_PRO), deepseek_v4.BLOCK_TOKENS),
    Model(
        "gated-deltanet",
        delta_net(range(48), key_heads=16, key_dim=128, value_heads=48, value_dim=128, kernel=4),
    ),
)
PRESETS = {model.name: model for model in _MODELS}
