"""A connector's options, and its connection to a store."""

import os
import socket
import tempfile
from pathlib import Path

import pytest
from store_support import PAGE, put, restored_pages, server, stop

import kvferry as kv
from kvferry._engine.metrics import MetricsRecorder
from kvferry._engine.options import read_options
from kvferry._engine.own_store import _folder_prefix, _remove_abandoned_sockets
from kvferry._engine.store_connection import StoreConnection


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "0123456789abcdef")


def test_sizes_may_have_units_and_null_is_absent():
    options = read_options({"host_bytes": "2GiB", "arena_bytes": 1 << 20, "store": None})
    assert options.own_store == {"host_bytes": 2 << 30}
    assert options.agent == {"arena_bytes": 1 << 20}
    assert (options.store, options.ttl, options.offer_share) == (None, 30, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_byte": 1}, "'host_byte'; expected any of listen"),
        ({"host_bytes": "lots"}, "host_bytes is 'lots'"),
        ({"store": "a", "host_bytes": 1}, "both store and host_bytes"),
        ({"disk_path": "a"}, "needs host_bytes"),
        ({"host_bytes": 8}, "host_bytes is 8"),
        ({"host_bytes": 1.5}, "host_bytes is 1.5"),
        ({"host_bytes": "1MiB", "page_tokens": 0}, "page_tokens is 0"),
        ({"host_bytes": "1MiB", "disk_path": "a"}, "disk_bytes is 0"),
        ({"host_bytes": "1MiB", "disk_bytes": "1GB"}, "there is no disk_path"),
        ({"transport": "rdma"}, "transport is 'rdma'"),
        ({"path": "fast"}, "path is 'fast'"),
        ({"arena_bytes": 8}, "arena_bytes is 8"),
        ({"pack": "yes"}, "pack is 'yes'"),
        ({"listen": 8000}, "listen is 8000"),
        ({"ttl": 0}, "ttl is 0"),
        ({"timeout": "long"}, "timeout is 'long'"),
        ({"store": 7}, "store is 7"),
        ({"store": ""}, "store is ''"),
        ({"model": ""}, "model is ''"),
        ({"offer_share": 50}, "offer_share is 50"),
        ({"on_load_failure": "retry"}, "on_load_failure is 'retry'"),
        ({"secret_file": "a", "secret": "b"}, "both secret_file and secret"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(kv.InvalidArgument, match=message):
        read_options(options)


def connect_to(folder, **options):
    sizes = {"host_bytes": "1MiB", "disk_path": str(folder), "disk_bytes": "1GB"}
    return StoreConnection(read_options(sizes | options), PAGE, with_events=False)


def test_a_pool_beyond_the_machines_memory_is_warned_of_once(recwarn, monkeypatch):
    monkeypatch.setattr("kvferry._store.machine_memory", lambda: 1 << 20)
    options = read_options({"host_bytes": 1 << 21})  # As each rank does.
    assert not recwarn
    StoreConnection(options, PAGE, with_events=False).close()
    assert ["will not fit" in str(warning.message) for warning in recwarn] == [True]


def test_a_folder_that_another_store_has_is_left_to_it(tmp_path, caplog):
    with kv.Store(page_tokens=PAGE, host_bytes=1 << 20, disk_path=tmp_path, disk_bytes=1 << 30):
        connection, metrics = connect_to(tmp_path), MetricsRecorder()
        connection.call(lambda store: put(store, 1)).result()
        assert connection.status().up
        connection.record_stats(metrics)
        connection.close()
    samples = metrics.take()
    assert (samples["store_pages"], samples["store_disk_bytes"]) == (4, 0)
    assert "no disk tier in this engine" in caplog.text and "in use by another" in caplog.text


def test_a_folder_with_other_pages_is_refused_and_kept(tmp_path):
    connection = connect_to(tmp_path)
    connection.call(lambda store: put(store, 1)).result()
    connection.close()
    with pytest.raises(kv.InvalidArgument, match=f"has pages of {PAGE} tokens"):
        connect_to(tmp_path, page_tokens=64)
    connection = connect_to(tmp_path)
    assert connection.call(lambda store: restored_pages(store, 1)).result() == 4
    connection.close()


def test_a_purge_is_deferred_while_the_store_is_down(tmp_path):
    address, disk = tmp_path / "store", ("--disk-path", tmp_path / "disk", "--disk-bytes", "1GB")
    with server(address, *disk) as child:
        connection = StoreConnection(read_options({"store": str(address)}), PAGE, with_events=False)
        connection.call(lambda store: put(store, 1)).result()
        stop(child)
    connection.purge(["test"])
    assert not connection.status().up
    with server(address, *disk):
        assert connection.call(lambda store: restored_pages(store, 1)).result() == 0
        assert connection.status().generation == 2
    connection.close()


def test_only_the_sockets_of_killed_stores_are_swept(monkeypatch):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as alive,
        socket.socket(socket.AF_UNIX) as killed,
    ):
        monkeypatch.setattr(tempfile, "tempdir", folder)
        for name, each in (("alive", alive), ("killed", killed)):
            path = Path(folder, f"{_folder_prefix()}{name}/store")
            path.parent.mkdir()
            each.bind(str(path))
            os.utime(path, (0, 0))
        alive.listen()
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "another-host")
            _remove_abandoned_sockets()
        assert path.exists()
        _remove_abandoned_sockets()
        assert [each.name for each in Path(folder).iterdir()] == [f"{_folder_prefix()}alive"]
