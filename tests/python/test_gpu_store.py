"""The store and host copies with PyTorch on a GPU: order on streams, layers and pinning."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu_support import assign, busy_stream
from oracle import HND, Rank
from store_support import LAYOUT, PAGE, keys_of, put, restored_pages, server
from support import eventually, needs_gpu

import kvferry as kv

pytestmark = needs_gpu


@pytest.fixture(params=["kernel", "dma"])
def store(request):
    policy = kv.CopyPolicy(method=request.param)
    with kv.Store(page_tokens=PAGE, host_bytes=1 << 20, policy=policy, gpu=0) as opened:
        eventually(lambda: opened.stats.pinned_bytes)
        # Loading a kernel and making buffers would wait for a busy stream.
        warm = Rank(LAYOUT, "cuda")
        opened.put(warm.span, keys_of(0)).wait()
        with opened.lookup(warm.cache.spec, keys_of(0)) as hit:
            opened.restore(hit, warm.span).wait()
        yield opened


@pytest.mark.parametrize("memory", ["cuda", "pinned"])
def test_a_put_comes_after_the_stream_that_writes(store, memory):
    computed, source = Rank(LAYOUT, "cuda").fill(1), Rank(LAYOUT, memory)
    with busy_stream() as stream:
        assign(source, computed)
        handle = store.put(source.span, keys_of(1), stream=None if memory == "cuda" else stream)
        assert not handle.done()
    handle.wait()
    assert restored_pages(store, 1) == 4


def test_a_put_behind_a_busy_stream_expires_and_holds_up_no_other(store):
    source = Rank(LAYOUT, "cuda")
    with busy_stream() as stream:
        handle = store.put(source.span, keys_of(1))
        put(store, 2)
        with pytest.raises(kv.Timeout):
            handle.wait(0.001)
        assert not stream.query()
    assert store.peek(source.cache.spec, keys_of(1)) == 0


def test_a_restore_comes_after_the_stream_that_reads_and_before_the_one_that_waits(store):
    put(store, 1)
    rank, before, after = (Rank(LAYOUT, "cuda").fill(2) for _ in range(3))
    before.fill(3)
    consumer = torch.cuda.Stream()
    with store.lookup(rank.cache.spec, keys_of(1)) as hit, busy_stream() as stream:
        assign(before, rank)
        handle = store.restore(hit, rank.span)
        with torch.cuda.stream(consumer):
            for (_, layer, to), (*_, flat) in zip(after.arrays(), rank.arrays(), strict=True):
                handle.wait_layer(layer)
                to.copy_(flat, non_blocking=True)
        assert not stream.query() and not handle.layer_done(0)
    torch.cuda.synchronize()
    before.check(2)
    after.check(1)


def test_a_large_pool_serves_before_it_is_pinned():
    source = Rank(LAYOUT, "cuda").fill(1)
    with kv.Store(page_tokens=PAGE, host_bytes=16 << 30) as store:
        store.put(source.span, keys_of(1)).wait()
        assert 0 < store.stats.pinned_bytes < 16 << 30
        eventually(lambda: store.stats.pinned_bytes > 128 << 20)
        assert restored_pages(store, 1) == 4


@pytest.mark.parametrize("method", ["kernel", "dma"])
def test_parts_that_span_pinned_slices_through_a_server(tmp_path_factory, method):
    address = tmp_path_factory.mktemp("s") / "socket"
    source = torch.randint(256, (3, 4, PAGE, 3, 1 << 17), dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source)
    origin, cache = (
        kv.Cache([kv.Plane("k", list(each), replicated=True)], model="m")
        for each in (source, target)
    )
    with server(address, host_bytes="128MiB"):
        writer, reader = (
            kv.Store.connect(address, policy=kv.CopyPolicy(method=method)) for _ in range(2)
        )
        writer.put(origin.span([3, 2, 1, 0], 4 * PAGE), keys_of(1)).wait()
        with reader.lookup(cache.spec, keys_of(1)) as hit:
            handle = reader.restore(hit, cache.span(range(4), hit.tokens))
            handle.wait()
    assert handle.stats.method == method
    assert torch.equal(target, source.flip(1))


@pytest.mark.parametrize("method", ["kernel", "dma"])
def test_a_non_blocking_copy_is_ordered_on_its_stream(method):
    options = {"policy": kv.CopyPolicy(method=method), "non_blocking": True}
    computed, source = Rank(LAYOUT, "cuda").fill(1), Rank(LAYOUT, "cuda")
    host = Rank(replace(LAYOUT, order=HND, seed=1), "pinned")
    kv.copy(source.span, host.span, **options)
    with busy_stream() as stream:
        assign(source, computed)
        assert kv.copy(source.span, host.span, **options).method == method
        assert not stream.query()
    stream.synchronize()
    host.check(1)


def test_segments_follow_the_current_stream():
    gpu, host = torch.zeros(4096, dtype=torch.uint8, device="cuda"), torch.zeros(2048).pin_memory()
    offsets = np.arange(0, 4096, 64)
    with busy_stream():
        gpu.fill_(1)
        stats = kv.copy_segments(
            offsets + gpu.data_ptr(),
            torch.from_numpy(2 * offsets + host.data_ptr()),
            [64] * 64,
            buffers=[host, gpu],
        )
    assert (stats.method, stats.launches) == ("kernel", 1)
    assert host.view(torch.uint8).view(64, 2, 64).sum((0, 2)).tolist() == [4096, 0]
