"""Engines and their stores. Every answer is checked against transformers."""

import time

import pytest
import zmq
from engine_support import free_port, served_store
from msgspec.msgpack import decode
from sglang_servers import (
    ADMIN,
    STATE_FLAGS,
    TOKEN_BYTES,
    Server,
    in_background,
    together,
)
from support import eventually, stopped

import kvferry as kv

OWN = {"host_bytes": "64MiB", "page_tokens": 32}


@pytest.fixture(scope="module")
def engine(dense):
    with Server(dense.path, kvferry=OWN) as server:
        yield server


@pytest.mark.parametrize(("length", "hit"), [(32, 0), (33, 32), (64, 32), (129, 128), (300, 288)])
def test_whole_pages_come_back(engine, dense, tokens, length, hit):
    before = engine.count("bytes", move="restore")
    assert [engine.restored_tokens(dense, tokens(length)) for _ in range(2)] == [0, hit]
    assert engine.count("bytes", move="restore") - before == hit * TOKEN_BYTES
    assert engine.count("failures") == 0


def test_only_what_the_engine_lacks_is_restored(engine, dense, tokens):
    prompt = tokens(200)
    engine.restored_tokens(dense, prompt)
    engine.generate(prompt[:20], 1)  # SGLang then has 16 tokens, which is half of a page.
    before = engine.count("bytes", move="restore")
    dense.check(prompt, answer := engine.generate(prompt, 3))
    assert answer.cached == 192
    assert engine.count("bytes", move="restore") - before == (192 - 16) * TOKEN_BYTES


@pytest.mark.parametrize(("length", "stored"), [(95, 64), (96, 96)])
def test_a_page_that_follows_a_full_hit_is_stored(engine, dense, tokens, length, stored):
    prompt = tokens(130)
    engine.restored_tokens(dense, prompt[:65], 1)
    assert engine.restored_tokens(dense, prompt[:length], 1) == 64
    assert engine.restored_tokens(dense, prompt) == stored


def test_a_later_turn_hits_the_reply_too(engine, dense, tokens):
    first = tokens(50)
    second = first + engine.generate(first, 60).tokens + tokens(10, seed=1)
    assert engine.restored_tokens(dense, second) == 96


