"""The disk tier: its format, crashes, and folders that must be refused."""

import os
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from oracle import Layout, LogicalPlane, Rank, content
from store_support import LAYOUT, PAGE, PAGE_BYTES, keys_of, process, put, restored_pages, server

import kvferry as kv

VERSION_1 = Path(__file__).parent / "store-v1"
# The contents of that folder: two pages of request 1, with state and a window that starts mid-page.
SAVED = Layout(
    shapes=(
        LogicalPlane("k", heads=2, dims=(2,)),
        LogicalPlane("window", heads=None, dims=(1,), tokens_per_row=2, window=10),
        LogicalPlane("ssm", heads=2, dims=(2, 3), state=True),
    ),
    tokens=range(2 * PAGE),
    layers=range(2),
)


def open_store(folder, **options):
    sizes = {"page_tokens": PAGE, "host_bytes": 4 * PAGE_BYTES, "disk_bytes": 64 << 20}
    return kv.Store(disk_path=folder, **sizes | options)


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def file_of(folder, key):
    return next(path for path in folder.rglob("*.kvpart") if key in path.read_bytes())


def test_a_folder_of_version_1_opens_whole(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "store")
    for _ in range(2):  # The first start raises the folder's version.
        with open_store(folder) as store:
            assert restored_pages(store, 1, SAVED) == 2
            assert store.stats.corrupt_parts == 0
        assert (folder / "kvferry-format").read_text().startswith("version 3")


def test_a_folder_of_version_3_opens_whole_with_or_without_its_journal(tmp_path):
    folder = shutil.copytree(VERSION_1.with_name("store-v3"), tmp_path / "store")
    for _ in range(2):
        with open_store(folder) as store:
            assert (restored_pages(store, 1, SAVED), store.stats.corrupt_parts) == (2, 0)
        (folder / "kvferry-journal").unlink()


def test_a_move_to_subfolders_that_a_crash_has_cut_short_is_finished(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "store")
    (folder / "kvferry-format").write_text(f"version 3\npage_tokens {PAGE}\n")
    (folder / "000").mkdir()
    shutil.move(folder / "0000000000000002.kvpart", folder / "000")
    with open_store(folder) as store:
        assert restored_pages(store, 1, SAVED) == 2
    assert not list(folder.glob("*.kvpart"))


def test_a_start_opens_no_record_and_no_folder_has_many(tmp_path):
    array = np.ones((600, PAGE, 8), np.uint8)
    cache = kv.Cache([kv.Plane("k", [array], axes="block token dim", replicated=True)], model="m")
    with open_store(tmp_path, host_bytes=1 << 20) as store:
        store.put(cache.span(range(600), 600 * PAGE), keys_of(1, 600)).wait()
    assert max(len(list(folder.iterdir())) for folder in tmp_path.glob("00?")) == 256
    for path in tmp_path.rglob("*.kvpart"):
        path.write_bytes(b"")  # Opening it would show the damage.
    with open_store(tmp_path) as store:
        assert (store.stats.pages, store.stats.corrupt_parts) == (600, 0)


def test_files_are_as_documented(tmp_path):
    xxh64 = pytest.importorskip("xxhash").xxh64_intdigest
    layout = Layout(shapes=(LogicalPlane("k", heads=2, dims=(3001,)),), tokens=range(2 * PAGE))
    with open_store(tmp_path, host_bytes=2 << 20) as store:
        put(store, 1, layout)
    assert (tmp_path / "kvferry-format").read_text() == f"version 3\npage_tokens {PAGE}\n"
    file = (tmp_path / "000" / "0000000000000002.kvpart").read_bytes()
    magic, version, label_size, size, label_sum, data_sum = struct.unpack_from("<8sIIQQQ", file)
    label, data = file[40 : 40 + label_size], file[40 + label_size :]
    assert (magic, version, size) == (b"kvferry\0", 2, 3 * 2 * PAGE * 6002)

    def text(value):
        return struct.pack("<I", len(value)) + value

    first, second = keys_of(1)[:2]
    assert label == (
        text(b"test") + text(second) + struct.pack("<IQ", 1, xxh64(first, xxh64(b"test")))
        + text(b"k") + text(b"int16") + struct.pack("<q", 2) + text(b"")
        + struct.pack("<Iqqq?", 1, 3001, 2, 1, False) + struct.pack("<I3iqqI", 3, 0, 1, 2, 0, 2, 0)
    )  # fmt: skip
    expected = xxh64(label)
    assert label_sum == expected
    for start in range(0, size, 256 << 10):
        expected = xxh64(data[start : start + (256 << 10)], expected)
    assert data_sum == expected
    rows = range(PAGE, 2 * PAGE)
    cells = (content(layout.shapes[0], layer, rows, range(2), 1) for layer in range(3))
    assert data == b"".join(layer.swapaxes(0, 1).tobytes() for layer in cells)
    entry = struct.pack("<QQ", 2, size) + text(label)
    assert entry + struct.pack("<Q", xxh64(entry)) in (tmp_path / "kvferry-journal").read_bytes()


