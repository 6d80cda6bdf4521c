"""A move that does nothing, or that finds nothing to move, says why."""

import socket

import numpy as np
import pytest

import kvferry as kv

NO_LAYERS = "the span's layers and planes match none of the cache's"


def make_cache(*names):
    arrays = {name: [np.zeros((4, 8, 2, 16), np.float16)] for name in names}
    planes = [kv.Plane(name, arrays[name], heads=kv.Heads(0, 2, 2)) for name in names]
    return kv.Cache(planes, model="model")


def stats_of(handle):
    handle.wait(60)
    return handle.stats


@pytest.mark.parametrize(
    ("tokens", "layers", "reason"),
    [(16, [7], NO_LAYERS), (0, None, "the cache holds no row of tokens")],
)
def test_an_empty_copy_or_transfer_has_a_reason(tokens, layers, reason):
    source, destination = (make_cache("k").span([0, 1], tokens, layers=layers) for _ in range(2))
    with kv.Agent() as sender, kv.Agent() as receiver:
        sent = sender.send("key", source)
        received = receiver.receive("key", destination, sender.address)
        for stats in (kv.copy(source, destination), stats_of(received), stats_of(sent)):
            assert stats.bytes == 0 and reason in stats.reason


def test_an_empty_put_or_restore_has_a_reason():
    cache, keys = make_cache("k"), kv.page_keys(list(range(16)), 8)
    with kv.Store(host_bytes=1 << 20, page_tokens=8) as store:
        store.put(cache.span([0, 1], 16), keys).wait(60)
        empty = cache.span([0, 1], 16, layers=[7])
        assert stats_of(store.put(empty, keys)).reason == NO_LAYERS
        with store.lookup(cache.spec, keys) as hit:
            assert stats_of(store.restore(hit, empty)).reason == NO_LAYERS


def test_a_plane_that_no_source_has_lists_the_sources_planes():
    with pytest.raises(kv.Mismatch, match=r"plane 'key'.*the sources' planes are 'k', 'v'$"):
        kv.copy(make_cache("k", "v").span([0], 8), make_cache("key").span([0], 8))


def test_a_refused_connection_is_named():
    with socket.socket() as bound, kv.Agent() as agent:  # It has the port, and does not listen.
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(kv.PeerLost, match="Connection refused"):
            agent.receive("key", make_cache("k").span([0], 8), address).wait(60)
