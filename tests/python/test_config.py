"""Models from a config.json."""

import json
import os

import pytest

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
