"""Prefixes come back from a store, embedded or served."""

import pytest
from engine_support import served_store
from engines import LOADED, Engine, connector
from models import TOKEN_BYTES
from support import eventually, stopped

import kvferry as kv

EMBEDDED = {"host_bytes": "64MiB", "page_tokens": 32}
BY_SOURCE = "prompt_tokens_cached_by_source"


@pytest.fixture(scope="module")
def shared_engine(dense):
    with Engine(dense.path, connector(**EMBEDDED), block_size=64) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.counter_deltas()  # No test may leave a block held.


@pytest.mark.parametrize(("length", "whole"), [(20, 0), (33, 32), (128, 96), (300, 288)])
def test_all_pages_before_the_last_token_are_restored(dense, engine, tokens, length, whole):
    prompt = tokens(length)
    assert engine.restored_tokens(dense, prompt) == 0
    engine.reset_prefix_cache()
    dense.check(prompt, engine.generate(prompt, 3))
    counted = engine.counter_deltas()
    assert counted[LOADED] == whole
    assert counted["kvferry_bytes restore"] == whole * TOKEN_BYTES
    assert counted["kvferry_bytes put"] == 0


def test_the_next_turn_finds_generated_tokens(dense, engine, tokens):
    first = tokens(60)
    second = first + engine.generate(first, 8).tokens + tokens(30, seed=1)
    assert engine.restored_tokens(dense, second) == 64


def test_only_what_vllm_lacks_is_restored(dense, engine, tokens):
    prompt = tokens(200)
    engine.generate(prompt, 1)
    engine.reset_prefix_cache()
    engine.generate(prompt[:70], 1)
    engine.counter_deltas()
    dense.check(prompt, engine.generate(prompt, 3))
    counted = engine.counter_deltas()
    assert (counted["prefix_cache_hits"], counted[LOADED]) == (64, 128)
    assert counted["kvferry_bytes restore"] == 128 * TOKEN_BYTES


def test_salts_keep_tenants_apart(dense, engine, tokens):
    found = [
        engine.restored_tokens(dense, tokens(70), salt=salt) for salt in ("a", "b", None, "a", None)
    ]
    assert found == [0, 0, 0, 64, 64]


def test_a_reset_straight_after_a_request_keeps_its_pages(dense, engine, tokens):
    engine.generate(tokens(97), 1)  # Its put starts in its last step.
    engine.reset_prefix_cache()
    assert engine.held_blocks() == 0
    assert engine.restored_tokens(dense, tokens(97)) == 96


def test_a_restore_starts_while_the_batch_is_full(dense, tokens):
    limits = {"max_num_seqs": 1, "max_num_inflight_kv_loads": 2}
    with Engine(dense.path, connector(**EMBEDDED), **limits) as engine:
        engine.restored_tokens(dense, tokens(100))
        engine.reset_prefix_cache()
        running = engine.submit(tokens(10, seed=1), 400)
        engine.step()
        waiting = engine.submit(tokens(100), 2)
        eventually(lambda: engine.step() or engine.statuses() != ["RUNNING", "WAITING"])
        assert engine.statuses() == ["RUNNING", "WAITING_FOR_REMOTE_KVS"]
        engine.abort(running)
        dense.check(tokens(100), engine.answer(waiting))


def test_what_an_aborted_prefill_computed_is_kept(dense, engine, tokens):
    name = engine.submit(tokens(300), 1)
    # Its first step comes only once the store has answered the lookup.
    eventually(lambda: engine.step() or engine.statuses() == ["RUNNING"])
    engine.abort(name)
    assert engine.restored_tokens(dense, tokens(300)) == 128


def test_a_request_may_limit_what_is_stored(dense, engine, tokens):
    engine.generate(tokens(200), 1, params={"max_offload_tokens": 70})
    assert engine.restored_tokens(dense, tokens(200)) == 64


def test_adapters_are_kept_apart(dense, tokens, tmp_path):
    dense = dense.within(0.03)
    adapted, adapter = dense.adapted(tmp_path), ("tuned", 1, str(tmp_path))
    with Engine(dense.path, connector(**EMBEDDED), dtype="float16", enable_lora=True) as engine:
        for expected in (0, 64):
            assert engine.restored_tokens(dense, tokens(70)) == expected
            assert engine.restored_tokens(adapted, tokens(70), adapter=adapter) == expected

        prompt = tokens(70, seed=1)  # Nor is an offer taken for another adapter.
        params = engine.prefill(prompt)
        adapted.check(prompt, engine.generate(prompt, 3, params=params, adapter=adapter))
        assert engine.counter_deltas()["kvferry_moves receive"] == 0


