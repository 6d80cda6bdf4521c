"""kv.copy with PyTorch's GPU tensors, streams and graphs."""

from dataclasses import replace

import pytest
import torch
from gpu_support import assign, busy_stream
from oracle import HND, Layout, LogicalPlane, Rank
from support import needs_gpu

import kvferry as kv

pytestmark = needs_gpu
OTHER = Layout(tensor=(1, 2), order=HND, block_rows=5, seed=1)


def test_all_planes_and_layers_take_one_launch():
    sources = [Rank(Layout(tensor=(rank, 4), seed=rank), "cuda").fill() for rank in range(4)]
    destination = Rank(OTHER, "cuda")
    assert kv.copy([source.span for source in sources], destination.span).launches == 1
    destination.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_narrow_dtypes_and_a_table_on_the_gpu(dtype):
    def span(tensor, table):
        plane = kv.Plane("k", [tensor.view(dtype)], axes="block token dim", replicated=True)
        return kv.Cache([plane]).span(table, 64)

    source = torch.randint(256, (4, 16, 128), dtype=torch.uint8, device="cuda")
    destination, table = torch.zeros_like(source), torch.tensor([2, 0, 3, 1], device="cuda")
    kv.copy(span(source, table), span(destination, range(4)))
    assert torch.equal(destination, source[table])


@pytest.mark.parametrize("how", ["current", "object", "handle"])
@pytest.mark.parametrize("memory", ["cuda", "numpy"])
def test_a_copy_is_ordered_after_the_stream(memory, how):
    late, source = Rank(memory="cuda").fill(), Rank(memory="cuda")
    destination = Rank(OTHER, memory)
    kv.copy(source.span, destination.span)  # Loading the kernel would wait for the stream.
    with busy_stream() as stream:
        assign(source, late)
        if how == "current":
            kv.copy(source.span, destination.span)
    if how != "current":
        named = stream if how == "object" else stream.cuda_stream
        kv.copy(source.span, destination.span, stream=named)
    stream.synchronize()
    destination.check()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_cannot_capture_a_large_plan():
    layout = Layout(tokens=range(20_000), layers=range(2), block_rows=1)
    source, destination = Rank(layout, "cuda"), Rank(layout, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(kv.InvalidArgument, match="graph"):
        kv.copy(source.span, destination.span)


def test_an_agent_starts_up_while_another_thread_captures():
    source, destination = Rank(memory="cuda").fill(), Rank(OTHER, "cuda")
    counter, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with kv.Agent(path="staged") as sender, kv.Agent() as receiver:
        got = receiver.receive("key", destination.span, sender.address)
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
        sender.send("key", source.span, stream=side)
        with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would wait for the GPU.
            graph.capture_begin()
            counter += 1
            got.wait(30)
            graph.capture_end()
    graph.replay()
    destination.check()
    assert counter.item() == 1


def test_a_graph_replays_a_copy():
    layout = Layout(tokens=range(100), layers=range(2), block_rows=1)
    source, destination = Rank(layout, "cuda"), Rank(layout, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kv.copy(source.span, destination.span)
    destination.check_untouched()
    for request in (1, 2):
        source.fill(request)
        # Another plan must not take the memory of the captured one.
        kv.copy(source.span, Rank(replace(layout, seed=request), "cuda").span)
        graph.replay()
        destination.check(request)


@pytest.mark.parametrize("host", ["pinned", "cpu", "numpy"])
def test_host_to_gpu_and_back(host):
    middle, back = Rank(Layout(order=HND, block_rows=7), "cuda"), Rank(OTHER, host)
    kv.copy(Rank(memory=host).fill().span, middle.span)
    middle.check()
    kv.copy(middle.span, back.span)
    back.check()


def test_a_cache_is_on_one_device():
    shape = (2, 4, 8)
    layers = [torch.zeros(shape, device="cuda"), torch.zeros(shape)]
    with pytest.raises(kv.InvalidArgument, match="layer 1 is on"):
        kv.Plane("k", layers, axes="block token dim", replicated=True)


def test_a_cache_lets_its_gpu_memory_go():
    torch.cuda.synchronize()
    rank = Rank(Layout((LogicalPlane("k"),)), "cuda")
    size, span = sum(flat.nbytes for *_, flat in rank.arrays()), rank.span
    del rank
    held = torch.cuda.memory_allocated()
    del span
    assert torch.cuda.memory_allocated() <= held - size
