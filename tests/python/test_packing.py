"""Packed bf16 on disk and on the lanes. The disk's bytes are decoded here as the manual says."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from support import needs_gpu, needs_nixl

import kvferry as kv

VERSION_2 = Path(__file__).parent / "store-v2"
PAGE, HEADS, DIM, LAYERS = 16, 5, 128, 4
TILES = LAYERS * HEADS  # In a page, which thus has one spill slot.
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def contents(tokens):
    """Bits as [layer, token, head, dim], from no random generator, so they never change.

    The first page has exceptions and one spilled tile. The second does not fit.
    """
    index = np.arange(LAYERS * tokens * HEADS * DIM, dtype=np.uint64)
    noise = (index * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)).astype(np.uint16)
    noise = noise.reshape(LAYERS, tokens, HEADS, DIM)
    bits = noise & 0x87FF | 112 << 7
    bits[:, ::5, :, 7] = 0x8000
    bits[1, :PAGE, 2] = noise[1, :PAGE, 2]
    bits[:2, PAGE : 2 * PAGE] = noise[:2, PAGE : 2 * PAGE]
    return bits


def span_of(bits, device="cpu", heads=range(HEADS), head_major=False):
    """A span of all tokens in `bits`, and a function that reads its bits back."""
    array = torch.from_numpy(bits[:, :, heads].view(np.int16).copy()).to(device)
    if head_major:
        array = array.transpose(1, 2).contiguous().transpose(1, 2)
    plane = kv.Plane(
        "k",
        list(array.view(torch.bfloat16)[:, None]),
        heads=kv.Heads(heads.start, heads.stop, HEADS),
    )
    span = kv.Cache([plane], model="test").span([0], bits.shape[1])
    return span, lambda: array.cpu().numpy().view(np.uint16)


KEYS = kv.page_keys(range(3 * PAGE), PAGE)


def open_store(folder):
    sizes = {"page_tokens": PAGE, "host_bytes": 1 << 20, "disk_bytes": 1 << 20}
    return kv.Store(**sizes, disk_path=folder, pack=True)


def restored(store, device="cpu"):
    """Restores into another layout, checks the bits, and returns the hit's pages."""
    bits, heads = contents(3 * PAGE), range(1, 4)
    with store.lookup(span_of(bits)[0]._cache.spec, KEYS) as hit:
        if hit:
            bits = bits[:, : hit.tokens]
            span, read = span_of(~bits, device, heads, head_major=True)
            store.restore(hit, span).wait()
            assert np.array_equal(read(), bits[:, :, heads])
    return hit.tokens // PAGE


def split(file):
    label_size = struct.unpack_from("<I", file, 12)[0]
    return file[40 : 40 + label_size], file[40 + label_size :]


def unpacked(data):
    bodies = np.frombuffer(data, "<u2", TILES * 1536).reshape(TILES, 3, 512)
    headers = np.frombuffer(data, "<u2", TILES * 32, bodies.nbytes).reshape(TILES, 16, 2)
    slots = np.frombuffer(data, "<u2", offset=bodies.nbytes + headers.nbytes).reshape(-1, 512)
    for (a, b, c), ((base, count), *entries) in zip(bodies, headers, strict=True):
        if count == 0xFFFF:
            yield np.concatenate([a, b, c, slots[entries[0][0]]])
            continue
        d = (a >> 11 & 15) | (b >> 11 & 15) << 4 | (c >> 11 & 7) << 8 | (c >> 14 & 1) << 15
        tile = (np.concatenate([a, b, c, d]) & 0x87FF) + base
        for value, position in entries[:count]:
            tile[position] = value
        yield tile


def part_of(folder, page):
    return next(path for path in folder.rglob("*.kvpart") if KEYS[page] in path.read_bytes())


@each_device
def test_packed_files_are_as_documented(tmp_path, device):
    bits = contents(3 * PAGE)
    with open_store(tmp_path) as store:
        put = store.put(span_of(bits, device)[0], KEYS)
        put.wait()
        assert (put.stats.bytes, put.stats.packed_bytes) == (bits.nbytes, bits.nbytes // 3 * 2)
    for page in range(3):
        label, data = split(part_of(tmp_path, page).read_bytes())
        assert label.endswith(b"bf16-in-12") == (page != 1)
        assert len(data) == (TILES * 4096 if page == 1 else TILES * 3136 + 1024)
        values = np.frombuffer(data, "<u2") if page == 1 else np.concatenate([*unpacked(data)])
        expected = bits[:, page * PAGE : (page + 1) * PAGE].swapaxes(1, 2)
        assert np.array_equal(values, expected.ravel())


@each_device
def test_a_folder_of_version_2_opens_whole(tmp_path, device):
    with open_store(shutil.copytree(VERSION_2, tmp_path / "store")) as store:
        assert restored(store, device) == 3
        assert store.stats.corrupt_parts == 0


@pytest.mark.parametrize("checksum", ["wrong", "right"])
@pytest.mark.parametrize(
    "header", [(0, 16), (0xFFFF, 0), (0, 0xFFFF, 1, 0), (0, 1, 0, 2048)], ids=str
)
def test_a_damaged_packed_page_is_a_miss(tmp_path, checksum, header):
    xxh64 = pytest.importorskip("xxhash").xxh64_intdigest
    folder = shutil.copytree(VERSION_2, tmp_path / "store")
    file = bytearray(part_of(folder, 2).read_bytes())
    struct.pack_into(f"<{len(header)}H", file, len(file) - 1024 - 64, *header)
    if checksum == "right":
        label, data = split(file)
        struct.pack_into("<Q", file, 32, xxh64(data, xxh64(label)))
    part_of(folder, 2).write_bytes(file)
    with open_store(folder) as store:
        assert restored(store) == 2
        assert store.stats.corrupt_parts == 1


@each_device
@pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=needs_nixl)])
@pytest.mark.parametrize("wishes", [(True, True), (True, False), (False, True)], ids=str)
def test_a_lane_packs_if_both_agents_want_it(device, transport, wishes):
    bits = contents(1024)
    bits[3, :64, 1:] = np.arange(64 * 4 * DIM, dtype=np.uint16).reshape(64, 4, DIM) * 2 + 1
    bits[3, 64:128, 1:] = bits[3, :64, 1:] - 1  # Together, every bit pattern.
    heads = range(1, HEADS)
    target, read = span_of(~bits, device, heads, head_major=True)
    options = {"path": "staged", "transport": transport, "checksum": True, "arena_bytes": 1 << 22}
    with (
        kv.Agent(**options, pack=wishes[0]) as sender,
        kv.Agent(**options, pack=wishes[1]) as receiver,
    ):
        handles = (
            sender.send("key", span_of(bits, device)[0]),
            receiver.receive("key", target, sender.address),
        )
        for handle in handles:
            handle.wait(30)
            assert handle.stats.lane == transport
            assert handle.stats.packed_bytes == (target.bytes if all(wishes) else 0)
    assert np.array_equal(read(), bits[:, :, heads])


@pytest.mark.parametrize("make", [kv.Agent, lambda pack: kv.Store(host_bytes=4096, pack=pack)])
def test_pack_must_be_a_bool(make):
    with pytest.raises(kv.InvalidArgument, match="pack"):
        make(pack="no")
