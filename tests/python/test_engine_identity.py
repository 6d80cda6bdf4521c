"""A model's identity: its files, its configuration and its updates."""

import hashlib
import os
import subprocess
import sys

import pytest
from support import eventually

from kvferry._engine import file_digests
from kvferry._engine.adapters import UNKNOWN_DIGEST, Adapter, AdapterTable
from kvferry._engine.file_digests import FileSet, FileStamp
from kvferry._engine.identity import ModelIdentity, ModelOrigin, WeightUpdates, digest_of


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture(autouse=True)
def reads(tmp_path, monkeypatch):
    """The files that have been hashed. Also makes a file's stamp reliable after only 20 ms."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_TIME_STEP_NS", 20_000_000)
    read, hash_file = [], file_digests.hash_file
    monkeypatch.setattr(file_digests, "hash_file", lambda p: read.append(p) or hash_file(p))
    return read


def write_and_age(path, content):
    path.write_bytes(content)
    eventually(lambda: FileStamp.of(path).is_reliable())
    return path


def test_nothing_here_imports_an_engine():
    code = (
        "import importlib, pkgutil, sys, kvferry._engine as package\n"
        "for module in pkgutil.iter_modules(package.__path__):\n"
        "    importlib.import_module(f'{package.__name__}.{module.name}')\n"
        "print([m for m in sys.modules if m.startswith(('vllm', 'sglang', 'kvferry.vllm'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_files_are_read_once_until_they_change(tmp_path, reads):
    contents = [b"", b"a", os.urandom(3 << 20)]
    paths = [write_and_age(tmp_path / str(n), content) for n, content in enumerate(contents)]
    for _ in range(2):
        assert FileSet(paths).digests() == sorted(map(sha256, contents))
    assert sorted(reads) == paths

    before = paths[2].stat()  # One byte in the middle, with the size and the old time kept.
    changed = bytearray(contents[2])
    changed[2 << 20] ^= 1
    write_and_age(paths[2], changed)
    os.utime(paths[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert FileSet(paths[2:]).digests() == [sha256(changed)]


def test_a_file_that_changes_during_the_load_has_no_digest(tmp_path):
    files = FileSet([write_and_age(tmp_path / "weights", b"old")])
    (tmp_path / "weights").write_bytes(b"new")
    with pytest.raises(OSError, match="weights changed while it was read"):
        files.digests()


@pytest.mark.parametrize("harm", ["torn", "unwritable"])
def test_a_damaged_digest_cache_gives_the_same_digests(tmp_path, monkeypatch, harm):
    path = write_and_age(tmp_path / "weights", b"a")
    FileSet([path]).digests()
    (record,) = (tmp_path / "cache/kvferry/digests").iterdir()
    if harm == "torn":
        record.write_bytes(record.read_bytes()[:-9] + b"\xff")
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert FileSet([path]).digests() == [sha256(b"a")]


def test_a_blob_of_the_hub_is_not_read_unless_it_was_written_over(tmp_path, reads):
    (tmp_path / "blobs").mkdir()
    link = tmp_path / "model.safetensors"
    link.symlink_to(write_and_age(tmp_path / "blobs" / sha256(b"a"), b"a"))
    assert (FileSet([link]).digests(), reads) == ([sha256(b"a")], [])
    eventually(lambda: link.write_bytes(b"b") and link.stat().st_mtime > link.lstat().st_mtime)
    assert FileSet([link]).digests() == [sha256(b"b")]


def test_provenance_is_left_out_of_a_configuration():
    config = {"layers": 2, "text_config": {"theta": 1e4}}
    moved = {
        "_name_or_path": "/a",
        "text_config": {"_name_or_path": "b", "theta": 1e4},
        "layers": 2,
    }
    assert (
        digest_of(config)
        == digest_of(moved)
        == sha256(b'{"layers":2,"text_config":{"theta":10000.0}}')
    )


def test_an_identity_is_as_documented():
    identity = ModelIdentity([ModelOrigin("llama", "c", ("w",), frozenset({("0", 0.5, 2.0)}))])
    start = sha256(b'{"configuration":["c"],"scales":[["0",0.5,2.0]],"weights":[[0,"w"]]}')
    assert identity.at_start == identity.after([WeightUpdates()], None) == f"llama-{start[:32]}"
    later = f'{{"checkpoints":["n"],"resident":[],"start":"{start}","tensors":[],"version":"7"}}'
    assert identity.after([WeightUpdates("n")], "7") == f"llama-{sha256(later.encode())[:32]}"


def test_the_layout_is_no_part_of_an_identity():
    first, second = ("0", 1.0, 1.0), ("1", 1.0, 2.0)
    whole = ModelOrigin("llama", "c", ("target", "draft"), frozenset({first, second}))
    stages = [
        ModelOrigin("llama", "c", ("target",), frozenset({first})),
        ModelOrigin("llama", "c", ("target", "draft"), frozenset({second})),
    ]
    assert ModelIdentity([whole]).at_start == ModelIdentity(stages * 2).at_start
    assert ModelIdentity([whole]).at_start != ModelIdentity(stages[:1]).at_start


def test_unknown_weights_equal_no_others():
    ranks = [ModelOrigin("llama", "c", ("w",)), ModelOrigin("llama", "c", (), problem="streamed")]
    assert ModelIdentity(ranks).at_start != ModelIdentity(ranks).at_start
    assert ModelIdentity(ranks).problem == "streamed"


def test_an_adapter_has_a_name_only_while_the_workers_have_its_files(tmp_path):
    table = AdapterTable(locate=str)

    def name():
        return table.name(1, table.read(1, str(tmp_path)).result())

    assert name() is None
    write_and_age(tmp_path / "adapter_model.safetensors", b"a")
    assert name() == Adapter(1, digest_of([sha256(b"a")]))
    write_and_age(tmp_path / "adapter_model.safetensors", b"b")
    assert name() is None
    table.record_loads({1: digest_of([sha256(b"b")])})
    assert name() == Adapter(1, digest_of([sha256(b"b")]))
    table.record_loads({1: UNKNOWN_DIGEST})
    assert name() is None
