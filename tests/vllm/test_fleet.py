"""Engines in a fleet: a cluster of stores, an engine on two hosts, and events for routers."""

import os
import subprocess
from contextlib import ExitStack
from itertools import count

import msgspec
import pytest
import zmq
from engine_support import free_port, running, served_store
from engines import ON_GPU, Engine, connector
from models import TOKEN_BYTES
from servers import SERVE_SETTINGS, serve, serve_arguments
from store_support import fleet_of
from support import eventually
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

import kvferry as kv

needs_two_ranks = pytest.mark.skipif(ON_GPU, reason="there is only one GPU")


@needs_two_ranks
def test_engines_on_two_hosts_serve_each_others_prefixes(dense, tokens):
    with fleet_of(2) as fleet:
        fleet.start_master()
        engines, stores = [], []
        for host, ranks in zip(fleet.hosts, (1, 2), strict=True):
            host.serve("--page-tokens", 32, "--host-bytes", "64MiB", "--cluster-bytes", "64MiB")
            stores.append(fleet.enter_context(kv.Store.connect(host.socket)))
            engine = Engine(
                dense.path, connector(store=str(host.socket)), tensor_parallel_size=ranks
            )
            engines.append(fleet.enter_context(engine))
        seeds = count()

        def is_served(writer, reader):
            """On a busy machine the master may answer late, which costs the hit."""
            prompt, before = tokens(200, next(seeds)), stores[reader].stats.cluster_hit_tokens
            assert engines[writer].restored_tokens(dense, prompt) == 0
            stores[writer].flush()
            restored = engines[reader].restored_tokens(dense, prompt)
            return restored == stores[reader].stats.cluster_hit_tokens - before == 192

        eventually(lambda: is_served(0, 1))
        eventually(lambda: is_served(1, 0))


# Each node has a name of its own, and a folder in which the same path is another socket.
AS_NODE = """
import ctypes, os, socket, sys
assert ctypes.CDLL(None).unshare(0x04000000) == 0
socket.sethostname(sys.argv[1])
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""


@needs_two_ranks
def test_an_engine_on_two_hosts_uses_each_hosts_store(dense, tokens, tmp_path, monkeypatch):
    if subprocess.run(["unshare", "--uts", "true"], check=False).returncode:
        pytest.skip("network namespaces cannot be made here")
    transfer, folders = connector(store="store.sock"), [tmp_path / "0", tmp_path / "1"]
    flags = ["--pipeline-parallel-size", 2, "--nnodes", 2, "--master-port", free_port()]
    flags += ["--no-enable-prefix-caching", "--skip-tokenizer-init", "--max-model-len", 512]
    with ExitStack() as stack:
        for folder in folders:
            stack.enter_context(served_store(folder / "store.sock"))
        other = running(
            *("-c", AS_NODE, "another-host", *serve_arguments(dense.path, transfer), *flags),
            *("--node-rank", 1, "--headless"),
            ready=lambda: None,
            env=os.environ | SERVE_SETTINGS,
            cwd=folders[1],
        )
        stack.enter_context(other)
        monkeypatch.chdir(folders[0])
        server = stack.enter_context(serve(dense.path, transfer, *flags))
        stores = [stack.enter_context(kv.Store.connect(f / "store.sock")) for f in folders]
        expected = server.tokens(tokens(200), 3)
        eventually(lambda: all(store.stats.put_bytes == 192 * TOKEN_BYTES // 2 for store in stores))
        assert server.tokens(tokens(200), 3) == expected
        assert server.metric("external_prefix_cache_hits_total") == 192
        eventually(lambda: [s.stats.restored_bytes for s in stores] == [192 * TOKEN_BYTES // 2] * 2)
        eventually(lambda: [store.stats.leases for store in stores] == [0, 0])


class Router:
    """Keeps what a router would of the events of vLLM's own publisher."""

    def __init__(self, stack, replay_port):
        self._socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        self._socket.connect(f"tcp://127.0.0.1:{replay_port}")
        self._next = 0
        self.blocks = {"GPU": {}, "CPU": {}, "STORAGE": {}}

    def update(self):
        """Reads by the publisher's replay socket, which unlike a subscription misses nothing."""
        self._socket.send_multipart([b"", self._next.to_bytes(8, "big")])
        while (frames := self._socket.recv_multipart())[-1]:
            self._next += 1
            for event in msgspec.msgpack.decode(frames[-1], type=KVEventBatch).events:
                self._apply(event)
        return self

    def _apply(self, event):
        if isinstance(event, AllBlocksCleared):
            for blocks in self.blocks.values():
                blocks.clear()
        elif isinstance(event, BlockStored):
            parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
            for n, name in enumerate(event.block_hashes):
                assert name not in self.blocks[event.medium] or event.medium == "GPU"
                contents = event.token_ids[n * size : (n + 1) * size], event.extra_keys[n]
                self.blocks[event.medium][name] = (parents[n], *contents, event.kv_cache_spec_kind)
        else:
            for name in event.block_hashes:
                del self.blocks[event.medium][name]


