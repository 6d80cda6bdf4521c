"""kv.HotCache from Python. Its logic is tested against an oracle in tests/sparse."""

import gc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import needs_gpu, run_python

import kvferry as kv

SLOTS, K, NEXT_N, SEATS, BLOCK, BLOCKS = 48, 8, 2, 3, 4, 40
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

pytestmark = pytest.mark.filterwarnings("ignore:the compiled graph copies")


def describe(planes, **options):
    options |= {"axes": "block token dim", "replicated": True}
    return kv.Cache([kv.Plane(n, list(a), **options) for n, a in planes.items()], model="test")


class Decode:
    """Two layers of two planes, one with rows of an odd size. All requests share a prefix."""

    def __init__(self, device, **options):
        torch.manual_seed(0)
        self.device = device
        self.host = {
            "latent": torch.randn(2, SEATS * BLOCKS, BLOCK, 72).bfloat16(),
            "scale": torch.randint(256, (2, SEATS * BLOCKS, BLOCK, 7), dtype=torch.uint8),
        }
        if device == "cuda":
            self.host = {name: array.pin_memory() for name, array in self.host.items()}
        self.slots = {
            name: array.new_zeros((2, SEATS, SLOTS, array.shape[-1]), device=device)
            for name, array in self.host.items()
        }
        self.cache = describe(self.host)
        self.hot = kv.HotCache(
            self.cache, describe(self.slots), slots=SLOTS, k=K, next_n=NEXT_N, **options
        )
        table = torch.randperm(SEATS * BLOCKS).view(SEATS, BLOCKS).int()
        table[:, :5] = table[0, :5]
        self.table = table.to(device)
        self.lengths = torch.full((SEATS,), 60, device=device)
        self.batch = {"lengths": self.lengths, "block_table": self.table}

    def indices(self):
        return torch.randint(60, (SEATS * NEXT_N, K), dtype=torch.int32).to(self.device)

    def check(self, layer, indices, slots, table=None):
        indices, slots = indices.cpu().long(), slots.cpu().long()
        assert torch.equal(indices < 0, slots < 0)
        table = (self.table if table is None else table).cpu().repeat_interleave(NEXT_N, 0)
        blocks, valid = table.gather(1, indices.clamp(min=0) // BLOCK), indices >= 0
        for name, host in self.host.items():
            got = self.slots[name][layer].flatten(0, 1).cpu()[slots[valid]]
            assert torch.equal(got, host[layer][blocks[valid], indices[valid] % BLOCK]), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_second_fetch_only_hits(device):
    decode = Decode(device)
    indices = decode.indices()
    first = decode.hot.fetch(1, indices, **decode.batch)
    decode.check(1, indices, first)
    assert first.dtype == torch.int32
    assert torch.equal(decode.hot.fetch(1, indices.long(), **decode.batch), first)
    distinct = sum(len(own.unique()) for own in indices.view(SEATS, -1))
    stats = decode.hot.stats()
    assert (stats.hits, stats.misses, stats.out_of_range, stats.hit_rate) == (
        distinct,
        distinct,
        0,
        0.5,
    )
    assert decode.hot.fetch(1, indices, out=indices, **decode.batch) is indices
    assert torch.equal(indices, first)


def run_steps(decode, capture):
    """Requests come and go, and drafts are rejected, while the calls stay the same."""
    device, hot = decode.device, decode.hot
    seats, starts, lengths = torch.zeros(3, SEATS, dtype=torch.int32, device=device)
    table, scores = decode.table.clone(), torch.zeros(SEATS * NEXT_N, BLOCKS * BLOCK, device=device)
    fresh = {name: array[:, 0, : SEATS * NEXT_N].clone() for name, array in decode.slots.items()}
    indices, slots = torch.zeros(2, SEATS * NEXT_N, K, dtype=torch.int32, device=device)
    batch = {"lengths": lengths, "block_table": table, "seats": seats}

    def step():
        hot.invalidate(seats, starts)
        hot.write(0, {name: rows[0] for name, rows in fresh.items()}, **batch)
        kv.topk(scores, K, lengths=lengths, next_n=NEXT_N, out=indices)
        hot.fetch(0, indices, out=slots, **batch)
        hot.write(1, {name: rows[1] for name, rows in fresh.items()}, **batch)

    step = capture(step)
    tokens, pending = torch.full((SEATS,), 24), torch.full((SEATS,), 24)
    for number in range(60):
        order = torch.randperm(SEATS)
        if number % 7 == 6:  # Another request takes the seat, and its blocks.
            for host in decode.host.values():
                host[:, decode.table[order[0], 5:].cpu()] = number
            tokens[order[0]], pending[order[0]] = 30, 0
        active = torch.rand(SEATS) < 0.8
        tokens[order[active]] += NEXT_N
        seats.copy_(torch.where(active, order, -1))
        lengths.copy_(tokens[order] * active)
        starts.copy_(pending[order])
        table.copy_(decode.table[order.to(device)])
        scores.copy_(torch.randn(scores.shape) + torch.arange(scores.shape[1]) / 8)
        for rows in fresh.values():
            rows.copy_(torch.randint(200, rows.shape))
        step()
        for layer in (0, 1):
            decode.check(layer, indices, slots, table)
        for row in active.nonzero()[:, 0].tolist():
            last = int(tokens[order[row]]) - 1
            written = decode.host["latent"][:, int(table[row, last // BLOCK]), last % BLOCK]
            assert torch.equal(written, fresh["latent"][:, (row + 1) * NEXT_N - 1].cpu())
        tokens[order[active]] -= torch.randint(NEXT_N, (int(active.sum()),))
        pending[order[active]] = tokens[order[active]]
    stats = hot.stats()
    assert stats.hits > 200 and stats.misses > 200 and stats.out_of_range == 0


@pytest.mark.parametrize("device", DEVICES)
def test_requests_come_and_go(device):
    run_steps(Decode(device, shared=[range(2)]), lambda step: step)


@needs_gpu
def test_requests_come_and_go_under_a_graph_that_had_no_warm_up():
    def capture(step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay

    run_steps(Decode("cuda", shared=[range(2)]), capture)


@needs_gpu
def test_a_hot_cache_may_be_collected_while_a_graph_is_captured():
    decode, counter, graph = Decode("cuda"), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        del decode.hot
        counter += 1
    graph.replay()
    assert counter.item() == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_requests_come_and_go_in_one_compiled_graph(device, backend, dynamic):
    torch.compiler.reset()
    run_steps(
        Decode(device, shared=[range(2)]),
        lambda step: torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("layout", ["apart", "one tensor", "views", "detached", "one detached"])
def test_a_compiled_graph_reads_the_hot_cache_in_the_programs_order(device, backend, layout):
    """With two slots, each fetch evicts the rows that attention has just read."""
    host = torch.arange(32.0).view(2, 4, 4, 1)
    host = host.pin_memory() if device == "cuda" else host
    whole = torch.zeros(2, 1, 2, 1, device=device)
    make = {"apart": torch.clone, "detached": torch.detach}.get(layout, lambda layer: layer)
    arrays = [make(layer) for layer in whole]
    if layout == "one detached":
        arrays[0] = arrays[0].detach()
    hot = kv.HotCache(describe({"a": host}), describe({"a": arrays}), slots=2, k=2, shared=[[0, 1]])

    def attend(layer, slots):
        return (whole[layer] if layout == "one tensor" else arrays[layer]).view(-1)[slots]

    def step(indices, row, **batch):
        first = hot.fetch(0, indices, **batch)
        before_write = attend(1, first)
        hot.write(1, row, **batch)
        after_write = attend(1, first)
        second = attend(0, hot.fetch(0, indices - 5, **batch))
        hot.invalidate(0, start=2)
        return torch.cat([before_write, after_write, second])

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph="detached" not in layout, backend=backend)
    indices, lengths, table = (torch.tensor(n, device=device) for n in ([[6, 7]], [8], [[3, 1]]))
    for last, new in ((23, -1), (-1, -2)):
        row = torch.full((1, 1), float(new), device=device)
        got = compiled(indices, row, lengths=lengths, block_table=table)
        assert got.tolist() == [[22, last], [22, new], [13, 14]]
    assert (hot.stats().hits, hot.stats().misses) == (0, 8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("views", [False, True])
def test_a_compiled_decode_step_works_in_place(device, views):
    decode = Decode(device)
    arrays = [layer if views else layer.clone() for layer in decode.slots["scale"]]
    hot = kv.HotCache(decode.cache, describe({"scale": arrays}), slots=SLOTS, k=K, next_n=NEXT_N)
    rows, seats = arrays[0][0, : SEATS * NEXT_N].clone(), torch.arange(SEATS, device=device)

    def step(indices, rows):
        hot.invalidate(seats, decode.lengths)
        for layer, array in enumerate(arrays):
            hot.write(layer, rows, **decode.batch)
            attended = array.flatten(0, 1)[hot.fetch(layer, indices, **decode.batch)]
            indices = attended[..., 0].int() % 60
            if views:  # Only they need the next layer's write to depend on this read too.
                rows = attended[:, 0].contiguous()
        return indices

    indices = decode.indices()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the compiled graph copies")
        compiled = torch.compile(step, fullgraph=True)
        assert torch.equal(compiled(indices, rows), step(indices, rows))


def test_a_call_that_names_a_stream_breaks_the_graph():
    decode = Decode("cpu")
    indices, fetch = decode.indices(), torch.compile(decode.hot.fetch, backend="aot_eager")
    decode.check(0, indices, fetch(0, indices, stream=0, **decode.batch))


def test_a_compiled_call_checks_its_arguments():
    decode = Decode("cpu")
    indices, rows = decode.indices(), {"latent": decode.slots["latent"][0, 0, :6].clone()}
    for call, words in (
        (lambda: decode.hot.fetch(5, indices, **decode.batch), "no layer 5"),
        (lambda: decode.hot.fetch(0, indices[:5], **decode.batch), "5 rows"),
        (lambda: decode.hot.fetch(0, indices, out=indices.long(), **decode.batch), "out"),
        (lambda: decode.hot.write(0, rows, **decode.batch), "scale"),
        (lambda: decode.hot.invalidate(SEATS), "seat"),
    ):
        with pytest.raises(kv.InvalidArgument, match=words):
            torch.compile(call, backend="aot_eager")()


@pytest.mark.parametrize("device", DEVICES)
def test_the_narrowest_window_of_a_selection_holds_for_cached_rows_too(device):
    options = {"axes": "block token dim", "replicated": True}
    host = torch.arange(32.0).view(2, 1, 16, 1)
    host = host.pin_memory() if device == "cuda" else host
    planes = [
        kv.Plane("a", [host[0]], window=6, **options),
        kv.Plane("b", [host[1]], window=4, **options),
    ]
    slots = {name: torch.zeros(1, 1, 8, 1, device=device) for name in "ab"}
    hot = kv.HotCache(kv.Cache(planes, model="test"), describe(slots), slots=8, k=4)
    indices, table = torch.tensor([[5, 6, 7, 9]], device=device), torch.zeros(1, 1).int().to(device)
    for length, inside in ((10, [6, 7, 9]), (11, [7, 9])):
        lengths = torch.tensor([length], device=device)
        got = hot.fetch(0, indices, lengths=lengths, block_table=table)
        assert indices[got >= 0].tolist() == inside == slots["a"].view(-1)[got[got >= 0]].tolist()
    assert hot.stats().out_of_range == 3


@needs_gpu
def test_calls_follow_the_current_stream():
    from gpu_support import busy_stream

    decode = Decode("cuda")
    wanted, indices = decode.indices(), torch.full((SEATS * NEXT_N, K), -1, device="cuda")
    with busy_stream() as stream:
        indices.copy_(wanted)
        slots = decode.hot.fetch(0, indices, **decode.batch)
        assert not stream.query()
        assert decode.hot.stats().misses > 0
    decode.check(0, wanted, slots)


@needs_gpu
@pytest.mark.parametrize("reader", ["copy", "send", "put"])
def test_the_default_stream_orders_readers_of_the_host_cache(reader):
    decode = Decode("cuda")
    fresh = {name: torch.ones_like(array[0, 0, :SEATS]) for name, array in decode.slots.items()}
    copied = {name: torch.zeros(a.shape, dtype=a.dtype) for name, a in decode.host.items()}
    source = decode.cache.span(decode.table[0], 60)
    target, stream = describe(copied).span(range(15), 60), torch.cuda.default_stream()
    keys = kv.page_keys(range(60), page_tokens=60)
    with kv.Agent() as agent, kv.Store(page_tokens=60, host_bytes=1 << 20) as store:
        torch.cuda._sleep(400_000_000)
        decode.hot.write(0, fresh, **decode.batch)
        if reader == "copy":
            kv.copy(source, target, stream=stream)
        elif reader == "send":
            agent.send("key", source, stream=stream)
            agent.receive("key", target, agent.address).wait(60)
        else:
            store.put(source, keys, stream=stream).wait(60)
            with store.lookup(decode.cache.spec, keys) as hit:
                store.restore(hit, target).wait(60)
    assert (copied["latent"][0, 14, 3] == 1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_restore_lands_in_the_host_cache(device):
    decode = Decode(device)
    indices = decode.indices()
    decode.hot.fetch(0, indices, **decode.batch)
    earlier = {name: array.flip(1) for name, array in decode.host.items()}
    source, target = describe(earlier), decode.cache
    keys = kv.page_keys(range(60), page_tokens=20)
    if device == "cuda":
        torch.cuda.synchronize()
    with kv.Store(page_tokens=20, host_bytes=1 << 20) as store:
        store.put(source.span(range(15), 60), keys).wait()
        with store.lookup(target.spec, keys) as hit:
            store.restore(hit, target.span(decode.table[1], hit.tokens)).wait()
    assert torch.equal(decode.host["scale"][0, int(decode.table[1, 9])], earlier["scale"][0, 9])
    decode.hot.invalidate(torch.arange(SEATS, device=device))
    decode.check(0, indices, decode.hot.fetch(0, indices, **decode.batch))


@pytest.mark.parametrize(
    ("device", "path"),
    [
        ("cpu", "staged"),
        ("cpu", "direct"),
        pytest.param("cuda", "staged", marks=needs_gpu),
        pytest.param("cuda", "direct", marks=needs_gpu),
    ],
)
def test_a_transfer_lands_in_the_host_cache(device, path):
    decode = Decode(device)
    computed = {name: array[:, :15].flip(2).to(device) for name, array in decode.host.items()}
    with kv.Agent(path=path) as prefill, kv.Agent(path=path, checksum=True) as agent:
        prefill.send("key", describe(computed).span(range(15), 60))
        received = agent.receive("key", decode.cache.span(decode.table[0], 60), prefill.address)
        received.wait(60)
    assert received.stats.path == path
    every = torch.arange(K, device=device)[None] * 7
    slots = decode.hot.fetch(1, every, lengths=decode.lengths[:1], block_table=decode.table[:1])
    for name, array in computed.items():
        assert torch.equal(decode.slots[name][1, 0, slots], array[1].flatten(0, 1)[every])


def test_a_compressed_plane_in_numpy():
    host, slots = np.arange(24.0).reshape(1, 6, 2, 2), np.zeros((1, 1, 4, 2))
    hot = kv.HotCache(describe({"c": host}, tokens_per_row=4), describe({"c": slots}), slots=4, k=3)
    table = [[5, 2]]
    for length in (11, 12):  # Only the twelfth token completes a row.
        hot.write(0, np.full((1, 2), -1.0 * length), lengths=[length], block_table=table)
        assert host[0, 2].tolist() == [[8, 9] if length == 11 else [-12, -12], [10, 11]]
    got = hot.fetch(0, [[2, 3, 0]], lengths=[12], block_table=table)
    assert got[0, 1] == -1 and slots[0, 0, got[0, ::2]].tolist() == [[-12, -12], [20, 21]]
    hot.invalidate(torch.tensor(0), start=11)
    hot.fetch(0, [[2, 0]], lengths=[12], block_table=table)
    assert hot.stats() == kv.HotStats(1, 3, 1, hot.stats().bookkeeping_bytes)


def test_it_keeps_its_arrays_alive():
    host, slots = np.arange(1 << 20).reshape(1, -1, 1, 4), np.zeros((1, 1, 4, 4), np.int64)
    hot = kv.HotCache(describe({"a": host}), describe({"a": slots}), slots=4, k=1)
    del host
    gc.collect()
    slot = hot.fetch(0, [[0]], lengths=[1], block_table=[[1000]])[0, 0]
    assert slots[0, 0, slot].tolist() == [4000, 4001, 4002, 4003]


def test_an_empty_batch():
    decode = Decode("cpu")
    batch = {name: array[:0] for name, array in decode.batch.items()}
    assert decode.hot.fetch(0, decode.indices()[:0], **batch).shape == (0, K)
    decode.hot.write(0, {name: array[0, 0, :0] for name, array in decode.slots.items()}, **batch)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda d: d.hot.fetch(0, d.indices().float(), **d.batch), "indices is float32"),
        (lambda d: d.hot.fetch(0, None, **d.batch), "indices is None"),
        (lambda d: d.hot.fetch("0", d.indices(), **d.batch), "layer is '0'"),
        (lambda d: d.hot.fetch(0, d.indices()[:5], **d.batch), "5 rows.*3 requests"),
        (lambda d: d.hot.fetch(0, d.indices(), seats=[0], **d.batch), "length of seats is 1"),
        (lambda d: d.hot.fetch(0, d.indices(), lengths=None, block_table=d.table), "lengths"),
        (lambda d: d.hot.fetch(0, [[0]] * 4, lengths=[1] * 4, block_table=[[0]] * 4), "room for 3"),
        (lambda d: d.hot.write(0, d.slots["scale"][0, 0], **d.batch), "'latent', 'scale'"),
        (lambda d: d.hot.write(5, d.slots["scale"][0, 0], **d.batch), "no layer 5"),
        (
            lambda d: d.hot.write(0, {n: a[0, 0].float() for n, a in d.slots.items()}, **d.batch),
            "'latent': the new rows are float32; expected bfloat16",
        ),
        (lambda d: d.hot.invalidate(0, start=-1), "start is -1"),
        (lambda d: d.hot.invalidate(0, start=[1]), "start is"),
        (lambda d: d.hot.invalidate([0, 1], start=[1]), "length of start is 1"),
        (lambda d: kv.HotCache(d.cache, d.slots, slots=8, k=8), "hot is"),
        (lambda d: Decode("cpu", shared=[0, 1]), r"such as \[\[0, 1"),
        (lambda d: d.hot.fetch(0, [[0]], lengths=9, block_table=[[0]]), "lengths is 9.*a vector"),
        (
            lambda d: d.hot.write(0, {n: a[0, 0, :9] for n, a in d.slots.items()}, **d.batch),
            "3 tokens.*next_n = 2",
        ),
        (
            lambda d: d.hot.write(
                0, {"latent": d.slots["latent"][0, 0, :6].view(6, 8, 9)}, **d.batch
            ),
            r"shape \[6, 8, 9\]; .* each to be \[1, 72\]",
        ),
        (
            lambda d: d.hot.write(
                0, {n: tuple(a[0, 0, :6]) for n, a in d.slots.items()}, **d.batch
            ),
            "rows is",
        ),
        (
            lambda d: kv.HotCache(
                d.cache, describe({"scale": d.host["scale"][:, 1:]}), slots=8, k=8
            ),
            "same memory",
        ),
    ],
)
def test_bad_arguments(call, words):
    decode = Decode("cpu")
    with pytest.raises(kv.InvalidArgument, match=words):
        call(decode)
    assert decode.hot.stats().misses == 0


def test_the_example():
    result = run_python(Path(__file__).resolve().parents[2] / "examples" / "sparse_decode.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("B, direct" if kv.gpu_count() else "B, staged") in result.stdout
    assert float(result.stdout.split()[-1]) < 1e-3
