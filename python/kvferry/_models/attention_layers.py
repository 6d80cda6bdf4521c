"""Reads the planes of attention layers from a config."""

from dataclasses import replace

from .._checks import invalid_value
from .._errors import InvalidArgument
from . import planes
from .config import MAX_TOKENS, Config
from .dtypes import kv_dtype, kv_quantization, model_dtype
from .shapes import Layers, Planes, PlaneShape

# A quantized sparse latent has an fp32 scale for this many values.
_VALUES_PER_LATENT_SCALE = 128


def query_heads(config: Config) -> int:
    return config.count("num_attention_heads", "n_head")


def kv_heads(config: Config) -> int:
    return config.optional_count("num_key_value_heads") or query_heads(config)


def head_dim(config: Config) -> int:
    return config.optional_count("head_dim", "attention_head_dim") or _derived_head_dim(config)


def window(config: Config) -> int:
    return config.count("sliding_window", maximum=MAX_TOKENS)


def _derived_head_dim(config: Config) -> int:
    heads, hidden = query_heads(config), config.count("hidden_size", "n_embd", "n_embed")
    if hidden % heads:
        raise InvalidArgument(
            f"it has no head_dim, and hidden_size {hidden} is no multiple of {heads} heads"
        )
    return hidden // heads


def full(config: Config, layers: Layers) -> Planes:
    return planes.attention(layers, kv_heads(config), head_dim(config), kv_dtype(config))


def sliding(config: Config, layers: Layers) -> Planes:
    heads, dim = kv_heads(config), head_dim(config)
    return planes.attention(layers, heads, dim, kv_dtype(config), window=window(config))


def chunked(config: Config, layers: Layers) -> Planes:
    """A token attends only within its chunk, so no more than one chunk is ever needed."""
    heads, dim = kv_heads(config), head_dim(config)
    chunk = config.count("attention_chunk_size", maximum=MAX_TOKENS)
    return planes.attention(layers, heads, dim, kv_dtype(config), window=chunk)


def _with_kv_heads(config: Config, layers: Layers, heads: int) -> Planes:
    """For older models, which ignore `head_dim` and `num_key_value_heads`: both must agree."""
    dim = _derived_head_dim(config)
    config.expect("head_dim", dim)
    config.expect("num_key_value_heads", heads)
    return planes.attention(layers, heads, dim, kv_dtype(config))


def grouped_query(config: Config, layers: Layers) -> Planes:
    return _with_kv_heads(config, layers, kv_heads(config))


def multi_head(config: Config, layers: Layers) -> Planes:
    return _with_kv_heads(config, layers, query_heads(config))


def multi_query(config: Config, layers: Layers) -> Planes:
    return _with_kv_heads(config, layers, 1 if config.flag("multi_query") else query_heads(config))


def falcon(config: Config, layers: Layers) -> Planes:
    heads = config.optional_count("num_kv_heads", "n_head_kv") or query_heads(config)
    # The new architecture has grouped queries, although its configs still set multi_query.
    single, grouped = config.flag("multi_query"), config.flag("new_decoder_architecture")
    return _with_kv_heads(config, layers, 1 if single and not grouped else heads)


def chatglm(config: Config, layers: Layers) -> Planes:
    grouped = config.flag("multi_query_attention")
    heads = config.count("multi_query_group_num") if grouped else query_heads(config)
    config.expect("kv_channels", _derived_head_dim(config))
    return _with_kv_heads(config, layers, heads)


def mimo_full(config: Config, layers: Layers) -> Planes:
    heads, dim, value_dim = kv_heads(config), config.count("head_dim"), config.count("v_head_dim")
    return planes.attention(layers, heads, dim, kv_dtype(config), value_dim=value_dim)


def mimo_sliding(config: Config, layers: Layers) -> Planes:
    """Published configs have the swa_ fields; configs that transformers writes imply them."""
    return planes.attention(
        layers,
        config.optional_count("swa_num_key_value_heads") or 2 * kv_heads(config),
        config.optional_count("swa_head_dim") or config.count("head_dim"),
        kv_dtype(config),
        value_dim=config.optional_count("swa_v_head_dim") or config.count("v_head_dim"),
        window=config.optional_count("sliding_window_size", maximum=MAX_TOKENS) or window(config),
    )


def gemma4_full(config: Config, layers: Layers) -> Planes:
    """K and V are both stored even with attention_k_eq_v, since only K is rotated."""
    if "per_layer_config" in config:
        heads, dim = _overridden_shape(config, layers)
    else:
        shared = config.flag("attention_k_eq_v")
        own_heads = config.optional_count("num_global_key_value_heads") if shared else None
        heads, dim = own_heads or kv_heads(config), config.count("global_head_dim")
    return planes.attention(layers, heads, dim, kv_dtype(config))


