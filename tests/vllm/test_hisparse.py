"""DeepSeek V3.2 with its rows in HiSparse's host pool. Each step checks all that it reads."""

from functools import partial

import pytest
from engine_support import served_store
from engines import ON_GPU
from simulated_engine import simulated_engines, transferred
from simulated_hisparse import HiSparseEngine
from simulated_models import DeepSeekV32

import kvferry as kv

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-in for the kernels runs on the CPU")

RANKS = [
    pytest.param({"ranks": 1}, id="one rank"),
    pytest.param({"ranks": 2}, id="a pool each"),
    pytest.param({"ranks": 2, "shared_pool": True}, id="one pool"),
    pytest.param({"ranks": 4, "shared_pool": True}, id="one pool of four ranks"),
]
OWN_STORE = {"host_bytes": "64MiB", "page_tokens": 64, "lookup_timeout": 30}


@pytest.fixture(params=["auto"])
def plain(request, tmp_path):
    with simulated_engines(tmp_path) as start:
        yield partial(start, DeepSeekV32(request.param))


@pytest.fixture
def hisparse(plain):
    return partial(plain, kind=HiSparseEngine)


@pytest.mark.parametrize("plain", ["auto", "fp8"], indirect=True)
@pytest.mark.parametrize("ranks", RANKS)
def test_transfers_to_and_from_the_host_pool(plain, hisparse, tokens, ranks):
    on_gpu, on_host = plain(2), hisparse(**ranks)
    for seed, pair in enumerate([(on_gpu, on_host), (on_host, on_gpu)]):
        prompt = tokens(1100, seed)
        assert transferred(*pair, prompt) == 1099
        assert transferred(*pair, prompt + tokens(203, 2)) == 1302


def test_between_two_host_pools_with_early_offers(hisparse, tokens):
    prefill, decode = hisparse(1, {"offer_early": True}), hisparse(2, shared_pool=True)
    assert transferred(prefill, decode, tokens(1100)) == 1099


@pytest.mark.parametrize("ranks", RANKS)
def test_one_store_with_and_without_hisparse(plain, hisparse, tokens, address, ranks):
    options = {"store": str(address), "lookup_timeout": 30}
    with served_store(address, "--page-tokens", 64):
        on_gpu, on_host = plain(2, options), hisparse(options=options, **ranks)
        for seed, (writer, reader) in enumerate([(on_gpu, on_host), (on_host, on_gpu)]):
            prompt = tokens(330, seed)
            writer.generate(prompt, 2)
            writer.reset_prefix_cache()
            assert reader.generate(prompt, 3).reused == 320


def test_generated_rows_are_stored_too(hisparse, tokens):
    engine, prompt = hisparse(1, OWN_STORE), tokens(120)
    reply = engine.generate(prompt, 80).tokens
    engine.reset_prefix_cache()
    assert engine.generate(prompt + reply, 2).reused == 192


def test_only_what_the_host_pool_lacks_is_restored(hisparse, tokens, address):
    """Other requests may be reading the blocks that the pool still has."""
    with served_store(address, "--page-tokens", 64), kv.Store.connect(address) as store:
        engine, prompt = hisparse(1, {"store": str(address), "lookup_timeout": 30}), tokens(330)
        engine.generate(prompt, 2)
        engine.reset_prefix_cache()
        assert engine.generate(prompt[:130], 2).reused == 128
        engine.evict_index()
        before = store.stats.restored_bytes
        assert engine.generate(prompt, 2).reused == 320
        engine.run_until_idle()
        layers, row_bytes, key_bytes = 2, 1152, 132
        restored = store.stats.restored_bytes - before
        assert restored == layers * ((320 - 128) * row_bytes + 320 * key_bytes)


def test_a_transfer_of_keys_alone_frees_the_whole_offer(plain, hisparse, tokens):
    prefill, decode, prompt = plain(), hisparse(), tokens(257)
    assert transferred(prefill, decode, prompt) == 256
    decode.evict_index()
    assert transferred(prefill, decode, prompt) == 256


def test_an_offer_keeps_its_host_blocks_from_other_requests(plain, hisparse, tokens):
    prefill, decode, prompt = hisparse(), plain(), tokens(300)
    params, pool_tokens = prefill.prefill(prompt), 64 * prefill.pools[0].num_gpu_blocks
    for seed in range(1, 2 + pool_tokens // 2000):
        prefill.generate(tokens(2000, seed), 1)
    assert decode.generate(prompt, 3, params, peers=[prefill]).reused == 299


def test_a_pause_does_not_strand_an_offer(plain, hisparse, tokens):
    """vLLM steps a paused engine only while its scheduler says that it has work."""
    prefill, decode, prompt = hisparse(), plain(), tokens(300)
    params = prefill.prefill(prompt)
    prefill.pause()
    assert decode.generate(prompt, 3, params).reused == 299


def test_a_pool_that_lacks_the_newest_rows_is_refused(hisparse):
    with pytest.raises(kv.InvalidArgument, match="eager_host_mirror"):
        hisparse(attention_config={"hisparse_config": {"eager_host_mirror": False}})
