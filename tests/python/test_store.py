"""kv.Store in one process."""

import gc
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
from oracle import HND, Layout, LogicalPlane, Rank
from store_support import LAYOUT, PAGE, PAGE_BYTES, keys_of, put, restored_pages

import kvferry as kv


@pytest.fixture
def store():
    with kv.Store(page_tokens=PAGE, host_bytes=1 << 20) as opened:
        yield opened


def test_all_ranks_agree_on_one_hit_through_a_pickle(store):
    for rank in range(8):
        stop = 3 * PAGE if rank > 5 else 4 * PAGE
        put(store, 1, replace(LAYOUT, tensor=(rank, 8), tokens=range(stop)))
    assert store.stats.put_bytes == 4 * PAGE_BYTES - 3 * 2 * PAGE * 32
    layouts = [
        replace(LAYOUT, tensor=(rank, 2), layers=layers, order=HND, block_rows=5)
        for rank in range(2)
        for layers in (range(2), range(2, 3))
    ]
    specs = pickle.loads(pickle.dumps([Rank(layout).cache.spec for layout in layouts]))
    assert store.peek(specs[0], keys_of(1)) == 4 * PAGE
    with store.lookup(specs, keys_of(1)) as hit:
        assert hit.tokens == 3 * PAGE
        for layout in layouts:
            rank = Rank(replace(layout, tokens=range(7, hit.tokens - 3)))
            with pickle.loads(pickle.dumps(hit)) as handed:
                store.restore(handed, rank.span).wait()
            rank.check(1)
    assert store.stats.leases == 0


def test_layers_can_be_put_and_restored_apart(store):
    source, rank = Rank(LAYOUT).fill(1), Rank(LAYOUT)
    for layer in range(3):
        assert store.peek(rank.cache.spec, keys_of(1)) == 0
        span = source.cache.span(source.tables, LAYOUT.tokens, layers=[layer])
        store.put(span, keys_of(1)).wait()
    with store.lookup(rank.cache.spec, keys_of(1)) as hit:
        handle = store.restore(hit, rank.cache.span(rank.tables, hit.tokens, layers=[0, 2]))
    handle.wait_layer(2)
    assert handle.layer_done(1)
    rank.check(1, only=lambda name, layer: layer != 1)


def test_another_model_dtype_format_or_tenant_misses(store):
    def cache(model="m", dtype=np.int16, total=2, **options):
        arrays = [np.ones((4, PAGE, 2, 8), dtype)]
        return kv.Cache(
            [kv.Plane("k", arrays, heads=kv.Heads(0, 2, total), **options)], model=model
        )

    store.put(cache().span(range(4), 4 * PAGE), keys_of(1)).wait()
    assert store.peek(cache().spec, keys_of(1)) == 4 * PAGE
    for other in (cache("n"), cache(dtype=np.float16), cache(format="x"), cache(total=4)):
        assert store.peek(other.spec, keys_of(1)) == 0
    assert store.peek(cache().spec, keys_of(2)) == 0
    image = kv.page_keys(range(4 * PAGE), PAGE, salt="1", extra={2 * PAGE + 1: b"image"})
    assert store.peek(cache().spec, image) == 2 * PAGE


def test_state_of_token_1000_is_never_restored_with_512_tokens():
    layout = Layout(shapes=(LogicalPlane("k"), LogicalPlane("ssm", state=True)), tokens=range(1000))
    source, keys = Rank(layout).fill(), kv.page_keys(range(1000), 256)
    with kv.Store(page_tokens=256, host_bytes=8 << 20) as store:
        handle = store.put(source.span, keys)
        handle.wait()
        assert "state was left out" in handle.stats.reason
        assert store.peek(source.cache.spec, keys[:2]) == 0
        with store.lookup(source.cache.spec, keys) as hit:
            assert not hit
            rank = Rank(replace(layout, tokens=range(hit.tokens)))
            store.restore(hit, rank.span).wait()
    rank.check_untouched()


def test_a_store_too_small_for_one_page_is_left_untouched():
    small = replace(LAYOUT, tensor=(0, 4), layers=range(1))
    with kv.Store(page_tokens=PAGE, host_bytes=PAGE_BYTES - 1) as store:
        put(store, 1, small)
        with pytest.raises(kv.InvalidArgument, match=f"one page .* {PAGE_BYTES} B.*host_bytes"):
            put(store, 2)
        assert restored_pages(store, 1, small) == 4