def _overridden_shape(config: Config, layers: Layers) -> tuple[int, int]:
    """The KV heads and head size that per_layer_config gives to all of `layers`."""
    overrides = config.section("per_layer_config")
    # Layer numbers are strings, which transformers pads with zeros.
    keys = {key.lstrip("0") or "0": key for key in config.get("per_layer_config")}
    count = len(config.items("layer_types"))
    for layer in range(
        count - (config.optional_count("num_kv_shared_layers", minimum=0) or 0), count
    ):
        # Mark the field as read: a shared layer has no cache, so its shape does not matter.
        overrides.get(keys.get(str(layer), ""))
    shapes = set()
    for number in map(str, layers):
        own = overrides.section(keys.get(number, number))
        heads = own.optional_count("num_key_value_heads") or kv_heads(config)
        shapes.add((heads, own.optional_count("head_dim") or head_dim(config)))
    if len(shapes) > 1:
        stated = config.get("per_layer_config")
        raise invalid_value("per_layer_config", stated, "one shape for all full_attention layers")
    return shapes.pop()


def nemotron_nas(config: Config, layers: Layers) -> Planes:
    """Each layer has its own number of KV heads, or no attention at all."""
    blocks = config.items("block_configs", len(layers))
    found: list[PlaneShape] = []
    for layer in layers:
        own = config.nest(f"block_configs.{layer}", blocks[layer]).section("attention")
        absent = [own.flag("no_op"), own.flag("replace_with_linear")]
        group = own.optional_count("n_heads_in_group")
        if any(absent):
            continue
        if group is None or query_heads(config) % group:
            raise invalid_value(
                "n_heads_in_group", group, f"a divisor of {query_heads(config)} heads"
            )
        heads = query_heads(config) // group
        pair = planes.attention([layer], heads, head_dim(config), kv_dtype(config))
        found += (replace(plane, name=f"{plane.name}_{heads}_heads") for plane in pair)
    return tuple(found)


def indexed(config: Config, layers: Layers) -> Planes:
    """MiniMax M3's sparse attention: K and V, and one index key that every rank holds."""
    section = config.section("sparse_attention_config")
    section.expect("use_sparse_attention", True)
    if "sparse_disable_index_value" in section:
        disabled = section.items("sparse_disable_index_value")
        if len(disabled) <= layers[-1] or not all(disabled[layer] for layer in layers):
            raise invalid_value("sparse_disable_index_value", disabled, "1 for every sparse layer")
    dim = section.optional_count("sparse_index_dim") or config.count("index_head_dim")
    return (*full(config, layers), PlaneShape("index_key", layers, dim, dtype=model_dtype(config)))


def latent(config: Config, layers: Layers) -> Planes:
    """Multi-head latent attention: one vector per token, which every rank holds."""
    dim = config.count("kv_lora_rank") + config.count("qk_rope_head_dim", minimum=0)
    return (PlaneShape("latent", layers, dim, dtype=kv_dtype(config)),)


def indexed_latent(config: Config, layers: Layers) -> Planes:
    """DeepSeek Sparse Attention: a latent, and index keys in layers that run their own top-k."""
    (plane,) = latent(config, layers)
    if kv_quantization(config):
        # The sparse kernels' fp8 format keeps scales in the row, and rotary values in bf16.
        rank = config.count("kv_lora_rank")
        scales = -(-rank // _VALUES_PER_LATENT_SCALE)
        plane = replace(plane, dim=rank + 4 * scales + 2 * (plane.dim - rank), dtype="uint8")
    selects = _selects_tokens(config, layers[-1] + 1)
    dim = config.count("index_head_dim")
    own = [layer for layer in layers if selects[layer]]
    return (plane, *(planes.indexer(own, dim) if own else ()))


def shared_indexed_latent(config: Config, layers: Layers) -> Planes:
    """Like `indexed_latent`, but a layer may read the latents of an earlier one."""
    plane, *index = indexed_latent(config, layers)
    if "kv_source_layers" in config:
        sources = config.items("kv_source_layers", len(layers))
        owners = config.layer_numbers("kv_source_layers", range(len(layers)))
        if any(sources[owner] != owner for owner in owners):
            raise invalid_value("kv_source_layers", sources, "layers that are their own source")
        plane = replace(plane, layers=sorted(owners))
    return (plane, *index)


def _selects_tokens(config: Config, count: int) -> list[bool]:
    """For each layer: False if it reuses an earlier layer's selection."""
    # In order of precedence. Configs state several of these at once.
    lists = [name for name in ("indexer_types", "index_topk_pattern") if config.get(name)]
    period = config.optional_count("index_topk_freq") or 1
    offset = config.optional_count("index_skip_topk_offset", minimum=0)
    if lists:
        meanings = {"full": True, "shared": False, "F": True, "S": False}
        return config.decode(lists[0], config.items(lists[0], count), meanings)
    first = 1 if offset is None else offset - 1
    return [layer <= first or (layer - first) % period == 0 for layer in range(count)]
