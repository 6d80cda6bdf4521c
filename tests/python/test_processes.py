"""Transfers of host memory between real processes."""

import pytest
from oracle import HND, Layout, LogicalPlane, Rank
from support import TRANSPORTS

import kvferry as kv

LARGE = Layout((LogicalPlane("k", dims=(512,)),), range(1000))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_fan_out(peers, transport):
    with kv.Agent(transport=transport) as sender:
        sent = sender.send("key", Rank().fill().span)
        for rank, peer in enumerate(peers):
            assert not sent.done()
            peer.open(transport=transport)
            peer.new_cache(Layout(tensor=(rank, 2), order=HND, block_rows=5, seed=rank))
            peer.receive("key", sender.address, receivers=2)
            stats = peer.wait("key")
            peer.check()
            assert stats.path == "staged" and "host memory" in stats.reason
        sent.wait(30)


@pytest.mark.parametrize(
    "layouts",
    [
        [Layout(tensor=(rank, 2), seed=rank) for rank in range(2)],
        [Layout(layers=range(1)), Layout(layers=range(1, 3), order=HND)],
        [Layout(token_shard=(rank, 2, 1)) for rank in range(2)],
        [Layout(token_shard=(rank, 2, 128)) for rank in range(2)],
        [Layout(), Layout()],
    ],
    ids=["heads", "layers", "tokens", "one holds nothing", "duplicates"],
)
def test_fan_in_moves_each_byte_once(peers, receiver, layouts):
    destination = Rank(Layout(block_rows=3))
    addresses = [peer.open() for peer in peers]
    received = receiver.receive("key", destination.span, addresses)
    for peer, layout in zip(peers, layouts, strict=True):
        peer.new_cache(layout, request=0)
        peer.send("key")
    received.wait(30)
    destination.check()
    assert sum(peer.wait("key").bytes for peer in peers) == destination.span.bytes


def test_a_request_streams_through_a_smaller_arena(peers):
    arena, destination = 1 << 20, Rank(LARGE)
    address = peers[0].open(arena_bytes=arena)
    peers[0].new_cache(LARGE, request=0)
    peers[0].send("key")
    with kv.Agent(arena_bytes=arena) as receiver:
        received = receiver.receive("key", destination.span, address)
        received.wait(30)
    destination.check()
    assert received.stats.staging_bytes <= arena < received.stats.bytes


def test_the_direct_path_is_not_silently_given_up(peers):
    address = peers[0].open()
    peers[0].new_cache(Layout())
    peers[0].send("key")
    with kv.Agent(path="direct") as receiver, pytest.raises(kv.Error, match="cannot be mapped"):
        receiver.receive("key", Rank().span, address).wait(30)


def test_a_receive_may_be_exempt_from_the_direct_path(peers):
    address, destination = peers[0].open(path="direct"), Rank()
    peers[0].new_cache(Layout(), request=0)
    peers[0].send("key")
    with kv.Agent(path="direct") as receiver:
        received = receiver.receive("key", destination.span, address, may_stage=True)
        received.wait(30)
    destination.check()
    assert received.stats.path == "staged"
