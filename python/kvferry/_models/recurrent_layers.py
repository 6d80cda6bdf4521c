"""Reads the planes of recurrent layers, whose state has a fixed size, from a config."""

from .._checks import invalid_value
from . import attention_layers, planes
from .config import Config
from .dtypes import model_dtype, ssm_dtype
from .shapes import Layers, Planes


def gated_delta_net(config: Config, layers: Layers) -> Planes:
    return planes.delta_net(
        layers,
        key_heads=config.count("linear_num_key_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_heads=config.count("linear_num_value_heads"),
        value_dim=config.count("linear_value_head_dim"),
        kernel=config.count("linear_conv_kernel_dim"),
        dtype=model_dtype(config),
        ssm_dtype=ssm_dtype(config),
    )


def kimi_delta_attention(config: Config, layers: Layers) -> Planes:
    """Published configs nest these fields in a section; transformers writes them flat."""
    section = config.section("linear_attn_config")

    def count(nested: str, flat: str) -> int:
        stated = config.optional_count(flat)
        return stated if stated and nested not in section else section.count(nested)

    heads, dim = count("num_heads", "linear_num_heads"), count("head_dim", "linear_head_dim")
    return planes.delta_net(
        layers,
        key_heads=heads,
        key_dim=dim,
        value_heads=heads,
        value_dim=dim,
        kernel=count("short_conv_kernel_size", "linear_conv_kernel_dim"),
        dtype=model_dtype(config),
        ssm_dtype=ssm_dtype(config),
    )


def _mamba2(config: Config, layers: Layers, heads: int, head_dim: int) -> Planes:
    return planes.mamba2(
        layers,
        heads=heads,
        head_dim=head_dim,
        groups=config.count("n_groups", "mamba_n_groups"),
        state_size=config.count("ssm_state_size", "state_size", "mamba_d_state"),
        kernel=config.count("conv_kernel", "mamba_d_conv"),
        dtype=model_dtype(config),
        ssm_dtype=ssm_dtype(config),
    )


def mamba2(config: Config, layers: Layers) -> Planes:
    return _mamba2(config, layers, config.count("num_heads"), config.count("head_dim"))


def nemotron_mamba2(config: Config, layers: Layers) -> Planes:
    return _mamba2(config, layers, config.count("mamba_num_heads"), config.count("mamba_head_dim"))


def bamba_mamba2(config: Config, layers: Layers) -> Planes:
    """Granite 4 and Falcon H1 use Bamba's field names too."""
    heads = config.count("mamba_n_heads")
    channels = config.optional_count("mamba_d_ssm") or _expanded_size(config)
    if channels % heads:
        raise invalid_value("mamba_n_heads", heads, f"a divisor of the {channels} channels")
    if config.get("mamba_d_head") != "auto":
        config.expect("mamba_d_head", channels // heads)
    return _mamba2(config, layers, heads, channels // heads)


def mamba2_and_attention(config: Config, layers: Layers) -> Planes:
    return attention_layers.full(config, layers) + bamba_mamba2(config, layers)


def _expanded_size(config: Config) -> int:
    return config.count("mamba_expand") * config.count("hidden_size")


def short_convolution(config: Config, layers: Layers) -> Planes:
    """LFM2's convolution has no heads, so each channel counts as a head."""
    kernel, channels = config.count("conv_L_cache"), config.count("hidden_size")
    config.expect("conv_dim", channels)
    return planes.convolution(layers, kernel, model_dtype(config), x=(channels, 1))
