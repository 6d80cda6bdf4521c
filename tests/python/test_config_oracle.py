"""Every model type against the cache that transformers leaves after a forward pass."""

import json
from collections import Counter

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModel

import kvferry as kv
from kvferry._models.model_types import MODEL_TYPES
from kvferry._models.read import read_model

# Older releases cache some models' keys once for each query head, and name some layers otherwise.
pytest.importorskip("transformers", minversion="5.27")

TOKENS = 11
# No two sizes that could be mistaken for each other are equal.
SIZES = {
    "hidden_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "n_embd": 48,
    "n_layer": 6,
    "n_head": 4,
    "v_head_dim": 10,
    "sliding_window": 7,
    "attention_chunk_size": 5,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "index_head_dim": 32,
    "num_kv_shared_layers": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
    "linear_num_heads": 3,
    "linear_head_dim": 8,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "mamba_n_heads": 6,
    "mamba_d_ssm": 60,
    "mamba_n_groups": 2,
    "mamba_d_state": 5,
    "n_groups": 2,
    "ssm_state_size": 5,
    "state_size": 5,
}
# These do not change the cache, and are set so that the models are small.
OTHER_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "ffn_dim"), 16),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 8),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 8),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 2),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "num_experts_per_token"), 1),
    **dict.fromkeys(("n_group", "num_expert_group", "topk_group"), 1),
    **dict.fromkeys(("q_lora_rank", "chunk_size", "mamba_chunk_size", "rotary_dim"), 8),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "index_n_heads": 2,
}
MIXED = ["sliding_attention", "full_attention"] * 3


def multimodal_rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma3n": {"num_hidden_layers": 7},
    "gemma4": {"layer_types": MIXED, "global_head_dim": 32},
    "gemma4_unified": {
        "layer_types": MIXED,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm4v": multimodal_rope(2, 2, 2),
    "glm4v_moe": multimodal_rope(1, 1, 1),
    "glm_moe_dsa": {"index_topk_freq": 3},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention"] * 2},
    "lfm2": {"full_attn_idxs": [2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 6},
    "minimax_m3_vl": {"layer_types": ["full_attention"] * 2 + ["indexed_attention"] * 4},
    "mistral_large4": {
        "kv_source_layers": [0, 0, 2, 2, 2, 5],
        "index_topk_freq": 2,
        # Without rotary embeddings transformers stores a narrower latent. vLLM pads it, as we do.
        "no_rope_layers": [1] * 6,
    },
    "nemotron_h": {"hybrid_override_pattern": "M*EM-E", "sliding_window": None},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen2_5_vl": multimodal_rope(2, 2, 2),
    "qwen3_vl_moe": {"sliding_window": None},
    "qwen2_vl": multimodal_rope(2, 2, 2),
}


def tiny_config(name):
    kind = CONFIG_MAPPING[f"{name}_text" if f"{name}_text" in CONFIG_MAPPING else name]
    usual = kind().to_dict()
    sizes = {field: size for field, size in (SIZES | OTHER_SIZES).items() if field in usual}
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": sizes["num_attention_heads"]}
        sizes.pop("head_dim", None)
    return kind(**sizes | SETTINGS.get(name, {}))


def measured(config):
    """The number of values in each layer's cache after a forward pass, by kind of data."""
    model = AutoModel.from_config(config).eval()
    with torch.no_grad():
        output = model(input_ids=torch.ones(1, TOKENS, dtype=torch.long), use_cache=True)
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    found = Counter()
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            window = getattr(layer, "sliding_window", None)
            for tensor in (layer.keys, layer.values):
                _, heads, _, dim = tensor.shape
                found[number, "token", heads, window] += dim
        for keys in getattr(layer, "compressed_states", {}).values():
            found[number, "index"] += keys.shape[-1]
        for state in getattr(layer, "recurrent_states", {}).values():
            found[number, "ssm"] += 0 if state is None else state.numel()
        for inputs in getattr(layer, "conv_states", {}).values():
            # transformers also keeps the oldest input, which the next step does not read.
            found[number, "conv"] += 0 if inputs is None else inputs[..., 1:].numel()
    return +found


def worked_out(fields):
    """The same counts as `measured`, from kvferry's reading of the config."""
    found = Counter()
    for plane in read_model("model", fields).planes:
        for number in plane.layers:
            if plane.state:
                found[number, plane.name.partition("_")[0]] += plane.dim * plane.heads
            elif plane.name == "index_key":
                found[number, "index"] += plane.dim
            elif plane.name != "index_scale":  # transformers does not quantize its keys.
                found[number, "token", plane.heads or 1, plane.window] += plane.dim
    return found


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


# DeepSeek V4 is sized in vLLM's format. test_config.py covers it, and the types with remote code.
COMPARED = [name for name in MODEL_TYPES if name in CONFIG_MAPPING and name != "deepseek_v4"]


@pytest.mark.parametrize("name", COMPARED)
def test_the_planes_are_what_a_forward_pass_leaves(name):
    config = tiny_config(name)
    assert worked_out(saved(config)) == measured(config)


@pytest.mark.parametrize("name", COMPARED)
def test_an_absent_field_is_named_or_filled_in_as_transformers_would(name):
    config = tiny_config(name)
    whole = saved(config)
    fields = ("num_key_value_heads", "head_dim", "sliding_window", "attention_chunk_size")
    others = ("layer_types", "num_kv_shared_layers", "multi_query", "mamba_d_ssm", "indexer_types")
    for field in whole.keys() & {*fields, *others}:
        partial = {key: value for key, value in whole.items() if key != field}
        partial.pop("time_step_limit", None)  # from_dict cannot read infinity as JSON has it.
        try:
            ours = worked_out(partial)
        except kv.InvalidArgument as error:
            # Without layer_types, some types name the field of their own that would replace it.
            assert field in str(error) or (field == "layer_types" and "it has no" in str(error))
        else:
            assert ours == worked_out(saved(type(config).from_dict(partial))), field


@pytest.mark.parametrize(
    "name", ["gemma3", "gemma3n", "gemma4", "llama4", "llava", "mistral3", "qwen2_5_vl", "qwen3_5"]
)
def test_a_multimodal_model_has_its_language_models_cache(name):
    config = CONFIG_MAPPING[name]()
    assert worked_out(saved(config)) == worked_out(saved(config.get_text_config()))


def test_deepseek_v4_as_transformers_saves_it():
    published = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0]}
    published |= {"model_type": "deepseek_v4", "sliding_window": 128, "index_head_dim": 128}
    resaved = saved(CONFIG_MAPPING["deepseek_v4"].from_dict(dict(published)))
    assert read_model("model", resaved) == read_model("model", published)
