"""A request runs while its restore is still in progress, on an engine with the default pages."""

import pytest
from engines import LOADED, Engine, connector
from late_restores import make_restores_late, take_waits
from models import TOKEN_BYTES
from support import eventually

ALL_LAYERS = 99


@pytest.fixture(scope="module")
def shared_engine(dense):
    with Engine(dense.path, connector(host_bytes="64MiB")) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.counter_deltas()  # No test may leave a block held.


@pytest.mark.parametrize(("length", "stored"), [(250, 0), (257, 256), (400, 384)])
def test_a_long_prompt_is_stored_to_its_last_small_page(dense, engine, tokens, length, stored):
    dense.check(tokens(length), engine.generate(tokens(length), 3))
    assert engine.counter_deltas()["kvferry_bytes put"] == stored * TOKEN_BYTES
    assert engine.restored_tokens(dense, tokens(length)) == stored


@pytest.fixture(scope="module")
def late(dense, shared_engine):
    """From here on the engine's restores are late. The first real one has shown it their speed."""
    prompt = [7] * 300
    shared_engine.generate(prompt, 1)
    shared_engine.counter_deltas()
    assert shared_engine.restored_tokens(dense, prompt) == 256
    shared_engine.call("collective_rpc", make_restores_late)


def store(engine, prompt):
    engine.generate(prompt, 1)
    engine.counter_deltas()
    engine.reset_prefix_cache()
    engine.call("collective_rpc", take_waits)


@pytest.mark.parametrize(("length", "waits"), [(300, [0, 1]), (257, [ALL_LAYERS] * 2)])
def test_a_prefill_waits_by_layer_and_a_single_token_for_all(
    dense, engine, late, tokens, length, waits
):
    store(engine, tokens(length))
    dense.check(tokens(length), engine.generate(tokens(length), 3))
    assert engine.call("collective_rpc", take_waits) == [waits]
    counted = engine.counter_deltas()
    assert (counted[LOADED], counted["kvferry_restores_overlapped"]) == (256, 1)


def test_another_request_may_share_the_blocks_that_are_being_restored(dense, engine, late, tokens):
    store(engine, tokens(300))
    prompts = [tokens(300), tokens(300)[:200] + tokens(20, seed=1)]
    admitted = engine.counters()["kvferry_restores_overlapped"]
    first = engine.submit(prompts[0], 2)
    eventually(lambda: engine.step() or engine.counters()["kvferry_restores_overlapped"] > admitted)
    second = engine.submit(prompts[1], 2)
    for prompt, name in zip(prompts, (first, second), strict=True):
        dense.check(prompt, engine.answer(name))
    assert engine.counter_deltas()["prefix_cache_hits"] == 192


def test_the_blocks_of_an_aborted_request_stay_held_until_its_restore_ends(engine, late, tokens):
    store(engine, tokens(300))
    name = engine.submit(tokens(300), 2)
    eventually(lambda: engine.step() or engine.statuses() != ["WAITING"])
    engine.abort(name)
    engine.step(3)
    assert (engine.statuses(), engine.held_blocks()) == ([], 256 // 32)
    engine.reset_prefix_cache()
    assert engine.held_blocks() == 0
