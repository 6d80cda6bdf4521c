"""Engines' caches, described as views of the memory that they allocate."""

import numpy as np
import pytest

import kvferry as kv

LAYERS, HEADS, DIM, TOKENS = 3, 4, 8, 21

# Physical axes, with C for K or V, and the tokens in a block.
ENGINES = {
    "vllm": ("LBNHCD", 4),
    "vllm-hnd": ("LBHNCD", 8),
    "vllm-cross-layer": ("BLHNCD", 4),
    "vllm-older": ("LCBNHD", 16),
    "vllm-older-block-first": ("LBCNHD", 4),
    "sglang": ("CLBNHD", 1),
    "tensorrt-llm": ("BLCHND", 8),
    "tensorrt-llm-nhd": ("BLCNHD", 2),
    "transformers": ("CLBHND", TOKENS),
}


class Engine:
    def __init__(self, name, heads):
        order, size = ENGINES[name]
        blocks = TOKENS // size + 3
        # The layer axis has room for another buffer after each layer.
        extents = {"L": 2 * LAYERS, "C": 2, "B": blocks, "N": size, "D": DIM}
        extents["H"] = heads.stop - heads.start
        self.memory = np.zeros([extents[axis] for axis in order], np.float32)
        self._logical = self.memory.transpose([order.index(axis) for axis in "CLBNHD"])[:, ::2]
        table = np.random.default_rng(size).permutation(blocks)
        self._slots = np.s_[:, :, table[np.arange(TOKENS) // size], np.arange(TOKENS) % size]

        words = {"B": "block", "N": "token", "H": "head", "D": "dim"}
        if name == "sglang":
            words.pop("N")
        axes = " ".join(words[axis] for axis in order if axis in words)

        def array(side, layer):
            fixed = {"C": side, "L": 2 * layer, "N": 0}
            return self.memory[tuple(slice(None) if a in words else fixed[a] for a in order)]

        planes = [
            kv.Plane(plane, [array(side, i) for i in range(LAYERS)], axes=axes, heads=heads)
            for side, plane in enumerate("kv")
        ]
        self.span = kv.Cache(planes).span(table, TOKENS)

    def write(self, values):
        self._logical[self._slots] = values
        return self


@pytest.mark.parametrize("destination", ENGINES)
@pytest.mark.parametrize("source", ENGINES)
def test_any_engine_to_any_other(source, destination):
    shape = (2, LAYERS, TOKENS, HEADS, DIM)
    values = 1 + np.arange(np.prod(shape)).reshape(shape)
    half = kv.Heads.shard(total=HEADS, size=2, rank=1)
    filled = Engine(destination, half)
    kv.copy(Engine(source, kv.Heads(0, HEADS, HEADS)).write(values).span, filled.span)
    expected = Engine(destination, half).write(values[..., 2:, :])
    np.testing.assert_array_equal(filled.memory, expected.memory)


def planar(blocks, size):
    """DeepSeek's indexer: a block is `size` keys of 128 B, then `size` scales of 4 B."""
    memory = np.zeros((blocks, size * 132), np.uint8)
    keys = np.ndarray((blocks, size, 128), np.uint8, memory, 0, (size * 132, 128, 1))
    scales = np.ndarray((blocks, size), np.float32, memory, size * 128, (size * 132, 4))
    planes = [
        kv.Plane("key", [keys], axes="block token dim", replicated=True),
        kv.Plane("scale", [scales], axes="block token", replicated=True),
    ]
    return keys, scales, kv.Cache(planes)


def test_planar_blocks_into_another_block_size():
    random = np.random.default_rng(0)
    keys, scales, source = planar(2, 64)
    keys[:], scales[:] = random.integers(1, 256, keys.shape), random.random(scales.shape)
    new_keys, new_scales, destination = planar(8, 16)
    kv.copy(source.span([1, 0], 128), destination.span(range(8), 128))
    np.testing.assert_array_equal(new_keys.reshape(2, 64, 128), keys[::-1])
    np.testing.assert_array_equal(new_scales.reshape(2, 64), scales[::-1])


def test_convolution_state_is_sliced_section_by_section():
    def cache(memory, size, rank):
        sections = np.split(memory, [8 // size, 16 // size], axis=1)
        return kv.Cache(
            kv.Plane(
                name,
                [section],
                axes="block head dim",
                heads=kv.Heads.shard(section.shape[1] * size, size, rank),
                state=True,
            )
            for name, section in zip("qkv", sections, strict=True)
        )

    whole, part = np.arange(2 * 32 * 3.0).reshape(2, 32, 3), np.zeros((2, 8, 3))
    kv.copy(cache(whole, 1, 0).span([1], 1000), cache(part, 4, 1).span([0], 1000))
    np.testing.assert_array_equal(part[0], whole[1, [2, 3, 10, 11, 20, 21, 22, 23]])
    assert not part[1].any()


def test_with_more_ranks_than_heads_neighbours_share_one():
    assert [kv.Heads.shard(2, 4, rank) for rank in range(4)] == [
        kv.Heads(head, head + 1, 2) for head in (0, 0, 1, 1)
    ]
