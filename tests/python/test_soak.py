"""Many transfers with random cancels, between real processes."""

import ctypes
import gc
import itertools
import random
import time
from pathlib import Path

import numpy as np
import pytest
from routes import await_idle
from support import needs_nixl

import kvferry as kv

_AT_ONCE = 50
_BLOCKS = 3
# A sender remembers its last 16,384 keys, and as many keys that were declined before their send.
# Its memory grows until it has seen that many of each.
_WARM_UP = 17_000


def words(number):
    """A request's blocks. Every word is unique, within a request and across requests."""
    flat = np.arange(_BLOCKS * 4 * 2 * 64, dtype=np.uint64) + (number << 32)
    return flat.reshape(_BLOCKS, 4, 2, 64)


def prepare(worker, axes):
    array = np.zeros((_AT_ONCE * _BLOCKS, *((4, 2) if axes == "token head" else (2, 4)), 64), "u8")
    plane = kv.Plane("k", [array], axes=f"block {axes} dim", heads=kv.Heads(0, 2, 2))
    worker.cache = kv.Cache([plane])
    worker.view = array if axes == "token head" else array.swapaxes(1, 2)


def one_round(worker, address, first):
    """Sends a batch, or receives one if `address` is given. Returns how many succeeded.

    Blocks are overwritten as soon as their handle is done, as an engine would do.
    """
    choose, completions = random.Random(first + bool(address)), kv.Completions()
    doomed, succeeded = [], 0
    for slot in range(_AT_ONCE):
        blocks, key = slice(slot * _BLOCKS, (slot + 1) * _BLOCKS), str(first + slot)
        span = worker.cache.span(range(blocks.start, blocks.stop), 4 * _BLOCKS)
        if address:
            handle = worker.agent.receive(key, span, address)
        else:
            worker.view[blocks] = words(first + slot)
            handle = worker.agent.send(key, span)
        completions.add(handle, (blocks, first + slot))
        if choose.random() < 0.15:
            doomed.append(handle)
        if doomed and choose.random() < 0.1:
            doomed.pop().cancel()
    while len(completions):
        if doomed:
            doomed.pop(0).cancel()
        for (blocks, number), handle in completions.collect(None):
            assert isinstance(handle.error, kv.Cancelled | None), handle.error
            if handle.error is None:
                succeeded += 1
                assert np.array_equal(worker.view[blocks], words(number))
            worker.view[blocks] = 0
    assert not worker.view.any(), "blocks were written after they had come back"
    return succeeded


def decline(worker, address, keys):
    for key in keys:
        worker.agent.decline(key, address)


def send_declined(worker, keys):
    span = worker.cache.span([0], 4)
    for handle in [worker.agent.send(key, span) for key in keys]:
        handle.wait(60)


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def resource_usage(worker):
    """The malloc bytes in use, the number of open descriptors, and the agent's stats."""
    time.sleep(0.1)
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.field4 + info.field7, len(list(Path("/proc/self/fd").iterdir())), worker.agent.stats


@pytest.mark.parametrize(
    ("transport", "count"),
    [("auto", 100_000), ("tcp", 20_000), pytest.param("nixl", 20_000, marks=needs_nixl)],
)
def test_no_wrong_byte_and_no_leak(peers, transport, count):
    address, _ = (peer.open(transport=transport, arena_bytes=64 << 10) for peer in peers)
    peers[0].run(prepare, "token head")
    peers[1].run(prepare, "head token")

    firsts = itertools.count(step=_AT_ONCE)

    def next_round():
        first = next(firsts)
        peers[0].start(one_round, None, first)
        peers[1].start(one_round, address, first)
        return [peer.finish() for peer in peers][1]

    def run(transfers):
        succeeded = sum(next_round() for _ in range(transfers // _AT_ONCE))
        assert 0.5 * transfers < succeeded < 0.95 * transfers
        for peer in peers:
            await_idle(peer)
        return [peer.run(resource_usage) for peer in peers]

    for batch in range(_WARM_UP // 1000):
        keys = [f"early {batch} {number}" for number in range(1000)]
        peers[1].run(decline, address, keys)
        # This round follows the declines on one connection, so they have arrived by its end.
        next_round()
        peers[0].run(send_declined, keys)
    before = run(_WARM_UP)
    after = run(count)
    for (old_bytes, *old), (new_bytes, *new) in zip(before, after, strict=True):
        assert new == old
        assert new_bytes - old_bytes < 256 << 10
