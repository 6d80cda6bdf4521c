"""Options, and what is refused before an engine serves."""

import os
import socket
import tempfile

import pytest
from engines import Engine, EngineError, connector, served_store

import kvferry as kv
from kvferry.vllm._options import read_options
from kvferry.vllm._store_link import _folder_prefix, _sweep


def test_sizes_may_have_units_and_null_is_absent():
    options = read_options({"host_bytes": "2GiB", "arena_bytes": 1 << 20, "store": None})
    assert options.embedded == {"host_bytes": 2 << 30}
    assert options.agent == {"arena_bytes": 1 << 20}
    assert options.store is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_byte": 1}, "'host_byte'; expected any of listen"),
        ({"host_bytes": "lots"}, "host_bytes is 'lots'"),
        ({"store": "a", "host_bytes": 1}, "both store and host_bytes"),
        ({"disk_path": "a"}, "needs host_bytes"),
        ({"ttl": 0}, "ttl is 0"),
        ({"timeout": "long"}, "timeout is 'long'"),
        ({"store": 7}, "store is 7"),
        ({"store": ""}, "store is ''"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(kv.InvalidArgument, match=message):
        read_options(options)


def refusal(*arguments, **options):
    with Engine(*arguments, **options) as engine, pytest.raises(EngineError) as error:
        engine.started()
    return str(error.value)


def test_a_store_that_is_not_there(dense, address):
    assert str(address) in refusal(dense.path, connector(store=str(address)))


def test_pages_that_would_split_packed_blocks(models, address):
    with served_store(address):
        message = refusal(models("packed").path, connector(store=str(address)), block_size=64)
    assert "the store's pages have 32 tokens" in message


def test_a_store_for_state_that_vllm_does_not_keep(models):
    transfer = connector(host_bytes="64MiB")
    message = refusal(models("mamba2").path, transfer, enable_prefix_caching=False)
    assert "needs --enable-prefix-caching" in message


def test_only_the_sockets_of_killed_stores_are_swept(address, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(address.parent))
    with socket.socket(socket.AF_UNIX) as alive, socket.socket(socket.AF_UNIX) as killed:
        for name, each in (("alive", alive), ("killed", killed)):
            path = address.parent / f"{_folder_prefix()}{name}/store"
            path.parent.mkdir()
            each.bind(str(path))
            os.utime(path, (0, 0))
        alive.listen()
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "another-host")
            _sweep()
        assert path.exists()
        _sweep()
    assert [folder.name for folder in address.parent.iterdir()] == [f"{_folder_prefix()}alive"]
