"""Reinforcement learning: weights and adapters change in place, between pauses and resets."""

import shutil

import pytest
import torch
from engine_support import served_store
from engines import LOADED, ON_GPU, TRAINED, Engine, connector
from round_trips import check_handoff
from support import eventually, stopped

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def engines(dense, tmp_path_factory):
    address = tmp_path_factory.mktemp("store") / "store.sock"
    transfer = connector(store=str(address))
    with (
        served_store(address),
        Engine(dense.path, transfer, **TRAINED) as prefill,
        Engine(dense.path, transfer, **TRAINED, block_size=64) as decode,
    ):
        yield prefill, decode


def reload(engine, model):
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(model.path)})
    engine.reset_prefix_cache()


@pytest.fixture
def pair(engines, dense):
    """Two engines with the weights that they started with."""
    yield engines
    for engine in engines:
        reload(engine, dense)
        engine.call("update_weight_version", "default")
        engine.counter_deltas()


def is_declined(oracle, prefill, decode, prompt):
    oracle.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
    return decode.counter_deltas()["kvferry_offers_refused identity"] == 1


def by_trainer(engine, model):
    engine.train(model.path, "1")
    engine.reset_prefix_cache()


def by_direct_write(engine, model):
    engine.overwrite(model.path, EMBEDDING)
    engine.reset_prefix_cache()


@pytest.mark.parametrize("update", [reload, by_trainer, by_direct_write])
def test_a_rolling_update(dense, pair, tokens, tmp_path, update):
    prefill, decode = pair
    changed = {"parameter": EMBEDDING} if update is by_direct_write else {}
    tuned, prompt = dense.tuned(tmp_path, **changed), tokens(100)
    assert [engine.restored_tokens(dense, prompt) for engine in pair] == [0, 96]

    update(prefill, tuned)
    assert prefill.restored_tokens(tuned, prompt) == 0
    assert is_declined(dense, prefill, decode, tokens(100, seed=1))

    update(decode, tuned)
    assert decode.restored_tokens(tuned, prompt) == 96
    check_handoff(tuned, prefill, decode, tokens(100, seed=2))


def test_other_contents_under_one_version_share_nothing(dense, pair, tokens, tmp_path):
    for seed, engine in enumerate(pair):
        tuned = dense.tuned(tmp_path / str(seed), seed)
        by_trainer(engine, tuned)
        assert engine.restored_tokens(tuned, tokens(100)) == 0
    assert is_declined(tuned, *pair, tokens(100, seed=1))


def test_a_version_alone_keeps_engines_apart(dense, pair, tokens):
    prefill, decode = pair
    prefill.call("update_weight_version", "7")
    assert is_declined(dense, prefill, decode, tokens(100))
    decode.call("update_weight_version", "7")
    check_handoff(dense, prefill, decode, tokens(100, seed=1))


def test_reloading_the_initial_weights_restores_their_identity(dense, pair, tokens, tmp_path):
    prefill, decode = pair
    reload(prefill, dense.tuned(tmp_path))
    prefill.generate(tokens(10), 1)
    reload(prefill, dense)
    check_handoff(dense, prefill, decode, tokens(100))


def test_blocks_from_before_an_update_stay_in_their_engine(dense, pair, tokens, tmp_path):
    """With no reset, vLLM goes on using them. No other engine may get them under the new name."""
    careless, careful = pair
    tuned, cached, running = dense.tuned(tmp_path), tokens(100), tokens(20, seed=1)
    careless.generate(cached, 1)
    name = careless.submit(running, 60)
    careless.step(3)
    careless.train(tuned.path, "1")
    running += careless.answer(name).tokens
    for prompt in (cached, running):
        assert careless.prefill(prompt) is None
    assert careless.counter_deltas()["kvferry_offers_withheld identity"] == 2

    by_trainer(careful, tuned)
    assert [careful.restored_tokens(tuned, prompt) for prompt in (cached, running)] == [0, 0]
    check_handoff(tuned, careless, careful, tokens(100, seed=2))


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_a_pause_with_every_kind_of_move_in_flight(dense, pair, tokens, tmp_path, mode):
    engine, peer = pair
    prompts = [tokens(100, seed) for seed in range(3)]
    from_peer, to_peer = peer.prefill(prompts[0]), engine.prefill(prompts[1])
    with stopped(peer.process.pid):
        receiving = engine.submit(prompts[0], 3, params=from_peer)
        putting = engine.submit(prompts[2], 30)
        eventually(lambda: engine.step() or "RUNNING" in engine.statuses())
        assert engine.statuses() == ["RUNNING", "WAITING_FOR_REMOTE_KVS"]
        engine.call_core("pause_scheduler", mode)
    assert engine.held_blocks() == 0
    tuned = dense.tuned(tmp_path)
    engine.train(tuned.path, "1")
    engine.call_core("resume_scheduler")
    if mode == "keep":
        tuned.check(prompts[0], engine.answer(receiving))
        assert len(engine.answer(putting).tokens) == 30
    else:
        engine.abort(receiving)
        engine.abort(putting)
    dense.check(prompts[1], peer.generate(prompts[1], 3, params=to_peer))
    assert engine.restored_tokens(tuned, prompts[1]) == 0