def test_ranks_of_a_request_larger_than_the_pool_keep_its_first_pages():
    layout = replace(LAYOUT, shapes=(LogicalPlane("k"),))
    with kv.Store(page_tokens=PAGE, host_bytes=2 * 3 * 4 * PAGE * 32) as store:
        for rank in range(4):
            put(store, 1, replace(layout, tensor=(rank, 4)))
        assert restored_pages(store, 1, layout) == 2


def test_a_large_pool_takes_memory_only_as_it_fills_unless_a_cgroup_rules_it_out():
    size, limit = 1 << 42, kv._core.memory_limit(b"/")
    with pytest.warns(match="will not fit"):
        if limit is None or limit > size:
            with kv.Store(page_tokens=PAGE, host_bytes=size) as store:
                put(store, 1)
                assert restored_pages(store, 1) == 4
        else:
            with pytest.raises(kv.InvalidArgument, match=f"a memory limit of {limit} B"):
                kv.Store(page_tokens=PAGE, host_bytes=size)


def test_bad_input_is_named_in_the_error(store):
    rank, keys = Rank(LAYOUT), keys_of(1)
    spec = rank.cache.spec
    nameless = kv.Cache([kv.Plane("k", [np.ones((4, PAGE, 1, 1))], replicated=True)])
    odd_rows = Rank(replace(LAYOUT, shapes=(LogicalPlane("k", tokens_per_row=3),)))
    half = replace(LAYOUT, tensor=(0, 2))
    put(store, 1, half)
    hit = store.lookup(Rank(half).cache.spec, keys[:2])
    other = kv.Store(page_tokens=PAGE, host_bytes=4096)
    for call, named in [
        (lambda: store.put(nameless.span(range(4), PAGE), keys), "names no model"),
        (lambda: store.peek(nameless.spec, keys), "names no model"),
        (lambda: store.put(odd_rows.span, keys), "a row of 3 tokens"),
        (lambda: store.put(rank.span, keys[:3]), "3 keys.*need 4"),
        (lambda: store.put(rank.span, kv.page_keys(range(64), 8)), "pages of 8 tokens"),
        (lambda: store.put(rank.span, ["a"] * 4), "key 0 has type str"),
        (lambda: store.put(rank.span, [b"a", b""]), "key 1 is 0"),
        (lambda: store.put(rank.cache, keys), "a Span"),
        (lambda: store.peek(spec, keys[0]), "a list of bytes"),
        (lambda: store.peek([], keys), "specs is 0"),
        (lambda: store.peek(rank.cache, keys), "spec"),
        (lambda: store.peek(replace(spec, model=None), keys), "spec"),
        (lambda: store.peek([spec, replace(spec, model="x")], keys), "models 'test' and 'x'"),
        (lambda: store.lookup(spec, keys, ttl=0), "ttl"),
        (lambda: store.restore(hit, rank.span), "the hit has 32"),
        (lambda: store.restore(hit, rank.cache.span(rank.tables, 32)), "'k', layer 0, head 2"),
        (lambda: other.restore(hit, rank.span), "another store"),
        (lambda: kv.Store(host_bytes=0), "host_bytes is 0"),
        (lambda: kv.Store(host_bytes=4096, page_tokens=1 << 17), "page_tokens"),
        (lambda: kv.Store(host_bytes=4096, disk_bytes=5), "no disk_path"),
        (lambda: kv.Store(host_bytes=4096, gpu=99), "gpu is 99"),
    ]:
        with pytest.raises(kv.InvalidArgument, match=named):
            call()
    rank.check_untouched()


def test_closing_ends_every_handle(store):
    source = Rank(LAYOUT)
    put(store, 0)
    hit = store.lookup(source.cache.spec, keys_of(0))
    handles = [store.put(source.span, keys_of(request)) for request in range(1, 200)]
    store.close()
    assert all(h.done() and isinstance(h.error, kv.Cancelled | None) for h in handles)
    hit.release()
    with pytest.raises(kv.InvalidArgument, match="closed"):
        store.peek(source.cache.spec, keys_of(0))


def test_dropping_the_handle_and_the_cache_cancels_nothing(store):
    store.put(Rank(LAYOUT).fill(1).span, keys_of(1))
    gc.collect()
    put(store, 2)
    assert restored_pages(store, 1) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(store):
    put(store, 1)
    if (child := os.fork()) == 0:
        try:
            store.flush()
        except kv.InvalidArgument:
            store.close()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert restored_pages(store, 1) == 4
