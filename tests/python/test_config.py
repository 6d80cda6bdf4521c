"""Models from a config.json."""

import json
import os
from pathlib import Path

import pytest

from kvferry._cli.cluster import Scenario
from kvferry._cli.layouts import parse_layout
from kvferry._models import attention, load_model

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "configs"
LLAMA = {
    "_name_or_path": "modèle",
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "torch_dtype": "float16",
}
PLANES = attention(range(30), heads=3, dim=64, dtype="float16")


def write(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(folder)


def without(name):
    return {key: value for key, value in LLAMA.items() if key != name}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings(tmp_path, encoding, newline):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(LLAMA, indent=2, ensure_ascii=False), encoding, newline=newline)
    assert load_model(str(path)).planes == PLANES


@pytest.mark.parametrize(
    ("config", "planes"),
    [
        ({"text_config": without("torch_dtype"), "dtype": "float16", "head_dim": 1}, PLANES),
        (LLAMA | {"head_dim": None, "num_hidden_layers": 30.0}, PLANES),
        (LLAMA | {"head_dim": 128}, attention(range(30), 3, 128, "float16")),
        (without("num_key_value_heads"), attention(range(30), 9, 64, "float16")),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, attention(range(12), 12, 64)),
        ({"n_layer": 2, "n_head": 4, "n_embd": 32, "multi_query": True}, attention(range(2), 1, 8)),
    ],
    ids=["nested", "null", "head_dim", "no groups", "gpt2", "multi-query"],
)
def test_fields(tmp_path, config, planes):
    assert load_model(write(tmp_path, config)).planes == planes


def size(model, tokens, layout="tp1"):
    """The bytes that the first rank of `layout` holds."""
    return Scenario(load_model(model), parse_layout("tp1"), parse_layout(layout), tokens).bytes


def deepseek_v4_bytes(layers, by_4, by_128, tokens):
    """From vLLM's cache specs: 584 B a latent, 132 B an index key, and compressor rows in fp32."""
    window = 128 * 584
    layer_by_4 = tokens // 4 * (584 + 132) + 8 * (2048 + 512) * 4
    layer_by_128 = tokens // 128 * 584 + 128 * 1024 * 4
    return layers * window + by_4 * layer_by_4 + by_128 * layer_by_128


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 149_745_664),
        ("XiaomiMiMo--MiMo-V2-Flash", 403_046_400),
        ("phi-mini-moe", 268_304_384),
        ("moonshotai--Kimi-K3", 902_356_992),
        ("falcon-40b", 2_013_265_920),
        ("google--gemma-4-26B-A4B", 545_259_520),
        ("zai-org--GLM-5.2", 1_517_617_152),
        ("deepseek-ai--DeepSeek-V4-Flash", deepseek_v4_bytes(43, 21, 20, 16384)),
        ("deepseek-ai--DeepSeek-V4-Pro", deepseek_v4_bytes(61, 30, 31, 16384)),
    ],
)
def test_a_published_config(name, expected):
    assert size(str(PUBLISHED / f"{name}.json"), 16384) == expected


