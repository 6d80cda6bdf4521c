"""Models from a config.json."""

import json
import os
from dataclasses import replace

import pytest

import kvferry as kv
from kvferry._cli.config import load_model
from kvferry._cli.models import attention

LLAMA = {
    "_name_or_path": "modèle",
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_hidden_layers": 30,
    "num_key_value_heads": 3,
    "torch_dtype": "float16",
}
PLANES = attention(layers=30, heads=3, dim=64, dtype="float16")


def write(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(folder)


def without(name):
    return {key: value for key, value in LLAMA.items() if key != name}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(tmp_path, encoding, newline):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps(LLAMA, indent=2, ensure_ascii=False), encoding, newline=newline)
    assert load_model(str(path)).planes == PLANES


@pytest.mark.parametrize(
    ("config", "planes"),
    [
        ({"text_config": without("torch_dtype"), "dtype": "float16", "head_dim": 1}, PLANES),
        (LLAMA | {"head_dim": None, "num_hidden_layers": 30.0}, PLANES),
        (LLAMA | {"head_dim": 128}, attention(30, 3, 128, "float16")),
        (without("num_key_value_heads"), attention(30, 9, 64, "float16")),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, attention(12, 12, 64)),
        ({"n_layer": 2, "n_head": 4, "n_embd": 32, "multi_query": True}, attention(2, 1, 8)),
    ],
    ids=["nested", "null", "head_dim", "no groups", "gpt2", "multi-query"],
)
def test_fields(tmp_path, config, planes):
    assert load_model(write(tmp_path, config)).planes == planes


FAMILIES = [
    "llama",
    "llama4",
    "gpt2",
    "qwen2",
    "qwen2_moe",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3",
    "qwen3_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "mistral",
    "mistral3",
    "mistral4",
    "mixtral",
    "ministral",
    "ministral3",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3n",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "minimax_m2",
    "minimax_m3_vl",
]
FIELDS = [
    "head_dim",
    "num_key_value_heads",
    "num_attention_heads",
    "hidden_size",
    "num_hidden_layers",
    "layer_types",
    "kv_lora_rank",
    "index_head_dim",
    "n_head",
    "n_embd",
    "n_layer",
]


def config_class(family):
    from transformers import CONFIG_MAPPING

    if family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    return CONFIG_MAPPING[family]


def by_transformers(config):
    """For each layer that has a cache: what its attention keeps of a token, and its window."""
    config = config.get_text_config()
    layers = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    if getattr(config, "kv_lora_rank", None):
        return [(config.kv_lora_rank + config.qk_rope_head_dim, None)] * layers
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding" if window else "full"] * layers
    return [
        None if "linear" in kind else ((heads, dim), window if "sliding" in kind else None)
        for kind in kinds[:layers]
    ]


def by_kvferry(model):
    found = [None] * model.layers
    for plane in model.planes:
        if plane.name in ("k", "k_window", "latent"):
            for layer in plane.layers:
                found[layer] = (
                    (plane.heads, plane.dim) if plane.heads else plane.dim,
                    plane.window,
                )
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers_or_names_what_is_absent(tmp_path, family):
    kind = config_class(family)
    whole = json.loads(kind().to_json_string(use_diff=False))
    assert by_kvferry(load_model(write(tmp_path, whole))) == by_transformers(kind())
    for field in FIELDS:
        config = json.loads(json.dumps(whole))
        text = config.get("text_config", config)
        if "hidden_size" in text:  # So that it cannot give a default head size by chance.
            text["hidden_size"] *= 3
        if text.pop(field, None) is None:
            continue
        try:
            model = load_model(write(tmp_path, config))
        except kv.InvalidArgument as error:
            named = {
                "n_head": "num_attention_heads",
                "n_embd": "hidden_size",
                "n_layer": "num_hidden_layers",
            }.get(field, field)
            assert named in str(error) or "full_attention_interval" in str(error), field
        else:
            assert by_kvferry(model) == by_transformers(kind.from_dict(config)), field


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("gemma4", "per_layer_config"),
        ("minimax", "linear_num_key_heads"),
        ("deepseek_v4", "layer_types"),
    ],
)
def test_a_family_that_cannot_be_sized_is_refused(tmp_path, family, named):
    with pytest.raises(kv.InvalidArgument, match=named):
        load_model(write(tmp_path, config_class(family)().to_json_string(use_diff=False)))


@pytest.mark.parametrize("kind", ["sliding_attention", "linear_attention", "indexed_attention"])
def test_layers_of_two_kinds_move_between_layouts(cli, tmp_path, kind):
    linear = (
        "num_key_heads",
        "num_value_heads",
        "key_head_dim",
        "value_head_dim",
        "conv_kernel_dim",
    )
    config = LLAMA | {f"linear_{name}": 6 for name in linear}
    config |= {
        "layer_types": [kind, "full_attention"] * 15,
        "sliding_window": 20,
        "index_head_dim": 8,
    }
    layouts = ("--prefill", "pp2", "--decode", "tp3", "--device", "cpu")
    cli("demo", "--model", write(tmp_path, config), "--tokens", 50, *layouts)


def test_minimax_m3_with_its_own_section_is_the_preset(tmp_path):
    section = {"sparse_index_dim": 128, "sparse_attention_freq": [0] * 3 + [1] * 57}
    text = {"num_hidden_layers": 60, "num_key_value_heads": 4, "head_dim": 128}
    config = {
        "model_type": "minimax_m3_vl",
        "text_config": text | {"sparse_attention_config": section},
    }
    theirs = config_class("minimax_m3_vl").from_dict(config).get_text_config().layer_types
    *pair, index = load_model(write(tmp_path, config)).planes
    *expected_pair, expected = load_model("minimax-m3").planes
    assert pair == expected_pair and index == replace(expected, layers=tuple(expected.layers))
    assert list(index.layers) == [i for i, kind in enumerate(theirs) if kind != "full_attention"]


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
        (LLAMA | {"sparse_attention_config": 1}, "sparse_attention_config is 1"),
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
