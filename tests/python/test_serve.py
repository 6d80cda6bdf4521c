"""kvferry serve, with real processes."""

import http.client
import pickle
import socket
import stat
import struct
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from oracle import Rank
from prometheus_client import parser
from store_support import (
    LAYOUT,
    PAGE,
    PAGE_BYTES,
    keys_of,
    process,
    put,
    restored_pages,
    server,
    stop,
)
from support import eventually, resume, stopped, suspend

import kvferry as kv
from kvferry._cli import metrics

RESTORER = """
import pickle, sys
from dataclasses import replace
import kvferry as kv
from oracle import Rank
from store_support import LAYOUT
rank = Rank(replace(LAYOUT, tensor=(3, 4)))
kv.Store.connect(sys.argv[1]).restore(pickle.loads(bytes.fromhex(sys.argv[2])), rank.span).wait()
rank.check(1)
"""


def test_a_hit_is_handed_to_another_process(address):
    with server(address) as child, kv.Store.connect(address) as store:
        assert stat.S_IMODE(address.stat().st_mode) == 0o600
        assert store.page_tokens == PAGE
        for rank in range(2):
            put(store, 1, replace(LAYOUT, tensor=(rank, 2)))
        with (
            store.lookup(Rank(LAYOUT).cache.spec, keys_of(1)) as hit,
            process("-c", RESTORER, address, pickle.dumps(hit).hex()) as restorer,
        ):
            assert restorer.wait(60) == 0
        stop(child)
    assert not address.exists()


def test_a_path_may_be_longer_than_a_sockets_address(tmp_path):
    address = tmp_path / ("x" * 200) / "store"
    address.parent.mkdir()
    with server(address) as child, kv.Store.connect(address) as store:
        put(store, 1)
        store.purge("test")
        assert restored_pages(store, 1) == 0
        stop(child)
    assert not address.exists()
    with pytest.raises(kv.InvalidArgument, match="a file name of up to 80 B"):
        kv.Store.connect(address.with_name("y" * 81))


def test_metrics_are_what_prometheus_reads(address):
    with server(address, "--metrics", 0) as child, kv.Store.connect(address) as store:
        url = urlsplit(child.stdout.readline().split()[-1])
        assert url.hostname == "127.0.0.1"
        put(store, 1)
        restored_pages(store, 1)
        connection = http.client.HTTPConnection(url.hostname, url.port)
        connection.request("GET", url.path)
        text = connection.getresponse().read().decode()
    families = parser.text_string_to_metric_families(text)
    values = {s.name: (family.type, s.value) for family in families for s in family.samples}
    assert values["kvferry_store_pages"] == ("gauge", 4)
    assert values["kvferry_store_hit_tokens_total"] == ("counter", 4 * PAGE)
    assert values["kvferry_store_put_bytes_total"] == ("counter", 4 * PAGE_BYTES)


def test_the_metrics_port_drops_bad_clients_quietly(capfd, monkeypatch):
    monkeypatch.setattr(metrics._Handler, "timeout", 0.2)
    with (
        kv.Store(host_bytes=1 << 20) as store,
        metrics.serving_metrics(("127.0.0.1", 0), lambda: store.stats) as url,
    ):
        endpoint = urlsplit(url).hostname, urlsplit(url).port
        with socket.create_connection(endpoint) as resetting:
            resetting.sendall(b"GET /metr")
            resetting.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with socket.create_connection(endpoint, timeout=30) as silent:
            assert silent.recv(1) == b""
        connection = http.client.HTTPConnection(*endpoint)
        connection.request("GET", "/other")
        assert connection.getresponse().status == 404
    assert capfd.readouterr() == ("", "")


# This client forks a child that keeps its socket open, as an engine's workers do.
BUSY_CLIENT = """
import itertools, os, sys, time
import numpy as np
import kvferry as kv
from oracle import Rank
from store_support import LAYOUT, keys_of
store = kv.Store.connect(sys.argv[1])
hit = store.lookup(Rank(LAYOUT).cache.spec, keys_of(1), ttl=1e6)
if os.fork() == 0:
    while os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    os._exit(0)
array = np.ones((4, 16, 1 << 19), np.uint8)
cache = kv.Cache([kv.Plane("k", [array], axes="block token dim", replicated=True)], model="big")
print(hit.tokens)
for request in itertools.count():
    store.put(cache.span(range(4), 64), keys_of(request)).wait()
"""