# In bf16, K and V of one token take 2 * 2 * 8 * 2 = 64 B in a layer.
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
LATENT = {"num_hidden_layers": 4, "kv_lora_rank": 256, "qk_rope_head_dim": 16}
SPARSE = LATENT | {"model_type": "glm_moe_dsa", "index_head_dim": 128}
NEMOTRON = SMALL | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-E",
    "mamba_num_heads": 4,
    "mamba_head_dim": 6,
    "n_groups": 2,
    "ssm_state_size": 5,
    "conv_kernel": 4,
}
KIMI = LATENT | {
    "model_type": "kimi_linear",
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "num_heads": 2,
        "head_dim": 8,
        "short_conv_kernel_size": 4,
    },
}
MIMO = SMALL | {
    "model_type": "mimo_v2",
    "hybrid_layer_pattern": [0, 1, 1, 1],
    "v_head_dim": 4,
    "swa_num_key_value_heads": 6,
    "swa_head_dim": 16,
    "swa_v_head_dim": 2,
    "sliding_window_size": 10,
}
GEMMA4 = SMALL | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 10,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 32,
}
V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "sliding_window": 128,
    "index_head_dim": 128,
}
NAS = SMALL | {
    "model_type": "nemotron-nas",
    "num_key_value_heads": None,
    "block_configs": [
        {"attention": {"n_heads_in_group": 2}},
        {"attention": {"no_op": True}},
        {"attention": {"n_heads_in_group": 4}},
        {"attention": {"replace_with_linear": True}},
    ],
}
FALCON = {"model_type": "falcon", "n_layer": 4, "n_head": 4, "hidden_size": 32, "num_kv_heads": 2}
CHATGLM = {"model_type": "chatglm", "num_layers": 4, "num_attention_heads": 4, "hidden_size": 32}
FP8 = {"quantization_config": {"kv_cache_scheme": {"type": "float", "num_bits": 8}}}
TOKENS = 300
SIZED = {
    "window": (SMALL | {"model_type": "phimoe", "sliding_window": 10}, 4 * 10 * 64),
    "long window": (SMALL | {"model_type": "phi3", "sliding_window": 1 << 18}, 4 * TOKENS * 64),
    "window off": (SMALL | {"model_type": "mimo", "sliding_window": 10}, 4 * TOKENS * 64),
    "chunks": (SMALL | {"model_type": "llama4", "attention_chunk_size": 10}, (30 + TOKENS) * 64),
    "falcon 7B": (FALCON, 4 * TOKENS * 32),
    "falcon 40B": (FALCON | {"new_decoder_architecture": True}, 4 * TOKENS * 64),
    "chatglm": (
        CHATGLM | {"multi_query_attention": True, "multi_query_group_num": 2},
        4 * TOKENS * 64,
    ),
    "llm_config": (
        {"model_type": "internvl_chat", "llm_config": SMALL | {"model_type": "internlm2"}},
        4 * TOKENS * 64,
    ),
    "heads by layer": (NAS, TOKENS * (64 + 32)),
    "narrow values": (MIMO, (TOKENS * 2 * (8 + 4) + 3 * 10 * 6 * (16 + 2)) * 2),
    "heads by kind": (GEMMA4, 2 * 10 * 64 + 2 * TOKENS * 128),
    "shared layers": (GEMMA4 | {"num_kv_shared_layers": 2}, 10 * 64 + TOKENS * 128),
    "mamba 2": (NEMOTRON, TOKENS * 64 + 4 * 6 * 5 * 4 + 3 * (24 + 2 * 10) * 2),
    "state in bf16": (
        NEMOTRON | {"mamba_ssm_cache_dtype": "bfloat16"},
        TOKENS * 64 + 4 * 6 * 5 * 2 + 3 * (24 + 2 * 10) * 2,
    ),
    "kda": (KIMI, TOKENS * 544 + 3 * (2 * 8 * 8 * 4 + 3 * 3 * 16 * 2)),
    "shared selection": (SPARSE | {"index_topk_pattern": "FSSF"}, TOKENS * (4 * 544 + 2 * 132)),
    "selection period": (
        SPARSE | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        TOKENS * (4 * 544 + 3 * 132),
    ),
    "compression": (V4, deepseek_v4_bytes(4, 2, 1, TOKENS)),
    "fp8": (SMALL | FP8, 4 * TOKENS * 32),
    "fp8 latent": (LATENT | FP8, 4 * TOKENS * 272),
    "fp8 sparse latent": (SPARSE | FP8, 4 * TOKENS * (256 + 2 * 4 + 16 * 2 + 132)),
}


@pytest.mark.parametrize(("config", "expected"), SIZED.values(), ids=SIZED)
def test_a_field_that_changes_the_cache(tmp_path, config, expected):
    assert size(write(tmp_path, config), TOKENS) == expected