def test_a_router_sees_the_stores_pages_under_vllms_hashes(dense, tokens, tmp_path):
    pool, port = 4 * 64 * TOKEN_BYTES, free_port()
    disk = {"disk_path": str(tmp_path), "disk_bytes": "64MiB"}
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events |= {"endpoint": f"ipc://{tmp_path}/*", "replay_endpoint": f"tcp://127.0.0.1:{port}"}
    transfer = connector(host_bytes=pool, page_tokens=64, pack=False, **disk)
    with ExitStack() as stack:
        engine = stack.enter_context(
            Engine(dense.path, transfer, kv_events_config=KVEventsConfig(**events))
        )
        router = Router(stack, port)
        subscriber = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.SUB))
        subscriber.subscribe(b"")
        engine.started()
        subscriber.connect(events["endpoint"])
        engine.generate(tokens(260), 1, salt="tenant")
        engine.run_until_idle()
        eventually(lambda: len(router.update().blocks["CPU"]) == 8)
        first = dict(router.blocks["GPU"])
        assert router.blocks["CPU"] == first

        def step_until(condition):
            eventually(lambda: engine.generate([5], 1) and condition(router.update().blocks))

        step_until(lambda blocks: blocks["STORAGE"] == first)
        engine.generate(tokens(260, seed=1), 1)
        step_until(lambda blocks: len(blocks["STORAGE"]) == 16)
        assert router.blocks["CPU"].keys() == router.blocks["GPU"].keys() - first.keys()

        engine.reset_prefix_cache()
        dense.check(tokens(260), engine.generate(tokens(260), 1, salt="tenant"))
        step_until(lambda blocks: blocks["CPU"] == first and len(blocks["STORAGE"]) == 16)
        engine.reset_prefix_cache(store_too=True)
        step_until(lambda blocks: not any(blocks.values()))

        live = []
        while subscriber.poll(0):
            live += msgspec.msgpack.decode(
                subscriber.recv_multipart()[-1], type=KVEventBatch
            ).events
        assert {"CPU", "STORAGE"} <= {getattr(event, "medium", None) for event in live}


def test_a_read_only_engine_and_one_that_stores_only_prompts(dense, tokens, address):
    with (
        served_store(address),
        Engine(dense.path, connector(store=str(address), prompts_only=True)) as writer,
        Engine(dense.path, connector(store=str(address), read_only=True)) as reader,
    ):
        writer.generate(tokens(100), 80)
        assert writer.counter_deltas()["kvferry_bytes put"] == 96 * TOKEN_BYTES
        reader.reset_prefix_cache(store_too=True)
        longer = tokens(100) + tokens(100, seed=1)
        assert [reader.restored_tokens(dense, longer) for _ in range(2)] == [96, 96]
