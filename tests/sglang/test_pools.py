"""kvferry's description of SGLang's real pools, against the pools' own accessors."""

import pytest
import torch
from real_pools import SLOTS, describe, plain_pool, scramble, sparse_pool, state_pool
from sglang.srt.mem_cache import memory_pool

import kvferry as kv

TOKENS = 100


def slots(pages, page_size):
    return (torch.tensor(pages)[:, None] * page_size + torch.arange(page_size)).flatten()[:TOKENS]


def pages_for(page_size, seed):
    order = torch.randperm(SLOTS // page_size, generator=torch.Generator().manual_seed(seed))
    return order[: -(-TOKENS // page_size)].tolist()


def through_store(sources, destination, section="rows"):
    """Each of these is a description and its table. A page of the store has all of the tokens."""
    keys = kv.page_keys(range(TOKENS), TOKENS)
    with kv.Store(page_tokens=TOKENS, host_bytes=16 << 20) as store:
        for pools, table in sources:
            store.put(pools.caches("m")[section].span(table, TOKENS), keys).wait()
        cache = destination[0].caches("m")[section]
        with store.lookup(cache.spec, keys) as hit:
            assert hit.tokens == TOKENS
            store.restore(hit, cache.span(destination[1], TOKENS)).wait()


def rows_of(buffer, pool, pages):
    by_slot = buffer.transpose(1, 2).flatten(0, 1) if pool.use_hnd else buffer
    return by_slot[slots(pages, pool.page_size)].view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("ranks", [2, 4], ids=["sharded", "replicated"])
def test_keys_and_values_between_layouts(dtype, ranks):
    sources = [plain_pool(1, 32, dtype, kv_cache_layout="hnd") for _ in range(ranks)]
    whole, theirs, ours = plain_pool(2, 1, dtype), pages_for(32, 0), pages_for(1, 1)
    for rank, pool in enumerate(sources):
        torch.manual_seed(rank * 2 // ranks)
        scramble(pool.k_buffer + pool.v_buffer)
    described = [(describe(pool, rank, ranks), theirs) for rank, pool in enumerate(sources)]
    through_store(described, (describe(whole), ours))
    for name in ("k_buffer", "v_buffer"):
        for layer in range(2):
            heads = [rows_of(getattr(p, name)[layer], p, theirs) for p in sources[:: ranks // 2]]
            found = rows_of(getattr(whole, name)[layer], whole, ours)
            assert torch.equal(found, torch.cat(heads, dim=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_latents_with_index_keys(dtype):
    source, destination = (sparse_pool(dtype, skip_topk_layers=[False, True]) for _ in range(2))
    scramble([*source.kv_buffer, source.index_key_cache.buffer[0]])
    theirs, ours = [5, 2], [1, 7]
    through_store([(describe(source), theirs)], (describe(destination), ours))
    for layer in range(2):
        sent, got = (pool.kv_buffer[layer].view(torch.uint8) for pool in (source, destination))
        assert torch.equal(got[slots(ours, 64)], sent[slots(theirs, 64)])

    # SGLang's own move knows where a token's key and scale are.
    expected = sparse_pool(dtype, skip_topk_layers=[False, True]).index_key_cache
    expected.buffer[0][theirs] = source.index_key_cache.buffer[0][theirs]
    expected.move(slots(ours, 64), slots(theirs, 64))
    expected.buffer[0][theirs] = 0
    assert torch.equal(destination.index_key_cache.buffer[0], expected.buffer[0])


@pytest.mark.parametrize(("deltanet", "groups"), [(False, 2), (False, 1), (True, 4)])
def test_state_between_layouts(deltanet, groups):
    """SGLang gives each rank its share of each of the convolution's three inputs, in turn."""
    ssm = torch.randn(2, 8, 16, 4)
    values, first, second = (torch.randn(2, rows, 3) for rows in (8 * 16, groups * 4, groups * 4))
    inputs = [first, second, values] if deltanet else [values, first, second]
    sources = []
    for rank in range(2):
        pool = state_pool(2, groups, deltanet)
        shares = [x if groups == 1 and x is not values else x.chunk(2, 1)[rank] for x in inputs]
        pool.mamba_pool.mamba_cache.conv[0][:, 3] = torch.cat(shares, dim=1)
        pool.mamba_pool.mamba_cache.temporal[:, 3] = ssm.chunk(2, 1)[rank]
        sources.append((describe(pool, rank, 2, groups=groups), [3]))
    whole = state_pool(1, groups, deltanet)
    through_store(sources, (describe(whole, groups=groups), [1]), "state")
    assert torch.equal(whole.mamba_pool.mamba_cache.temporal[:, 1], ssm)
    assert torch.equal(whole.mamba_pool.mamba_cache.conv[0][:, 1], torch.cat(inputs, dim=1))


def test_layers_have_the_models_own_numbers():
    stage = describe(plain_pool(2, start_layer=6)).caches("m")["rows"]
    assert [plane.layers for plane in stage.spec.planes] == [(6, 7), (6, 7)]
    hybrid = describe(state_pool(1, 2, False), groups=2).caches("m")
    assert {s: c.spec.planes[0].layers for s, c in hybrid.items()} == {
        "rows": (1,),
        "state": (0, 2),
    }


def test_a_draft_has_planes_of_its_own_beside_the_targets_state():
    target, draft = state_pool(1, 2, True), state_pool(1, 2, True)
    with pytest.raises(kv.InvalidArgument, match="state of its own"):
        describe(target, drafts=[draft])
    draft.mamba_pool = target.mamba_pool
    planes = describe(target, drafts=[draft]).caches("m")["rows"].spec.planes
    assert {plane.name for plane in planes} == {"k", "v", "draft k", "draft v"}
    draft.size = 64
    with pytest.raises(kv.InvalidArgument, match="the target's slots"):
        describe(target, drafts=[draft])


def with_replay():
    pool = state_pool(1, 2, True)
    pool.mamba_pool.enable_linear_replayssm = True
    return pool


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: plain_pool(2, kind=memory_pool.NoOpMHATokenToKVPool), "NoOpMHATokenToKVPool"),
        (lambda: plain_pool(2, dtype=torch.float8_e4m3fnuz), "rows of torch.float8_e4m3fnuz"),
        (with_replay, "ReplaySSM"),
    ],
)
def test_what_cannot_be_described_is_refused(make, reason):
    pool = make()
    with pytest.raises(kv.InvalidArgument, match=f"cannot describe.*{reason}"):
        describe(pool)