@pytest.mark.parametrize("config", [NEMOTRON, KIMI, MIMO, NAS, V4], ids=lambda c: c["model_type"])
def test_every_kind_of_plane_moves_between_layouts(cli, tmp_path, config):
    layouts = ("--prefill", "tp1", "--decode", "tp2", "--device", "cpu")
    assert "Every byte is right" in cli(
        "demo", "--model", write(tmp_path, config), "--tokens", 131, *layouts
    )


def test_quantization_in_a_file_of_its_own(tmp_path):
    settings = {"quantization": {"kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert size(write(tmp_path, SMALL), 1) == 4 * 32


def test_pipeline_stages_count_layers_without_a_cache(cli, tmp_path):
    config = GEMMA4 | {"num_kv_shared_layers": 1}
    assert size(write(tmp_path, config), 1, "pp2") == 64 + 128
    error = cli("plan", "--model", write(tmp_path, NEMOTRON), "--decode", "pp2", status=2)
    assert "stage 1 only layers that keep no cache" in error


def test_deepseek_v4_pro_is_the_preset(tmp_path):
    config = V4 | {"num_hidden_layers": 61, "compress_ratios": [128, *[128, 4] * 30, 0]}
    model, preset = load_model(write(tmp_path, config)), load_model("deepseek-v4-pro")
    assert model.planes == preset.planes and model.block_tokens == preset.block_tokens


def test_an_unknown_model_type_is_refused_with_a_way_forward(cli, tmp_path):
    config = SMALL | {"model_type": "novel", "vocab_size": 9, "kv_reuse": 2, "swa_period": 3}
    error = cli("plan", "--model", write(tmp_path, config), status=2)
    assert "model_type 'novel', nor what kv_reuse, swa_period may" in error and "'llama'" in error
    assert size(write(tmp_path, SMALL | {"model_type": "llama"}), 1) == 4 * 64


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (SMALL | {"model_type": "llama", "v_head_dim": 4}, "v_head_dim for model_type 'llama'"),
        (SMALL | {"model_type": "llama", "per_layer_config": {"1": {}}}, "per_layer_config"),
        (SMALL | {"model_type": "hunyuan_v1_moe", "use_cla": True}, "use_cla"),
        (SMALL | {"model_type": "gpt2"}, "num_key_value_heads is 2; expected 4"),
        (SMALL | {"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        (SMALL | {"model_type": "minimax_m2", "attn_type_list": [0, 1] * 2}, "attn_type_list"),
        (SMALL | {"model_type": "gemma3", "use_bidirectional_attention": True}, "bidirectional"),
        (SMALL | {"num_kv_heads": 1}, "num_kv_heads without a model_type"),
        (SMALL | {"sliding_window": 10}, "no layer_types"),
        (SMALL | {"n_layer": 5}, "num_hidden_layers is 4 but n_layer is 5"),
        (SMALL | {"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4"),
        (SMALL | {"layer_types": ["novel_attention"] * 4}, "'novel_attention'"),
        (SMALL | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "'NVFP4'"),
        ({"is_encoder_decoder": True, "text_config": SMALL}, "is_encoder_decoder"),
        ({"text_config": SMALL | {"cross_attention_layers": [1]}}, "cross_attention_layers"),
        (KIMI | {"dsa_config": {"index_topk": 8}}, "dsa_config"),
        (
            KIMI | {"linear_attn_config": KIMI["linear_attn_config"] | {"expand_v": 2}},
            "linear_attn_config.expand_v",
        ),
        (KIMI | {"linear_attn_config": {"kda_layers": [0]}}, "a layer from 1 to 4"),
        (GEMMA4 | {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config.0"),
        (GEMMA4 | {"per_layer_config": {"1": {"head_dim": 4}}}, "one shape"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X-"}, "hybrid_override_pattern is 'X'"),
        (NEMOTRON | {"hybrid_override_pattern": "E-E-"}, "none of its layers"),
        (V4 | {"compress_ratios": [0, 4, 8, 4]}, "compress_ratios is 8"),
        (V4 | {"head_dim": 256}, "head_dim is 256; expected 512"),
    ],
)
def test_a_cache_that_cannot_be_sized_is_refused(cli, tmp_path, config, named):
    assert named in cli("plan", "--model", write(tmp_path, config), status=2)


@pytest.mark.parametrize(
    ("kind", "fields", "names"),
    [
        ("sliding_attention", ["sliding_window"], ["k_window", "v_window"]),
        ("indexed_attention", ["index_head_dim"], ["index_key"]),
        (
            "linear_attention",
            [
                f"linear_{size}"
                for size in (
                    "num_key_heads",
                    "num_value_heads",
                    "key_head_dim",
                    "value_head_dim",
                    "conv_kernel_dim",
                )
            ],
            ["ssm", "conv_q", "conv_k", "conv_v"],
        ),
    ],
)
def test_layer_types_without_a_model_type(tmp_path, kind, fields, names):
    config = SMALL | dict.fromkeys(fields, 6) | {"layer_types": [kind, "full_attention"] * 2}
    planes = load_model(write(tmp_path, config)).planes
    assert [plane.name for plane in planes if plane.layers == (0, 2)] == names


def test_minimax_m3_with_its_own_section_is_the_preset(tmp_path):
    section = {"sparse_index_dim": 128, "sparse_attention_freq": [0] * 3 + [1] * 57}
    text = {"num_hidden_layers": 60, "num_key_value_heads": 4, "head_dim": 128}
    config = {
        "model_type": "minimax_m3_vl",
        "text_config": text | {"sparse_attention_config": section},
    }
    assert load_model(write(tmp_path, config)).planes == load_model("minimax-m3").planes


def test_latent_attention_with_an_indexer(tmp_path):
    config = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    model = load_model(write(tmp_path, config | {"index_head_dim": 128}))
    assert model.planes == load_model("DeepSeek-V3.2").planes


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (without("num_hidden_layers"), "no num_hidden_layers"),
        (without("hidden_size"), "no hidden_size"),
        (LLAMA | {"hidden_size": 577}, "577"),
        (LLAMA | {"num_hidden_layers": "many"}, "'many'"),
        (LLAMA | {"num_hidden_layers": 10**30}, str(10**30)),
        (LLAMA | {"num_key_value_heads": 0}, "is 0"),
        (LLAMA | {"head_dim": float("nan")}, "nan"),
        (LLAMA | {"torch_dtype": ["int4"]}, "int4"),
        (LLAMA | {"layer_types": ["full_attention"]}, "a list of 30"),
        (LLAMA | {"layer_types": [{}] * 30}, "a value in layer_types"),
        (
            LLAMA | {"model_type": "minimax_m3", "head_dim": 8, "sparse_attention_config": 1},
            "sparse_attention_config is 1",
        ),
        (LLAMA | {"model_type": 5}, "model_type is 5"),
        ("", "not JSON"),
        ('{\n"a": }', "line 2"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[1]", "a JSON object"),
    ],
)
def test_a_bad_config_is_named_with_its_fault(cli, tmp_path, config, named):
    error = cli("plan", "--model", write(tmp_path, config), status=2)
    assert "config.json" in error and named in error


@pytest.mark.parametrize("name", ["[bold]x[red]", "[link=a]", ":smile:", "{0} %s $x^$"])
def test_a_file_name_is_not_markup(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(json.dumps(LLAMA))
    assert name in cli("plan", "--model", name, "--decode", "tp3")


def test_a_file_name_that_is_not_utf8(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"mod\xe8le.json")
    (tmp_path / name).write_text(json.dumps(LLAMA))
    assert "le.json" in cli("plan", "--model", name, "--decode", "tp3")
