"""Transfers of GPU memory between real processes."""

from dataclasses import replace

import pytest
import torch
from gpu_support import assign, busy_stream
from oracle import HND, Layout, LogicalPlane, Rank
from peer import Peer
from support import TRANSPORTS, needs_gpu, needs_nixl

import kvferry as kv

pytestmark = needs_gpu

# Each layer is a tensor of 12 MiB, which PyTorch gives an allocation of its own.
LARGE = Layout(
    (LogicalPlane("k", dims=(512,)), LogicalPlane("v", dims=(512,))), range(3000), range(2)
)
HALF = replace(LARGE, tensor=(1, 2), order=HND, block_rows=5, seed=1)


def pull(receiver, peer, address, key, layout=HALF, memory="cuda", request=0):
    destination = Rank(layout, memory)
    peer.send(key)
    received = receiver.receive(key, destination.span, address)
    received.wait(60)
    destination.check(request)
    peer.wait(key)
    return received.stats


def test_direct_is_one_launch(peers, receiver):
    address = peers[0].open()
    peers[0].new_cache(LARGE, "cuda", request=0)
    for key in ("cold", "warm"):
        stats = pull(receiver, peers[0], address, key)
        assert (stats.path, stats.launches, stats.staging_bytes) == ("direct", 1, 0), stats.reason


@pytest.mark.parametrize(("memory", "path"), [("pinned", "direct"), ("numpy", "staged")])
def test_host_memory_is_filled_directly_if_it_is_pinned(peers, receiver, memory, path):
    address = peers[0].open()
    peers[0].new_cache(LARGE, "cuda", request=0)
    for layout in (HALF, LARGE):
        stats = pull(receiver, peers[0], address, str(layout.seed), layout, memory)
        assert stats.path == path, stats.reason
        assert ("not pinned" in stats.reason) == (path == "staged")


def test_direct_fan_in_of_tensors_that_share_an_allocation(peers, receiver):
    destination, addresses = Rank(Layout(order=HND), "cuda"), [peer.open() for peer in peers]
    for rank, peer in enumerate(peers):
        peer.new_cache(Layout(tensor=(rank, 2), seed=rank), "cuda", request=0)
        peer.send("key")
    received = receiver.receive("key", destination.span, addresses)
    received.wait(60)
    destination.check()
    assert (received.stats.path, received.stats.launches) == ("direct", 1)


def test_staged_chunks_stay_in_device_memory(peers):
    address = peers[0].open(path="staged")
    peers[0].new_cache(LARGE, "cuda", request=0)
    with kv.Agent(path="staged") as receiver:
        pull(receiver, peers[0], address, "key")
        assert (peers[0].stats().arena_bytes, receiver.stats.arena_bytes) == (1 << 30, 0)


@needs_nixl
@pytest.mark.parametrize("transports", ["all", "tcp,cuda_copy"])
def test_nixl_stages_in_pinned_memory_only_with_a_reason(transports):
    """Which memory wins depends on speed. Over TCP, as without GPUDirect, pinned memory should."""
    with Peer(UCX_TLS=transports) as sender, Peer(UCX_TLS=transports) as receiver:
        address, _ = (peer.open(path="staged", transport="nixl") for peer in (sender, receiver))
        sender.new_cache(LARGE, "cuda", request=0)
        receiver.new_cache(HALF, "cuda")
        sender.send("key")
        receiver.receive("key", address)
        stats = receiver.wait("key")
        receiver.check()
        arena_bytes = 256 << 20 if "GPUDirect" in stats.reason else 1 << 30
        assert stats.lane == "nixl"
        assert sender.stats().arena_bytes == receiver.stats().arena_bytes == arena_bytes


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_staged(peers, transport):
    options = {"path": "staged", "transport": transport, "arena_bytes": 4 << 20}
    address = peers[0].open(**options)
    peers[0].new_cache(LARGE, "cuda", request=0)
    with kv.Agent(**options) as receiver:
        stats = pull(receiver, peers[0], address, "key")
    assert stats.path == "staged" and stats.chunks > 1
    assert stats.staging_bytes <= options["arena_bytes"] < stats.bytes


@pytest.mark.parametrize(("theirs", "ours"), [("cuda", "numpy"), ("numpy", "cuda")])
def test_between_host_and_gpu(peers, receiver, theirs, ours):
    address = peers[0].open()
    peers[0].new_cache(LARGE, theirs, request=0)
    stats = pull(receiver, peers[0], address, "key", memory=ours)
    assert stats.lane == "shared_memory" and "host memory" in stats.reason


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_send_is_ordered_after_a_busy_stream(peers, path):
    late, source, peer = Rank(memory="cuda").fill(), Rank(memory="cuda"), peers[0]
    peer.open(path=path)
    peer.new_cache(Layout(order=HND), "cuda")
    with kv.Agent(path=path) as sender:
        sender.send("warm", source.span)  # A first transfer could outlast the busy stream.
        peer.receive("warm", sender.address)
        peer.wait("warm")
        peer.receive("key", sender.address)
        with busy_stream():
            assign(source, late)
            sent = sender.send("key", source.span)
        assert peer.wait("key").path == path
        sent.wait(60)
    peer.check()


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_a_receive_is_ordered_after_a_busy_stream(peers, path):
    blank, destination, peer = Rank(memory="cuda"), Rank(memory="cuda"), peers[0]
    address = peer.open(path=path)
    peer.new_cache(Layout(order=HND), "cuda", request=0)
    with kv.Agent(path=path) as receiver:
        pull(receiver, peer, address, "warm", Layout())
        peer.send("key")
        with busy_stream() as stream:
            assign(destination, blank)
        receiver.receive("key", destination.span, address, stream=stream).wait(60)
    stream.synchronize()
    destination.check()


def release_memory(worker):
    worker.rank = None
    torch.cuda.empty_cache()


def test_a_second_cache_after_the_first_is_dropped(peers, receiver):
    address = peers[0].open()
    for request in range(3):
        peers[0].new_cache(replace(LARGE, seed=request), "cuda", request)
        stats = pull(receiver, peers[0], address, f"key {request}", request=request)
        assert stats.path == "direct", stats.reason
        peers[0].run(release_memory)


def hold_in_segments(worker, request):
    """Makes a cache in which an array spans several of PyTorch's 20 MiB segments."""
    worker.run(release_memory)
    worker.new_cache(replace(LARGE, tokens=range(6000), seed=request), "cuda", request)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_expandable_segments_are_read_directly(receiver):
    with Peer(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as peer:
        address = peer.open(checksum=True)
        for request in range(2):
            peer.run(hold_in_segments, request)
            layout = replace(HALF, tokens=range(6000))
            stats = pull(receiver, peer, address, f"key {request}", layout, request=request)
            assert stats.path == "direct", stats.reason


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_each_ready_is_ordered_on_its_stream(peers, path):
    late, source, peer = Rank(memory="cuda").fill(), Rank(memory="cuda"), peers[0]
    peer.open(path=path)
    peer.new_cache(Layout(order=HND), "cuda")
    with kv.Agent(path=path, checksum=True) as sender:
        sender.send("warm", source.span)
        peer.receive("warm", sender.address)
        peer.wait("warm")
        sent = sender.send("key", source.span, ready=False)
        peer.receive("key", sender.address)
        for layer in source.layout.layers:
            with busy_stream():
                assign(source, late, layer)
                sent.ready(layers=layer)
        assert peer.wait("key").path == path
        sent.wait(60)
    peer.check()