@pytest.mark.parametrize("harm", ["swapped", "shorter", "gone", "zeros"])
def test_a_file_corrupted_under_a_running_store_is_a_counted_miss(tmp_path, harm):
    with open_store(tmp_path) as store:
        put(store, 1)
        store.flush()
        put(store, 2)
        store.flush()
        first, third = (file_of(tmp_path, keys_of(1)[page]) for page in (0, 2))
        data = third.read_bytes()
        third.unlink()
        if harm != "gone":
            harmed = {"swapped": first.read_bytes(), "shorter": data[:-1]}
            third.write_bytes(harmed.get(harm, data[:-64] + bytes(64)))
        assert restored_pages(store, 1) == 2
        assert store.stats.corrupt_parts + store.stats.disk_errors == 1
        put(store, 1)
        assert restored_pages(store, 1) == 4


WRITER = """
import itertools, sys
from store_support import put
from test_store_disk import open_store
store = open_store(sys.argv[1], host_bytes=1 << 20)
for request in itertools.count():
    put(store, request)
    if request % 2:
        store.flush()
        print(request)
"""


def test_kill_9_in_mid_traffic_leaves_only_right_pages(tmp_path):
    for survived in (5, 20, 40):
        with process("-c", WRITER, tmp_path) as child:
            while int(child.stdout.readline()) <= survived:
                pass
        (tmp_path / "000" / "00000000000000ff.kvtemp").write_bytes(b"half")
        with open_store(tmp_path) as store:
            pages = [restored_pages(store, request) for request in range(survived + 10)]
            assert pages[:survived] == [4] * survived
            assert store.stats.corrupt_parts == 0
        assert not list(tmp_path.rglob("*.kvtemp"))


FORKING_SERVER = """
import os, sys, time
from kvferry import _core
from kvferry._store import store_options
options = store_options(16, 1 << 20, sys.argv[1], 1 << 20)
server = _core.StoreServer(os.fsencode(sys.argv[2]), options)
if os.fork() == 0:
    print(os.getpid())
time.sleep(300)
"""


def test_a_killed_stores_forked_child_keeps_neither_folder_nor_socket(tmp_path, address):
    with process("-c", FORKING_SERVER, tmp_path, address) as parent:
        child = int(parent.stdout.readline())
    try:
        with server(address, "--disk-path", tmp_path, "--disk-bytes", "1MB"):
            kv.Store.connect(address).close()
    finally:
        os.kill(child, signal.SIGKILL)


REFUSING_DISK = """
import resource, sys
from store_support import put, restored_pages
from test_store_disk import open_store
store = open_store(sys.argv[1])
put(store, 0)
store.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
put(store, 1)
store.flush()
put(store, 2)
store.flush()
print([restored_pages(store, request) for request in (2, 1, 0)], store.stats.disk_errors > 0)
store.close()
"""


def test_a_disk_that_refuses_writes_costs_hits(tmp_path):
    with process("-c", REFUSING_DISK, tmp_path) as child:
        assert child.stdout.read() == "[4, 0, 4] True\n"
    assert not list(tmp_path.rglob("*.kvtemp"))


OUT_OF_DESCRIPTORS = """
import resource, sys
from store_support import put, restored_pages
from test_store_disk import open_store
store = open_store(sys.argv[1])
put(store, 1)
store.flush()
put(store, 2)
store.flush()
usual = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
print(restored_pages(store, 1), end=" ")
resource.setrlimit(resource.RLIMIT_NOFILE, usual)
print(restored_pages(store, 1))
"""