def test_offers_end_with_a_sleep_and_transfers_go_on_after_it(dense, pair, tokens):
    sleeper, peer = pair
    check_handoff(dense, sleeper, peer, tokens(100))
    unread = sleeper.prefill(tokens(100, seed=1))
    sleeper.sleep_and_wake_connector()
    dense.check(tokens(100, seed=1), peer.generate(tokens(100, seed=1), 3, params=unread))
    assert peer.counter_deltas()["kvferry_failures receive"] == 1
    assert "the peer is gone" in peer.log().splitlines()[-1]  # Not a timeout.

    assert sleeper.restored_tokens(dense, tokens(100)) == 96
    check_handoff(dense, sleeper, peer, tokens(100, seed=2))
    check_handoff(dense, peer, sleeper, tokens(100, seed=3))


@pytest.mark.skipif(not ON_GPU, reason="vLLM has no GPU")
@pytest.mark.parametrize("level", [1, 2])
def test_sleep(dense, pair, tokens, level):
    sleeper, peer = pair
    check_handoff(dense, sleeper, peer, tokens(100))
    unread = sleeper.prefill(tokens(100, seed=1))
    free = torch.cuda.mem_get_info()[0]
    sleeper.call("sleep", level, reset_connector=False)
    eventually(lambda: torch.cuda.mem_get_info()[0] - free >= 60 << 20)  # The peer has unmapped it.
    dense.check(tokens(100, seed=1), peer.generate(tokens(100, seed=1), 3, params=unread))
    peer.counter_deltas()

    sleeper.call("wake_up")
    if level == 2:
        sleeper.call("collective_rpc", "reload_weights")
    assert sleeper.restored_tokens(dense, tokens(100)) == 96
    check_handoff(dense, sleeper, peer, tokens(100, seed=2))
    check_handoff(dense, peer, sleeper, tokens(100, seed=3))


def test_an_adapter_is_named_by_the_files_that_were_loaded(dense, tokens, address, tmp_path):
    dense, folder, prompt = dense.within(0.03), tmp_path / "adapter", tokens(70)
    folder.mkdir()
    first, adapter = dense.adapted(folder), ("tuned", 1, str(folder))
    copy = ("renamed", 5, str(shutil.copytree(folder, tmp_path / "copy")))
    arguments = {"dtype": "float16", "enable_lora": True, "max_cpu_loras": 4}
    with (
        served_store(address),
        Engine(dense.path, connector(store=str(address)), **arguments) as engine,
    ):
        assert [engine.restored_tokens(first, prompt, adapter=a) for a in (adapter, copy)] == [
            0,
            64,
        ]
        assert engine.restored_tokens(dense, prompt) == 0

        second = dense.adapted(folder)  # The engine still has the first under this number.
        assert engine.restored_tokens(first, prompt, adapter=adapter) == 0
        with Engine(dense.path, connector(store=str(address)), **arguments) as restarted:
            assert restarted.restored_tokens(second, prompt, adapter=adapter) == 0
            params = engine.prefill(tokens(70, seed=1), adapter=copy)
            answer = restarted.generate(tokens(70, seed=1), 3, params=params, adapter=adapter)
            second.check(tokens(70, seed=1), answer)
            assert restarted.counter_deltas()[LOADED] == 0

        # vLLM's own cache knows it by name and path, so it has stale blocks until it is reset.
        engine.generate(tokens(70, seed=2), 1, adapter=adapter)
        reloaded = ("tuned", 2, str(folder))
        engine.generate(tokens(70, seed=2), 1, adapter=reloaded)
        assert engine.restored_tokens(second, tokens(70, seed=2), adapter=reloaded) == 0
        assert engine.restored_tokens(second, prompt, adapter=reloaded) == 64

        # A request for prompt logprobs cannot wait until new files have been read.
        engine.reset_prefix_cache()
        unread = ("third", 3, str(folder))
        engine.generate(tokens(70, seed=3), 1, adapter=unread, prompt_logprobs=0)
        third, reloaded = dense.adapted(folder), ("third", 4, str(folder))
        engine.generate(tokens(70, seed=3), 1, adapter=reloaded)
        assert engine.restored_tokens(third, tokens(70, seed=3), adapter=reloaded) == 0
