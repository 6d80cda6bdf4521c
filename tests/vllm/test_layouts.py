"""Each kind of cache on the CPU, between engines that lay it out differently."""

import pytest
from engines import DRAFTS, LOADED, ON_GPU, Engine, connector, served_store
from round_trips import hands_off, share_caches

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's back ends and ranks")

slow = pytest.mark.slow
TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
# The CPU's state kernels can keep a state only at the end of a step.
STATES = {"block_size": 128, "max_num_batched_tokens": 128, "enable_prefix_caching": True}
DELTA = {"dtype": "bfloat16", "block_size": 128, "enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        pytest.param("dense", TP2, PP2 | {"block_size": 64}, id="tensor-pipeline", marks=slow),
        pytest.param("one-head", TP2, {}, id="duplicated-head", marks=slow),
        pytest.param("packed", TP2, {}, id="packed", marks=slow),
        pytest.param("dense", {}, DRAFTS, id="drafts"),
        pytest.param("window", {}, {"block_size": 64}, id="window"),
        pytest.param("latent", {}, {}, id="latent"),
        pytest.param("mamba2", TP2 | STATES, STATES, id="mamba2-tensor", marks=slow),
        pytest.param("mamba2", STATES, STATES, id="mamba2"),
    ],
)
def test_transfer_and_store_work_both_ways(models, tokens, address, kind, first, second):
    model, transfer = models(kind), connector(store=str(address))
    with (
        served_store(address),
        Engine(model.path, transfer, **first) as one,
        Engine(model.path, transfer, **second) as other,
    ):
        share_caches(model, one, other, tokens)


@slow
def test_gated_deltanet_is_resharded(models, tokens):
    model = models("deltanet")
    with (
        Engine(model.path, connector(), **DELTA, **TP2) as prefill,
        Engine(model.path, connector(), **DELTA) as decode,
    ):
        hands_off(model.within(0.08), prefill, decode, tokens(150))


def test_packed_blocks_of_another_size_are_refused(models, tokens):
    model = models("packed")
    with (
        Engine(model.path, connector()) as prefill,
        Engine(model.path, connector(), block_size=64) as decode,
    ):
        prompt = tokens(100)
        model.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
        assert decode.counted()["kvferry_failures receive"] == 1
        assert prefill.counted()["kvferry_bytes send"] == 0


@pytest.mark.parametrize(("first", "second"), [(32, 32), (32, 128)])
def test_a_loaded_window_serves_no_shorter_prefix_wrongly(models, tokens, first, second):
    """A window starts within a block, whose earlier rows a shorter prefix would read."""
    model, own_store = models("window"), connector(host_bytes="64MiB", page_tokens=32)
    with (
        Engine(model.path, connector(), block_size=first) as prefill,
        Engine(model.path, own_store, block_size=second) as decode,
    ):
        for length in (260, 280):
            prompt = tokens(length, seed=length)
            sibling = prompt[:256] + tokens(3)
            hands_off(model, prefill, decode, prompt)
            model.check(sibling, decode.generate(sibling, 2))  # From the prefix cache.
            decode.forget()
            model.check(sibling, decode.generate(sibling, 2))  # From the store.
            assert decode.counted()[LOADED] >= 256

        prompt = tokens(300)
        decode.generate(prompt, 1)
        decode.forget()
        for length in (300, 290, 260):  # After a restore of 288.
            model.check(prompt[:length], decode.generate(prompt[:length], 2))
        decode.forget()
        decode.generate(prompt[:260], 1)
        decode.counted()
        model.check(prompt[:261], decode.generate(prompt[:261], 2))
        assert decode.counted()["prefix_cache_hits"] == 256  # What was restored is shared.


def test_a_window_computed_after_a_failed_load_is_stored_whole(models, tokens):
    model, own_store = models("window"), connector(host_bytes="64MiB", page_tokens=32)
    with Engine(model.path, connector()) as prefill, Engine(model.path, own_store) as decode:
        prompt = tokens(280)
        params = prefill.prefill(prompt)
        prefill.kill()
        model.check(prompt, decode.generate(prompt, 2, params=params))
        decode.forget()
        assert decode.counted()["kvferry_failures receive"] == 1
        model.check(prompt[:240], decode.generate(prompt[:240], 2))
        assert decode.counted()[LOADED] == 224