def test_a_temporary_lack_of_descriptors_loses_no_file(tmp_path):
    with process("-c", OUT_OF_DESCRIPTORS, tmp_path) as child:
        assert child.stdout.read() == "0 4\n"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("version 4\nanything\n", "format version 4"),
        ("version 1\npage_tokens 32\n", "pages of 32 tokens"),
        ("", "does not state its version"),
    ],
)
def test_another_format_is_refused_and_left_untouched(tmp_path, text, named):
    (tmp_path / "kvferry-format").write_text(text)
    (tmp_path / "0000000000000001.kvpart").write_text("a newer page")
    (tmp_path / "0000000000000002.kvtemp").write_text("another")
    before = contents(tmp_path)
    with pytest.raises(kv.InvalidArgument, match=named):
        open_store(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_in_use_is_refused_and_others_files_are_kept(tmp_path):
    folder = tmp_path / "a b [é] $x" / "store"
    with open_store(folder) as store:
        (folder / "notes.kvpart").write_text("mine")
        put(store, 1)
        store.flush()
        before = contents(folder)
        with pytest.raises(kv.InvalidArgument, match="in use"):
            open_store(folder, disk_bytes=24576)
        assert contents(folder) == before
    with pytest.raises(kv.InvalidArgument, match="one page in the folder takes 20480 B"):
        open_store(folder, disk_bytes=8192)
    assert contents(folder) == before
    (folder / "kvferry-format").write_text(f"\ufeffversion 1\r\npage_tokens {PAGE}", "utf-8")
    with open_store(folder, disk_bytes=24576) as store:
        assert restored_pages(store, 1) == 1
    assert (folder / "notes.kvpart").read_text() == "mine"
    with pytest.raises(kv.InvalidArgument, match="cannot be used as a folder"):
        open_store(folder / "notes.kvpart")


def test_a_hit_says_how_much_came_from_disk(tmp_path):
    spec = Rank(LAYOUT).cache.spec
    with open_store(tmp_path) as store:
        put(store, 1)
    with open_store(tmp_path) as store:
        for pages, from_disk in [(1, 1), (4, 3), (4, 0)]:
            with store.lookup(spec, keys_of(1)[:pages]) as hit:
                assert (hit.tokens, hit.disk_tokens) == (pages * PAGE, from_disk * PAGE)


def test_a_lookup_with_no_time_gets_what_is_in_memory(tmp_path):
    spec = Rank(LAYOUT).cache.spec
    with open_store(tmp_path) as store:
        put(store, 1)
    with open_store(tmp_path) as store:
        store.lookup(spec, keys_of(1)[:3]).release()
        assert store.lookup(spec, keys_of(1), timeout=0).tokens == 3 * PAGE
        assert store.stats.late_lookups == 1
        with pytest.raises(kv.InvalidArgument, match="timeout"):
            store.lookup(spec, keys_of(1), timeout=-1)


def test_a_purge_outlasts_a_restart_and_spares_other_models_and_open_hits(tmp_path):
    rank = Rank(LAYOUT).fill(3)
    other = kv.Cache([kv.Plane("k", [np.ones((4, PAGE, 1, 8), "u1")], replicated=True)], model="b")
    with open_store(tmp_path, host_bytes=1 << 20) as store:
        put(store, 1)
        store.flush()
        put(store, 2)  # It may still be on its way to the disk.
        put(store, 3)
        store.put(other.span(range(4), 4 * PAGE), keys_of(1)).wait()
        with store.lookup(rank.cache.spec, keys_of(3)) as hit:
            store.purge("test")
            store.purge("a model that it never had")
            assert [restored_pages(store, request) for request in (1, 2, 3)] == [0, 0, 0]
            destination = Rank(replace(LAYOUT, seed=1))
            store.restore(hit, destination.span).wait()
            destination.check(3)
        assert store.stats.pages == 4
        put(store, 2)
    with open_store(tmp_path) as store:
        assert [restored_pages(store, request) for request in (1, 2, 3)] == [0, 4, 0]
        assert store.peek(other.spec, keys_of(1)) == 4 * PAGE


def test_purges_during_puts_and_restores_give_no_wrong_byte(tmp_path):
    def churn(request):
        for _ in range(100):
            put(store, request)
            restored_pages(store, request)

    with open_store(tmp_path, host_bytes=6 * PAGE_BYTES) as store, ThreadPoolExecutor() as threads:
        work = [threads.submit(churn, request) for request in (1, 1, 2)]
        while wait(work, timeout=0.002).not_done:
            store.purge("test")
        assert [each.exception() for each in work] == [None] * 3
        store.purge("test")
        stats = store.stats
        assert (stats.pages, stats.host_bytes_in_use, stats.disk_bytes_in_use) == (0, 0, 0)
    assert not list(tmp_path.rglob("*.kvpart"))
