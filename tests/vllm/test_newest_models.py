"""MiniMax M3, DeepSeek V3.2 and DeepSeek V4 under vLLM's own scheduler, with known bytes.

Every step of every engine checks all that its next token would read, in memory that began poisoned.
So a test need only show that tokens were loaded rather than computed.
"""

from dataclasses import dataclass

import pytest
from engine_support import running
from engines import ON_GPU
from simulated_engine import simulated_engines, transferred
from simulated_models import DeepSeekV4, DeepSeekV32, KernelLayout, MiniMaxM3
from vllm.models.minimax_m3.common.sparse_attention import MiniMaxM3SparseBackend

import kvferry as kv

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-in for the kernels runs on the CPU")

PAGE = 256
MODELS = [
    pytest.param(MiniMaxM3(), id="m3"),
    pytest.param(MiniMaxM3("fp8", "bf16"), id="m3-fp8-index-bf16"),
    pytest.param(MiniMaxM3("fp8", "fp8"), id="m3-fp8-index-fp8"),
    pytest.param(MiniMaxM3("fp8", "nvfp4"), id="m3-fp8-index-nvfp4"),
    pytest.param(MiniMaxM3("nvfp4", "nvfp4"), id="m3-nvfp4"),
    pytest.param(DeepSeekV32(), id="v3.2"),
    pytest.param(DeepSeekV32("fp8"), id="v3.2-fp8"),
    pytest.param(DeepSeekV4(), id="v4"),
]


@pytest.fixture
def start(tmp_path):
    with simulated_engines(tmp_path) as start_engine:
        yield start_engine


@pytest.fixture
def store(address):
    def connect():
        return kv.Store.connect(address)

    command = "-m", "kvferry", "serve", address, "--host-bytes", "128MiB", "--page-tokens", PAGE
    with running(*command, ready=lambda: connect().close()), connect() as client:
        yield client


def test_the_stand_in_notices_one_wrong_byte(start, tokens):
    engine, prompt = start(MiniMaxM3("fp8", "nvfp4"), 2), tokens(200)
    engine.generate(prompt, 1)
    engine.ranks[1].tensors["model.layers.2.self_attn.attn.index_cache"][:, 0, -1, -1] ^= 1
    with pytest.raises(AssertionError, match=r"index_cache, slot 0: rows \[127\] are wrong"):
        engine.generate(prompt, 1)


@pytest.mark.parametrize("ranks", [(2, 2), (1, 4), (4, 2)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_transfer(start, tokens, model, ranks):
    prefill, decode = start(model, ranks[0]), start(model, ranks[1])
    prompt = tokens(1100)
    assert transferred(prefill, decode, prompt) == 1099
    # Both now have a part of the next turn. The last prompt is shorter than a compressed row.
    assert transferred(prefill, decode, prompt + tokens(203, 1)) == 1302
    assert transferred(prefill, decode, tokens(3, 2)) == 2


@pytest.mark.parametrize("ranks", [(8, 2), (2, 8)], ids=str)
def test_ranks_that_hold_the_same_head(start, tokens, ranks):
    model = MiniMaxM3("fp8", "nvfp4")
    assert transferred(start(model, ranks[0]), start(model, ranks[1]), tokens(300)) == 299


@pytest.mark.parametrize("model", [MiniMaxM3("fp8", "nvfp4"), DeepSeekV32(), DeepSeekV4()], ids=str)
def test_pipeline_stages(start, tokens, model):
    staged, whole = start(model, 2, pipeline_parallel_size=2), start(model)
    assert transferred(staged, whole, tokens(600)) == 599
    assert transferred(whole, staged, tokens(600, 1)) == 599


def test_a_planar_index_moves_between_block_sizes(start, tokens):
    model = DeepSeekV32("fp8")
    assert transferred(start(model), start(model, 2, block_size=128), tokens(1100)) == 1099


@pytest.mark.parametrize("model", MODELS)
def test_store(start, tokens, address, store, model):
    one, other = (start(model, ranks, {"store": str(address)}) for ranks in (2, 4))
    for seed, (writer, reader) in enumerate([(one, other), (other, one)]):
        prompt = tokens(1100, seed)
        writer.generate(prompt, 2)
        writer.reset_prefix_cache()
        for engine in (reader, writer):
            assert engine.generate(prompt, 3).reused == 4 * PAGE
            engine.reset_prefix_cache()


@pytest.mark.parametrize("model", [MiniMaxM3("fp8", "nvfp4"), DeepSeekV4()], ids=str)
def test_what_decode_received_is_restored(start, tokens, model):
    prefill, decode = start(model, 2), start(model, 1, {"host_bytes": "64MiB"})
    prompt = tokens(4 * PAGE + 1)
    assert transferred(prefill, decode, prompt) == 4 * PAGE
    decode.reset_prefix_cache()
    assert decode.generate(prompt, 3).reused == 4 * PAGE


def test_deepseek_v4_puts_only_what_a_hit_can_reach(start, tokens, address, store):
    engine, prompt = start(DeepSeekV4(), 1, {"store": str(address)}), tokens(4 * PAGE)
    engine.generate(prompt, 1)
    engine.reset_prefix_cache()
    put = store.stats.put_bytes
    assert engine.generate(prompt + tokens(5, 1), 2).reused == 4 * PAGE

    # A hit ends with a page. It reads all compressed rows, but only the last of each window.
    layouts = engine.ranks[0].layouts.values()
    rows = sum(4 * PAGE // c.tokens_per_row * sum(c.widths) for c in layouts if not c.window)
    windows = sum(c.window * sum(c.widths) for c in layouts if c.window)
    assert store.stats.restored_bytes <= rows + windows
    assert put <= rows + 4 * windows


class UnknownBackend(MiniMaxM3SparseBackend):
    @staticmethod
    def get_name():
        return "UNKNOWN"


@dataclass(frozen=True)
class UnknownLayout(MiniMaxM3):
    """Its sparse layers have tensors of the usual shape, but keep all keys before all values."""

    def add_layer(self, config, layer, prefix):
        layouts, path = super().add_layer(config, layer, prefix), f"{prefix}.attn"
        if layer:
            config.compilation_config.static_forward_context[path].attn_backend = UnknownBackend
            layouts[path] = KernelLayout((256, 256), heads=4)
        return layouts


@pytest.mark.parametrize(
    ("ranks", "loaded"), [((2, 2), 299), ((2, 1), 0), ((2, 4), 0), ((8, 4), 0)], ids=str
)
def test_an_unknown_layout_moves_as_whole_blocks_or_is_computed(start, tokens, ranks, loaded):
    prefill, decode = (start(UnknownLayout(), size) for size in ranks)
    assert transferred(prefill, decode, tokens(300)) == loaded


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (MiniMaxM3("fp8", "nvfp4"), MiniMaxM3("fp8", "fp8")),
        (MiniMaxM3("fp8"), MiniMaxM3("fp8_e5m2")),
        (DeepSeekV32("fp8"), DeepSeekV32()),
    ],
    ids=str,
)
def test_another_encoding_is_computed(start, tokens, address, store, first, second):
    prefill, decode = (start(model, 2, {"store": str(address)}) for model in (first, second))
    prompt = tokens(300)
    prefill.generate(prompt, 1)
    prefill.run_until_idle()
    assert store.stats.pages == 1
    answer = decode.generate(prompt, 3, prefill.prefill(prompt), peers=[prefill])
    assert answer.reused == 0
