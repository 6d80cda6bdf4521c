"""Each kind of cache on the CPU, between engines that lay it out differently."""

import shutil

import pytest
from engine_support import served_store
from engines import DRAFTS, FOR_DECODE, LOADED, ON_GPU, Engine, connector
from models import TOKEN_BYTES
from round_trips import check_cache_sharing, check_handoff

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's back ends and ranks")

TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
# The CPU's state kernels can keep a state only at the end of a step.
STATES = {"block_size": 128, "max_num_batched_tokens": 128, "enable_prefix_caching": True}
EVERY_WINDOW = {"prefix_cache_retention_interval": None}
DELTA = {"dtype": "bfloat16", "block_size": 128, "enable_prefix_caching": False}


@pytest.fixture(scope="module")
def drafting(dense, tmp_path_factory):
    draft = shutil.copytree(dense.path, tmp_path_factory.mktemp("draft") / "model")
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    own_store = connector(host_bytes="64MiB", page_tokens=32)
    with (
        Engine(dense.path, connector(), speculative_config=speculation) as one,
        Engine(dense.path, own_store, speculative_config=speculation, block_size=64) as other,
    ):
        yield one, other


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        pytest.param("dense", TP2, PP2 | {"block_size": 64}, id="tensor-pipeline"),
        pytest.param("one-head", TP2, {}, id="duplicated-head"),
        pytest.param("packed", TP2, {}, id="packed"),
        pytest.param("dense", {}, DRAFTS, id="drafts"),
        pytest.param("window", {}, {"block_size": 64}, id="window"),
        pytest.param("latent", {}, {}, id="latent"),
        pytest.param("mamba2", TP2 | STATES, STATES, id="mamba2-tensor"),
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
        check_cache_sharing(model, one, other, tokens)


@pytest.mark.parametrize("length", [100, 129])
def test_a_draft_model_has_its_cache_moved_too(dense, drafting, tokens, length):
    """The draft is the model itself, so each of its guesses is right only if its cache is."""
    one, other = drafting
    prompt = tokens(length)
    dense.check(prompt, other.generate(prompt, 7, params=one.prefill(prompt)))
    received = other.counter_deltas()
    other.reset_prefix_cache()
    dense.check(prompt, other.generate(prompt, 7))
    for counted, loaded in [
        (received, length - 1),
        (other.counter_deltas(), (length - 1) // 32 * 32),
    ]:
        assert counted[LOADED] == loaded
        moved = counted["kvferry_bytes receive"] + counted["kvferry_bytes restore"]
        assert moved == 2 * loaded * TOKEN_BYTES
        assert counted["spec_decode_num_accepted_tokens"] == 4  # One token, then twice three.


def test_gated_deltanet_is_resharded(models, tokens):
    model = models("deltanet")
    with (
        Engine(model.path, connector(), **DELTA, **TP2) as prefill,
        Engine(model.path, connector(), **DELTA) as decode,
    ):
        check_handoff(model.within(0.08), prefill, decode, tokens(150))


def test_packed_blocks_of_another_size_are_refused(models, tokens):
    model = models("packed")
    with (
        Engine(model.path, connector()) as prefill,
        Engine(model.path, connector(), block_size=64) as decode,
    ):
        prompt = tokens(100)
        model.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
        assert decode.counter_deltas()["kvferry_failures receive"] == 1
        assert prefill.counter_deltas()["kvferry_bytes send"] == 0


@pytest.mark.parametrize(("first", "second"), [(32, 32), (32, 128)])
def test_a_loaded_window_serves_no_shorter_prefix_wrongly(models, tokens, first, second):
    """A window starts within a block, whose earlier rows a shorter prefix would read."""
    model, own_store = models("window"), connector(host_bytes="64MiB", page_tokens=32)
    with (
        Engine(model.path, connector(), block_size=first) as prefill,
        Engine(model.path, own_store, block_size=second, **EVERY_WINDOW) as decode,
    ):
        for length in (260, 280):
            prompt = tokens(length, seed=length)
            sibling = prompt[:256] + tokens(3)
            check_handoff(model, prefill, decode, prompt)
            model.check(sibling, decode.generate(sibling, 2))  # From the prefix cache.
            decode.reset_prefix_cache()
            model.check(sibling, decode.generate(sibling, 2))  # From the store.
            assert decode.counter_deltas()[LOADED] >= 256

        prompt = tokens(300)
        decode.generate(prompt, 1)
        decode.reset_prefix_cache()
        for length in (300, 290, 260):  # After a restore of 288.
            model.check(prompt[:length], decode.generate(prompt[:length], 2))
        decode.reset_prefix_cache()
        decode.generate(prompt[:260], 1)
        decode.counter_deltas()
        model.check(prompt[:261], decode.generate(prompt[:261], 2))
        assert decode.counter_deltas()["prefix_cache_hits"] == 256  # What was restored is shared.


def test_a_window_computed_after_a_failed_load_is_stored_whole(models, tokens):
    model, own_store = models("window"), connector(host_bytes="64MiB", page_tokens=32)
    with (
        Engine(model.path, connector()) as prefill,
        Engine(model.path, own_store, **EVERY_WINDOW) as decode,
    ):
        prompt = tokens(280)
        params = prefill.prefill(prompt)
        prefill.kill()
        model.check(prompt, decode.generate(prompt, 2, params=params))
        decode.reset_prefix_cache()
        assert decode.counter_deltas()["kvferry_failures receive"] == 1
        model.check(prompt[:240], decode.generate(prompt[:240], 2))
        assert decode.counter_deltas()[LOADED] == 224


def test_a_window_is_stored_where_prompts_end_or_diverge(models, tokens):
    model, system = models("window"), tokens(200)
    with Engine(model.path, connector(host_bytes="64MiB", page_tokens=32)) as engine:
        prompts = [system + tokens(100, seed) for seed in (1, 2, 3)]
        engine.generate(prompts[0], 1)
        # One layer keeps all tokens, and the other two blocks for its window of 48.
        assert engine.counter_deltas()["kvferry_bytes put"] == (288 + 64) * TOKEN_BYTES // 2
        assert [engine.restored_tokens(model, prompt) for prompt in prompts] == [288, 0, 192]


def test_a_request_that_is_both_decode_and_prefill_applies_no_token_twice(models, tokens):
    model, prompt = models("mamba2"), tokens(100)
    with Engine(model.path, connector(), **STATES) as engine:
        both = engine.prefill(prompt) | FOR_DECODE
        second = engine.generate(prompt, 1, params=both).params
        model.check(prompt, engine.generate(prompt, 3, params=second))
        counted = engine.counter_deltas()
        assert (counted["kvferry_offers_refused prompt"], counted[LOADED]) == (1, 99)