def test_a_preempted_request_comes_back_from_the_store(dense, tokens):
    small = {"num_gpu_blocks_override": 5, "max_model_len": 128, "enable_prefix_caching": False}
    with Engine(dense.path, connector(**EMBEDDED), **small) as engine:
        prompts = [tokens(60, seed) for seed in range(2)]
        names = [engine.submit(prompt, 10) for prompt in prompts]
        for prompt, name in zip(prompts, names, strict=True):
            dense.check(prompt, engine.answer(name))
        counted = engine.counter_deltas()
        assert counted["num_preemptions"] > 0
        assert counted["kvferry_bytes restore"] >= 32 * TOKEN_BYTES


def test_the_disk_outlasts_the_engine_but_not_a_reset(dense, tokens, tmp_path):
    transfer = connector(**EMBEDDED, disk_path=str(tmp_path), disk_bytes="1GB")
    with Engine(dense.path, transfer) as engine:
        assert engine.restored_tokens(dense, tokens(100)) == 0
    with Engine(dense.path, transfer) as engine:
        for tier in ("disk", "host"):
            engine.reset_prefix_cache()
            dense.check(tokens(100), engine.generate(tokens(100), 3))
            assert engine.counter_deltas()[f"{BY_SOURCE} {tier}"] == 96
        assert engine.gauge("store_host_bytes_in_use") == 96 * TOKEN_BYTES
        assert engine.gauge("store_disk_bytes_in_use") > 96 * TOKEN_BYTES
        engine.reset_prefix_cache(store_too=True)
        engine.kill()
    with Engine(dense.path, transfer) as engine:
        assert engine.restored_tokens(dense, tokens(100)) == 0


def test_a_rollout_shares_the_disk_folder_and_then_takes_it_over(dense, tokens, tmp_path):
    transfer = connector(**EMBEDDED, disk_path=str(tmp_path), disk_bytes="1GB")
    with Engine(dense.path, transfer).started() as old, Engine(dense.path, transfer) as new:
        assert [engine.restored_tokens(dense, tokens(100)) for engine in (old, new)] == [0, 96]
        old.close()
        old.kill()
        assert new.restored_tokens(dense, tokens(100)) == 96
        assert [new.restored_tokens(dense, tokens(100, seed=1)) for _ in range(2)] == [0, 96]


def test_a_served_store_may_stall_die_and_come_back(dense, tokens, address, tmp_path):
    prompt, disk = tokens(100), ("--disk-path", tmp_path / "disk", "--disk-bytes", "1GB")
    with (
        served_store(address, *disk) as server,
        Engine(dense.path, connector(store=str(address), lookup_timeout=2)) as engine,
    ):
        assert [engine.restored_tokens(dense, prompt) for _ in range(2)] == [0, 96]

        engine.reset_prefix_cache()
        with stopped(server.pid):  # Other requests go on, and an abort leaves no lease.
            waiting = engine.submit(prompt, 3)
            dense.check(tokens(20), engine.generate(tokens(20), 2))
            assert engine.statuses() == ["WAITING"]
            engine.abort(waiting)
        loading = engine.submit(prompt, 3)
        eventually(lambda: engine.step() or engine.statuses() != ["WAITING"])
        engine.abort(loading)
        assert engine.run_until_idle() == 0
        with kv.Store.connect(address) as store:
            eventually(lambda: store.stats.leases == 0)

        engine.reset_prefix_cache()
        with stopped(server.pid):  # The first request gives up on it, and the next does not wait.
            for _ in range(2):
                assert engine.restored_tokens(dense, prompt) == 0
            assert engine.counters()["kvferry_lookup_timeouts"] == 1
        eventually(lambda: engine.restored_tokens(dense, prompt) == 96)

        server.terminate()
        server.wait()
        with served_store(address, *disk):  # The engine was idle, and has noticed nothing.
            assert engine.restored_tokens(dense, prompt) == 96
        assert engine.restored_tokens(dense, prompt) == 0
        assert engine.gauge("store_up") == 0
        with served_store(address, *disk):
            assert engine.restored_tokens(dense, prompt) == 96


def test_dummy_weights_share_nothing_with_real_ones(dense, tokens, address):
    transfer = connector(store=str(address))
    with (
        served_store(address),
        Engine(dense.path, transfer, load_format="dummy") as dummy,
        Engine(dense.path, transfer) as real,
    ):
        dummy.generate(tokens(100), 1)
        assert dummy.counter_deltas()["kvferry_bytes put"] == 96 * TOKEN_BYTES
        assert real.restored_tokens(dense, tokens(100)) == 0


def test_as_a_child_of_vllms_multi_connector(dense, tokens):
    children = {"connectors": [connector("kv_consumer", **EMBEDDED)]}
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    with Engine(dense.path, transfer | {"kv_connector_extra_config": children}) as engine:
        assert [engine.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]