def test_a_killed_client_leaves_no_lease_and_no_half_page(address):
    with server(address, host_bytes="2GiB"), kv.Store.connect(address) as store:
        put(store, 1)
        with process("-c", BUSY_CLIENT, address) as client:
            assert client.stdout.readline() == f"{4 * PAGE}\n"

            def stopped_in_a_put():
                suspend(client.pid)
                time.sleep(0.1)  # The server reads what the client had sent.
                stats = store.stats
                if stats.host_bytes_in_use == stats.put_bytes:
                    resume(client.pid)
                return stats.host_bytes_in_use > stats.put_bytes

            eventually(stopped_in_a_put)
            assert store.stats.leases == 1
        eventually(lambda: store.stats.clients == 1)
        stats = store.stats
        assert (stats.leases, stats.moves, stats.abandoned_puts) == (0, 0, 1)
        assert stats.host_bytes_in_use == stats.put_bytes
        assert restored_pages(store, 1) == 4
    address.unlink(missing_ok=True)  # The client's forked child ends once this is gone.


def test_a_killed_server_leaves_nothing_and_comes_back_with_its_disk(address, tmp_path):
    disk = ("--disk-path", tmp_path, "--disk-bytes", "1MB")
    rank = Rank(LAYOUT)
    with server(address, *disk) as child:
        store = kv.Store.connect(address)
        put(store, 1)
        store.flush()
        hit = store.lookup(rank.cache.spec, keys_of(1))
        mapped = Path(f"/proc/{child.pid}/maps").read_text()
    assert "/memfd:" in mapped and "/dev/shm/" not in mapped  # A file there would outlive it.
    with pytest.raises(kv.PeerLost, match="connect again"):
        store.put(rank.span, keys_of(2)).wait()
    with pytest.raises(kv.PeerLost, match="could not connect"):
        kv.Store.connect(address)
    with server(address, *disk), kv.Store.connect(address) as fresh:
        with pytest.raises(kv.PeerLost):
            store.restore(hit, rank.span)
        with pytest.raises(kv.InvalidArgument, match="before a restart"):
            fresh.restore(hit, rank.span)
        hit.release()
        assert restored_pages(fresh, 1) == 4


def test_a_stopped_server_is_a_timeout(address):
    with server(address) as child, kv.Store.connect(address, timeout=0.5) as store:
        suspend(child.pid)
        with pytest.raises(kv.Timeout, match="did not answer"):
            store.flush()


def test_a_put_that_has_not_begun_to_copy_waits_for_no_server(address):
    with server(address) as child, kv.Store.connect(address, timeout=1000) as store:
        with stopped(child.pid):
            handles = [store.put(Rank(LAYOUT).span, keys_of(request)) for request in (1, 2)]
            for handle in reversed(handles):
                with pytest.raises(kv.Timeout, match="before the wait expired"):
                    handle.wait(0.1)
        put(store, 3)
        assert [restored_pages(store, request) for request in (1, 2, 3)] == [0, 0, 4]


def test_an_address_that_is_taken_is_left_alone(address, cli):
    with server(address):
        assert "in use" in cli("serve", address, "--host-bytes", "1M", status=2)
        kv.Store.connect(address).close()
    address.unlink()
    address.write_text("mine")
    assert "is no socket" in cli("serve", address, "--host-bytes", "1M", status=2)
    assert address.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--host-bytes", "lots"], "'lots'"),
        (["--host-bytes", "1"], "host_bytes is 1"),
        (["--host-bytes", "1M", "--disk-path", "folder"], "--disk-bytes"),
        (["--host-bytes", "1M", "--metrics", "99999"], "'99999'"),
    ],
)
def test_bad_input_is_named_in_the_error(address, cli, options, named):
    assert named in cli("serve", address, *options, status=2)
    assert not address.exists()
