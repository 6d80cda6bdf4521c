"""The names, formats and heads that vLLM's layers are given, which other engines must match."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from engines import ON_GPU
from simulated_engine import simulated_engines
from simulated_models import DeepSeekV4, DeepSeekV32, KernelLayout, MiniMaxM3, as_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import kvferry as kv
from kvferry.vllm import _rows
from kvferry.vllm._caches import describe
from kvferry.vllm._layers import LayerCache
from kvferry.vllm._states import state_views

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-in for the kernels runs on the CPU")


@pytest.fixture
def start(tmp_path):
    with simulated_engines(tmp_path) as start_engine:
        yield start_engine


def caches(rank):
    return list(describe(rank.vllm_config, rank.layout, rank.tensors, "model").values())


def planes(rank):
    return {plane.name: plane for cache in caches(rank) for plane in cache.spec.planes}


def formats(rank):
    return {name: plane.format for name, plane in planes(rank).items()}


@dataclass(frozen=True)
class Plain(MiniMaxM3):
    """Plain attention with 4 KV heads. A layer has a cache for each of `names`."""

    names: tuple[str, ...] = ("attn",)
    value_widths: tuple[int, ...] = (128, 128, 128)
    window_heads: int | None = None

    def configuration(self, **fields):
        return super().configuration(swa_num_key_value_heads=self.window_heads, **fields)

    def add_layer(self, config, layer, prefix):
        total = self.window_heads if self.window_heads and layer else 4
        heads = max(1, total // config.parallel_config.tensor_parallel_size)
        paths, width = [f"{prefix}.{name}" for name in self.names], self.value_widths[layer]
        for path in paths:
            options = {"cache_config": config.cache_config, "head_size_v": width, "prefix": path}
            Attention(heads, 128, 1.0, heads, **options)
        return dict.fromkeys(paths, KernelLayout((2 * (128 + width),), heads=total))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (MiniMaxM3(), {"k": "", "v": "", "index_key": ""}),
        (MiniMaxM3("auto", "fp8"), {"k": "", "v": "", "index_key": "fp8_e4m3"}),
        (
            MiniMaxM3("fp8", "nvfp4"),
            dict.fromkeys(["k", "v", "index_scale"], "fp8_e4m3") | {"index_key": "fp4_e2m1_scaled"},
        ),
        (DeepSeekV32(), {"latent": "", "index_key": "fp8_e4m3_scaled", "index_scale": "float32"}),
        (
            DeepSeekV32("fp8"),
            dict.fromkeys(["latent", "index_key"], "fp8_e4m3_scaled") | {"index_scale": "float32"},
        ),
    ],
)
def test_names_and_formats(start, model, expected):
    assert formats(start(model, 2).ranks[1]) == expected


def test_vllm_specific_planes_have_a_vllm_prefix(start):
    for name, plane_format in formats(start(DeepSeekV4()).ranks[0]).items():
        assert name.startswith("vllm ") and plane_format.startswith("vllm ")


def test_index_scales_have_another_format_on_blackwell(start, monkeypatch):
    rank = start(DeepSeekV32()).ranks[0]
    monkeypatch.setattr(_rows, "mqa_logits_use_mx_scales", lambda: True)
    assert formats(rank)["index_scale"] == "ue8m0"


def test_another_engine_can_read_keys_and_values_of_unequal_width(start):
    rank = start(Plain(value_widths=(64, 64, 64))).ranks[0]
    for tensor in rank.tensors.values():
        tensor[3].normal_()
    theirs = {"k": torch.zeros(3, 100, 4, 128), "v": torch.zeros(3, 100, 4, 64)}
    theirs = {name: array.bfloat16() for name, array in theirs.items()}
    options = {"axes": "block head dim", "heads": kv.Heads(0, 4, 4)}
    other = kv.Cache([kv.Plane(n, list(a), **options) for n, a in theirs.items()], model="model")
    kv.copy(caches(rank)[0].span([3], 100), other.span(list(range(100)), 100))
    for layer in range(3):
        rows = rank.tensors[f"model.layers.{layer}.self_attn.attn"][3, :, :100].transpose(0, 1)
        assert torch.equal(torch.cat([theirs["k"][layer], theirs["v"][layer]], dim=2), rows)


def test_unlike_layers_have_the_same_names_on_every_stage(start):
    model = Plain(value_widths=(64, 128, 128))
    whole = {(name, n) for name, p in planes(start(model).ranks[0]).items() for n in p.layers}
    assert {name for name, n in whole if n == 0} == {"k bfloat16[4,128]", "v bfloat16[4,64]"}
    stages = start(model, 2, pipeline_parallel_size=3).ranks
    assert {(name, n) for r in stages for name, p in planes(r).items() for n in p.layers} == whole


def test_different_heads_are_not_taken_for_copies(start):
    """With one head on each of 8 ranks, nothing in a layer tells whether it has 4 or 8."""
    for number, rank in enumerate(start(Plain(window_heads=8), 8).ranks):
        heads = {plane.heads for plane in planes(rank).values() if 1 in plane.layers}
        assert heads == {kv.Heads(number, number + 1, 8)}


def test_two_caches_of_one_meaning_are_refused(start):
    with pytest.raises(kv.InvalidArgument, match=r"both are 'k' of layer \d"):
        start(Plain(names=("attn", "other")))


def test_a_draft_has_planes_of_its_own(start):
    rank = start(Plain()).ranks[0]
    config = rank.vllm_config
    config.speculative_config = SimpleNamespace(draft_model_config=config.model_config)
    layers = config.compilation_config.static_forward_context
    layers["model.layers.2.self_attn.attn"].is_draft_layer = True
    found = {name: plane.layers for name, plane in planes(rank).items()}
    assert found == {"k": (0, 1), "v": (0, 1), "draft k": (0,), "draft v": (0,)}


def test_row_back_ends_exist():
    for name in _rows.KEY_VALUE_BACKENDS | _rows.LATENT_BACKENDS:
        assert name in AttentionBackendEnum.__members__


def mamba_2(rank, groups):
    """Builds a Mamba 2 layer of 8 heads. Returns its span, and the states that kernels get."""
    config = rank.vllm_config
    config.cache_config.mamba_block_size = 128
    with as_rank(config):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 8, "head_dim": 32}
        mixer = MambaMixer2(
            **sizes,
            ssm_state_size=16,
            conv_kernel_size=4,
            use_conv_bias=True,
            use_bias=False,
            n_groups=groups,
            model_config=config.model_config,
            cache_config=config.cache_config,
            prefix="model.layers.0.mixer",
        )
        spec = mixer.get_kv_cache_spec(config)
        tensor = torch.zeros(1, 1, 1, spec.page_size_bytes, dtype=torch.int8)
        mixer.bind_kv_cache(tensor)
    views = state_views(LayerCache(config, mixer, spec, tensor, 1, frozenset()))
    described = [kv.Plane(v.role, [v.array], axes=v.axes, heads=v.heads, state=True) for v in views]
    conv, ssm = (state[0] for state in mixer.kv_cache)
    return kv.Cache(described).span([0], 1), conv.T if len(conv) == 3 else conv, ssm


@pytest.mark.parametrize("groups", [1, 2])
def test_mamba_2_is_resharded_even_with_fewer_groups_than_ranks(start, groups):
    source, conv, ssm = mamba_2(start(Plain()).ranks[0], groups)
    x, b, c = conv.normal_().split([256, 16 * groups, 16 * groups])
    ssm.normal_()
    for number, rank in enumerate(start(Plain(), 2).ranks):
        destination, conv_here, ssm_here = mamba_2(rank, groups)
        kv.copy(source, destination)
        own = [x.chunk(2)[number], *(part.chunk(groups)[number % groups] for part in (b, c))]
        assert torch.equal(conv_here, torch.cat(own))
        assert torch.equal(ssm_here, ssm.chunk(2)[number])