def test_requests_load_and_compute_side_by_side(engine, dense, tokens):
    """They outgrow SGLang's own cache, so pages are reused while puts and restores run."""
    shared = tokens(70)
    prompts = [shared + tokens(250 + 7 * seed, seed + 1) for seed in range(12)]
    for lowest_hit in (0, 288):
        engine.flush()
        answers = [in_background(engine.generate, prompt, 4) for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            dense.check(prompt, answer.result())
            assert answer.result().cached >= lowest_hit


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_a_namespace_has_pages_of_its_own(engine, dense, tokens, field):
    requests = [{field: "a"}, {field: "b"}, {}, {field: "a"}]
    assert [engine.restored_tokens(dense, tokens(100), **r) for r in requests] == [0, 0, 0, 96]


def test_a_request_for_the_prompts_logprobs_computes_them(engine, dense, tokens):
    hits = [engine.restored_tokens(dense, tokens(100), logprob_start_len=n) for n in (0, 0, 70)]
    assert hits == [0, 0, 64]


def test_clearing_the_storage_removes_the_pages(engine, dense, tokens):
    engine.restored_tokens(dense, tokens(100))
    assert engine.metric("kvferry_store_pages") >= 3
    engine.post("hicache/storage-backend/clear")
    assert [engine.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]


def test_the_linker_may_be_detached_and_attached_again(engine, dense, tokens):
    def attach(wanted):
        engine.flush()
        engine.request(
            "PUT" if wanted else "DELETE", "unified-cache/external-linker", headers=ADMIN
        )

    attach(False)
    assert [engine.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 0]
    attach(True)
    assert [engine.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]


def test_the_defaults_under_the_python_tree_core(dense, tokens):
    """SGLang's pages then have one token, and kvferry's 64. A hit has at least 256."""
    core = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    with Server(dense.path, core, page_size=1, kvferry={"host_bytes": "64MiB"}) as server:
        assert [server.restored_tokens(dense, tokens(250)) for _ in range(2)] == [0, 0]
        assert [server.restored_tokens(dense, tokens(330, 1)) for _ in range(2)] == [0, 320]
        assert server.waited_layers() == {0, 1}


def test_a_session_does_not_keep_other_prompts_from_the_store(dense, tokens):
    """With pages of one token, all prompts that begin alike are in one branch of the tree."""
    with Server(dense.path, kvferry=OWN, page_size=1, enable_streaming_session=True) as server:
        opening = {"capacity_of_str_len": 1000, "streaming": True}
        session = {"id": server.post("open_session", opening).json(), "share_history": True}
        for turn in range(2):
            server.generate([1, 50 + turn, 60], 2, session_params=session, return_logprob=False)
        server.post("close_session", {"session_id": session["id"]})
        server.generate([1, *tokens(100)], 1)
        assert server.restored_tokens(dense, [1, *tokens(100)]) == 96


def test_an_embedding_model_waits_for_its_restore(dense, tokens):
    """The CPU's copy outruns the model, so this checks the waits themselves."""

    def embed():
        server.flush()
        return server.post("encode", {"input_ids": tokens(100)}).json()["embedding"]

    with Server(dense.path, kvferry=OWN, is_embedding=True) as server:
        assert embed() == pytest.approx(embed(), abs=1e-5)
        assert server.count("bytes", move="restore") == 96 * TOKEN_BYTES
        assert server.waited_layers() == {0, 1}


@pytest.mark.parametrize("kind", ["yarn-latent", "gemma2-window"])
def test_unequal_layouts_share_a_served_store(models, tokens, address, kind):
    model, options = models(kind), {"store": str(address)}
    with (
        served_store(address),
        together(
            Server(model.path, kvferry=options, tp_size=2),
            Server(model.path, kvferry=options, page_size=1),
        ) as (two, one),
    ):
        for seed, (first, second) in enumerate([(two, one), (one, two)]):
            prompt = tokens(300, seed)
            assert [s.restored_tokens(model, prompt) for s in (first, second)] == [0, 288]
            assert second.restored_tokens(model, prompt + tokens(50, 9)) == 288
        # A window is stored where a prompt has diverged, for the next that diverges there.
        branches = [prompt[:170] + tokens(100, seed) for seed in (2, 3)]
        hits = [one.restored_tokens(model, branch) for branch in branches]
        assert hits == [0 if "window" in kind else 160, 160]


def test_state_is_stored_where_a_turn_ends_with_a_page(models, tokens):
    model = models("convolution")
    with Server(model.path, kvferry=OWN, **STATE_FLAGS) as server:
        for length, hit in [(254, 256), (250, 0)]:  # The reply's last token has no row.
            first = tokens(length, length)
            second = first + server.generate(first, 3).tokens + tokens(20)
            assert server.restored_tokens(model, second) == hit


def test_ranks_share_their_own_store_and_its_disk(dense, tokens, tmp_path):
    options = OWN | {"disk_path": str(tmp_path), "disk_bytes": "1GB"}
    with Server(dense.path, kvferry=options, tp_size=2) as server:
        assert [server.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]
        assert server.count("moves", move="restore") == 2
        with kv.Store.connect(tmp_path / "kvferry-engines.sock") as store:
            store.flush()
    with Server(dense.path, kvferry=options | {"read_only": True}) as server:
        assert server.restored_tokens(dense, tokens(100)) == 96
        server.post("hicache/storage-backend/clear")
        assert server.restored_tokens(dense, tokens(100)) == 96
        assert [server.restored_tokens(dense, tokens(100, 1)) for _ in range(2)] == [0, 0]


def test_a_served_store_may_come_late_stall_and_die(dense, tokens, address):
    options = {"store": str(address), "lookup_timeout": 3, "prompts_only": True}
    with Server(dense.path, kvferry=options) as server:
        assert server.restored_tokens(dense, tokens(100)) == 0
        assert server.metric("kvferry_store_up") == 0
        with served_store(address) as store:
            assert [server.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]
            second_turn = tokens(50, 1) + server.generate(tokens(50, 1), 60).tokens
            assert server.restored_tokens(dense, second_turn) == 32

            with stopped(store.pid):  # One request waits, and another overtakes it.
                waiting = in_background(server.generate, tokens(100), 3)
                time.sleep(0.2)
                dense.check(tokens(10), server.generate(tokens(10), 2))
                dense.check(tokens(100), waiting.result())
                assert waiting.result().cached == 0
                assert server.count("lookup_timeouts") == 1
            eventually(lambda: server.restored_tokens(dense, tokens(100)) == 96)
            with kv.Store.connect(address) as client:
                eventually(lambda: client.stats.leases == 0)
        assert server.restored_tokens(dense, tokens(100)) == 0
        with served_store(address):
            assert [server.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]


def test_a_store_that_dies_after_the_lookup_costs_only_the_hit(dense, tokens, address):
    with Server(dense.path, kvferry={"store": str(address)}, max_running_requests=1) as server:
        with served_store(address) as store, kv.Store.connect(address) as client:
            server.restored_tokens(dense, tokens(100))
            before = client.stats.lookups
            running = in_background(server.generate, tokens(5, 1), 480, rid="running")
            time.sleep(0.2)
            waiting = in_background(server.generate, tokens(100), 3)
            eventually(lambda: client.stats.lookups > before)
            store.kill()
        running.result()
        dense.check(tokens(100), waiting.result())
        assert waiting.result().cached == 0
        assert server.count("failures", move="restore") == 1


def test_a_store_that_stalls_under_a_put_or_a_restore_holds_nothing_up(dense, tokens, address):
    """Waiting for `timeout` would outlast the test."""
    options = {"store": str(address), "timeout": 3600}
    with (
        served_store(address) as store,
        kv.Store.connect(address) as client,
        Server(dense.path, kvferry=options, max_running_requests=1) as server,
    ):
        server.restored_tokens(dense, tokens(100))
        before = client.stats.lookups
        running = in_background(server.generate, tokens(5, 1), 480)
        time.sleep(0.2)
        waiting = in_background(server.generate, tokens(100), 3)
        eventually(lambda: client.stats.lookups > before)
        with stopped(store.pid):
            running.result()
            dense.check(tokens(100), waiting.result())
            assert waiting.result().cached == 0
            server.flush()
            assert server.count("failures", move="put") >= 1
        eventually(lambda: server.restored_tokens(dense, tokens(100)) == 96)


def test_events_name_the_stores_pages_as_sglang_names_its_own(dense, tokens):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    publisher = {"publisher": "zmq", "endpoint": endpoint.replace("127.0.0.1", "*")}
    two_pages = {"host_bytes": 80 * TOKEN_BYTES, "page_tokens": 32}
    blocks = {"GPU": {}, "CPU_PINNED": {}}

    def follow(subscriber):
        while subscriber.poll(10):
            for event in decode(subscriber.recv_multipart()[-1])[1]:
                if event["type"] == "BlockStored":
                    hashes, ids = event["block_hashes"], event["token_ids"]
                    parents = [event["parent_block_hash"], *hashes]
                    for n, block in enumerate(hashes):
                        blocks[event["medium"]][block] = (parents[n], ids[16 * n : 16 * n + 16])
                elif event["type"] == "BlockRemoved":
                    for block in event["block_hashes"]:
                        del blocks[event["medium"]][block]
        return [token for _, ids in blocks["CPU_PINNED"].values() for token in ids]

    with (
        Server(dense.path, kvferry=two_pages, kv_events_config=publisher) as server,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.subscribe(b"")
        subscriber.connect(endpoint)
        eventually(lambda: server.flush() or subscriber.poll(100))
        for seed, request in enumerate([{}, {"cache_salt": "tenant"}]):
            prompt = tokens(70, seed)
            server.generate(prompt, 1, **request)
            eventually(lambda: follow(subscriber) == prompt[:64])  # noqa: B023
            assert blocks["CPU_PINNED"].items() <= blocks["GPU"].items()
