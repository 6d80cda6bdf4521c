"""The manual's recipes, over memory laid out as each engine and model has it."""

from types import SimpleNamespace

import numpy as np
import pytest
from manual import ROOT, examples

import kvferry as kv

torch = pytest.importorskip("torch")

recipes = SimpleNamespace()
for code, _ in examples(ROOT / "docs/caches.md")[1:]:
    exec(code, vars(recipes))

LAYERS, HEADS, DIM, TOKENS = 3, 4, 8, 21

# Physical axes, with C for K or V, and the tokens in a block.
ENGINES = {
    "vllm": ("LBNHCD", 4),
    "vllm-hnd": ("LBHNCD", 8),
    "vllm-cross-layer": ("BLHNCD", 4),
    "older-vllm": ("LCBNHD", 16),
    "older-vllm-hnd-block-first": ("LBCHND", 4),
    "sglang": ("CLBNHD", 1),
    "tensorrt-llm": ("BLCHND", 8),
    "tensorrt-llm-nhd": ("BLCNHD", 2),
    "transformers": ("CLBHND", TOKENS),
}


class Engine:
    def __init__(self, name, heads):
        self._order, size = ENGINES[name]
        blocks = TOKENS // size + 3
        # The layer axis has room for another buffer after each layer.
        extents = {"L": 2 * LAYERS, "C": 2, "B": blocks, "N": size, "D": DIM}
        extents["H"] = heads.stop - heads.start
        self.memory = torch.zeros([extents[axis] for axis in self._order])
        table = np.random.default_rng(size).permutation(blocks)
        self._slots = np.s_[:, :, table[np.arange(TOKENS) // size], np.arange(TOKENS) % size]
        self.span = kv.Cache(self._planes(name, heads)).span(table, TOKENS)

    def _as(self, axes):
        return self.memory.permute([self._order.index(axis) for axis in axes])

    def _layers(self, axes):
        return dict(enumerate(self._as("L" + axes)[::2]))

    def _planes(self, name, heads):
        if name.startswith("vllm"):
            return recipes.vllm({i: t.flatten(3) for i, t in self._layers("BHNCD").items()}, heads)
        if name.startswith("older-vllm"):
            first = "block-first" in name
            return recipes.older_vllm(
                self._layers("BCNHD" if first else "CBNHD"), heads, int(first)
            )
        if name == "sglang":
            keys, values = (dict(enumerate(side[::2, :, 0])) for side in self.memory)
            return recipes.sglang(keys, values, heads)
        if name.startswith("tensorrt-llm"):
            axes = ["block token head dim"] if "nhd" in name else []
            return recipes.tensorrt_llm(self.memory, {0: 0, 1: 2, 2: 4}, heads, *axes)
        layers = [SimpleNamespace(keys=k, values=v) for k, v in self._layers("CBHND").values()]
        return recipes.transformers(SimpleNamespace(layers=layers), heads)

    def write(self, values):
        self._as("CLBNHD").numpy()[:, ::2][self._slots] = values
        return self


@pytest.mark.parametrize("destination", ENGINES)
@pytest.mark.parametrize("source", ENGINES)
def test_any_engine_to_any_other(source, destination):
    shape = (2, LAYERS, TOKENS, HEADS, DIM)
    values = 1 + np.arange(np.prod(shape)).reshape(shape)
    half = kv.Heads.shard(total=HEADS, size=2, rank=1)
    filled = Engine(destination, half)
    kv.copy(Engine(source, kv.Heads(0, HEADS, HEADS)).write(values).span, filled.span)
    assert torch.equal(filled.memory, Engine(destination, half).write(values[..., 2:, :]).memory)


def test_a_real_transformers_cache_into_schedulers_blocks_of_two():
    keys, values = torch.rand(2, 3, HEADS, 8, DIM)
    past = pytest.importorskip("transformers").DynamicCache()
    past.update(keys, values, 0)
    heads, layer = kv.Heads(0, HEADS, HEADS), torch.zeros(6, HEADS, 4, 2 * DIM)
    source = kv.Cache(recipes.transformers(past, heads))
    kv.copy(source.span([2], 8), kv.Cache(recipes.vllm({0: layer}, heads, 8)).span([1], 8))
    assert torch.equal(torch.cat([layer[2], layer[3]], 1), torch.cat([keys[2], values[2]], -1))


def filled(layers, *shape):
    random = torch.Generator().manual_seed(shape[-1])
    return {i: torch.randint(1, 256, shape, generator=random, dtype=torch.uint8) for i in layers}


def empty(layers, *shape):
    return {i: torch.zeros(shape, dtype=torch.uint8) for i in layers}


def test_llama_into_a_pipeline_stage():
    keys, values = filled(range(80), 2, 16, 2, 128), filled(range(80), 2, 16, 2, 128)
    new_keys, new_values = empty(range(40, 80), 1, 32, 1, 128), empty(range(40, 80), 1, 32, 1, 128)
    values = {i: ~t for i, t in values.items()}
    source = kv.Cache(recipes.llama_3_70b(keys, values, 4, 2))
    destination = kv.Cache(recipes.llama_3_70b(new_keys, new_values, 8, 5))
    kv.copy(source.span([0, 1], 32), destination.span([0], 32))
    for old, new in ((keys, new_keys), (values, new_values)):
        assert all(torch.equal(new[i][0, :, 0], old[i].flatten(0, 1)[:, 1]) for i in new)


def test_minimax_to_more_ranks_than_heads():
    keys, index = filled(range(60), 1, 128, 4, 128), filled(range(3, 60), 1, 128, 128)
    new_keys, new_values = empty(range(60), 1, 128, 1, 128), empty(range(60), 1, 128, 1, 128)
    new_index = empty(range(3, 60), 1, 128, 128)
    source = kv.Cache(recipes.minimax_m3(keys, {i: ~t for i, t in keys.items()}, index, 1, 0))
    destination = kv.Cache(recipes.minimax_m3(new_keys, new_values, new_index, 8, 5))
    kv.copy(source.span([0], 128), destination.span([0], 128))
    assert all(torch.equal(new_keys[i], keys[i][:, :, 2:3]) for i in keys)
    assert all(torch.equal(new_values[i], ~new_keys[i]) for i in keys)
    assert all(torch.equal(new_index[i], index[i]) for i in index)


def planar_rows(blocks, rows, values, scales):
    """Each row's values and scales, by byte offset."""
    return [
        bytes(block[row * values :][:values])
        + bytes(block[rows * values + row * scales :][:scales])
        for block in blocks.numpy()
        for row in range(rows)
    ]


def test_deepseek_v32_into_another_block_size():
    latents, index = filled([0], 2, 64, 656), filled([0], 2, 64 * 132)
    new_latents, new_index = empty([0], 8, 16, 656), empty([0], 8, 16 * 132)
    source = kv.Cache(recipes.deepseek_v32(latents, index, 64, "fp8"))
    destination = kv.Cache(recipes.deepseek_v32(new_latents, new_index, 16, "fp8"))
    kv.copy(source.span([0, 1], 128), destination.span(range(8), 128))
    assert torch.equal(new_latents[0].flatten(), latents[0].flatten())
    assert planar_rows(new_index[0], 16, 128, 4) == planar_rows(index[0], 64, 128, 4)


def test_deepseek_v4_into_another_block_size():
    def cache(make, size):
        blocks = 1024 // size
        padded = [-(-size // ratio * 584 // 576) * 576 for ratio in (4, 128, 1)]
        memory = {
            "by_4": make([0], blocks, padded[0]),
            "by_128": make([1], blocks, padded[1]),
            "index": make([0], blocks, size // 4 * 132),
            "recent": make([0, 1], blocks, padded[2]),
            "states": make([0, 1], 2, 40),
        }
        tables = {"default": range(blocks), "window": range(blocks), "state": [1]}
        return memory, kv.Cache(recipes.deepseek_v4(**memory, block_tokens=size)).span(tables, 601)

    (old, source), (new, destination) = cache(filled, 256), cache(empty, 512)
    kv.copy(source, destination)
    for name, layer, ratio, widths, moved in [
        ("by_4", 0, 4, (576, 8), range(150)),
        ("by_128", 1, 128, (576, 8), range(4)),
        ("index", 0, 4, (128, 4), range(150)),
        ("recent", 1, 1, (576, 8), range(601 - 128, 601)),
    ]:
        rows = planar_rows(old[name][layer], 256 // ratio, *widths)
        expected = [row if n in moved else bytes(len(row)) for n, row in enumerate(rows)]
        assert planar_rows(new[name][layer], 512 // ratio, *widths) == expected
    assert torch.equal(new["states"][1][1], old["states"][1][1])


def test_convolution_state_is_sliced_section_by_section():
    ssm, conv = filled([0], 2, 8, 4, 4), filled([0], 2, 32, 3)
    new_ssm, new_conv = empty([0], 2, 2, 4, 4), empty([0], 2, 8, 3)
    source = kv.Cache(recipes.recurrent(ssm, conv, [8, 8, 16], 1, 0))
    destination = kv.Cache(recipes.recurrent(new_ssm, new_conv, [2, 2, 4], 4, 1))
    kv.copy(source.span({"state": [1]}, 1000), destination.span({"state": [0]}, 1000))
    assert torch.equal(new_ssm[0][0], ssm[0][1, 2:4])
    assert torch.equal(new_conv[0][0], conv[0][1, [2, 3, 10, 11, 20, 21, 22, 23]])
    assert not new_conv[0][1].any()


def test_with_more_ranks_than_heads_neighbours_share_one():
    assert [kv.Heads.shard(total=2, size=4, rank=rank) for rank in range(4)] == [
        kv.Heads(head, head + 1, 2) for head in (0, 0, 1, 1)
    ]
