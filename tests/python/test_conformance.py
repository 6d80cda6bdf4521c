"""What must hold between real processes, on every transport and path."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
from oracle import Rank
from peer import Peer
from routes import DESTINATION, HOST_ROUTES, ROUTES, SOURCE, await_idle, start_transfer
from support import eventually, free_ports, needs_nixl

import kvferry as kv

every_route = pytest.mark.parametrize("route", ROUTES)
# A process on a GPU must not be signalled while it may have a kernel running.
host_routes = pytest.mark.parametrize("route", HOST_ROUTES)
either_side = pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
# Below those of the engines' tests, which may run at the same time.
_ports = free_ports(range(11000, 12000))

_DELIVERY_SECONDS = 0.1


def stall_transfer(sender, receiver, key, victim=0):
    """After `start_transfer`: stops one side while the other tries to move the rest."""
    receiver.stop()
    sender.ready(key)
    if victim == 0:
        time.sleep(_DELIVERY_SECONDS)
        sender.stop()
        receiver.resume()
        time.sleep(_DELIVERY_SECONDS)


def error_types(worker):
    handles = [worker.handles.pop(key) for key in list(worker.handles)]
    eventually(lambda: all(handle.done() for handle in handles))
    return {type(handle.error) for handle in handles}


@every_route
def test_layers_and_tokens_move_as_they_become_ready(peers, route):
    sender, receiver = peers
    address = route.connect(*peers, checksum=True)
    start_transfer(*peers, address, "key", meta=b"early")
    sender.ready("key", tokens=77)
    sender.ready("key", layers=[2, 1], tokens=range(77, 599))
    assert receiver.stats().open_transfers == 1
    sender.ready("key", meta=b"first token")
    assert receiver.meta("key") == b"first token"
    receiver.check()
    assert receiver.wait("key").path == sender.wait("key").path == route.path


@every_route
def test_a_checksum_finds_blocks_that_changed_in_mid_transfer(peers, route):
    sender = peers[0]
    address = route.connect(*peers, checksum=True)
    start_transfer(*peers, address, "key")
    sender.fill(1)
    sender.ready("key")
    for peer in peers:
        with pytest.raises(kv.Mismatch, match=r"'key'.*checksum"):
            peer.wait("key")
    route.move(*peers, address, "next", 2)


def receive_from_itself(worker, memory, request):
    source = Rank(SOURCE, memory).fill(request)
    sent = worker.agent.send("own", source.span)
    worker.agent.receive("own", worker.rank.span, worker.agent.address).wait(60)
    sent.wait(60)


@every_route
def test_late_chunks_of_a_cancelled_receive_leave_the_next_request_intact(peers, route):
    sender, receiver = peers
    address = route.connect(*peers)
    start_transfer(*peers, address, "old")
    stall_transfer(*peers, "old")
    receiver.cancel("old")
    with pytest.raises(kv.Cancelled, match=f"'old' from {address}"):
        receiver.wait("old")
    receiver.run(receive_from_itself, route.memory, 1)
    sender.resume()
    sender.run(error_types)
    for peer in peers:
        await_idle(peer)
    receiver.check(1)


@every_route
def test_a_read_after_the_offer_has_expired_fails(peers, route):
    sender, receiver = peers
    address = route.connect(*peers)
    route.move(*peers, address, "warm", 0)
    receiver.new_cache(DESTINATION, route.memory)
    start_transfer(*peers, address, "key", ttl=1.5)
    receiver.stop()
    sender.ready("key")
    with pytest.raises(kv.Timeout, match=r"'key'.*ttl"):
        sender.wait("key")
    sender.fill(1)
    receiver.resume()
    with pytest.raises(kv.Timeout, match=f"'key' from {address}.*ttl"):
        receiver.wait("key")


def start_and_cancel(worker, address, keys):
    """Returns (key, error type) for each completion."""
    agent, span, completions = worker.agent, worker.rank.span, kv.Completions()
    for key in keys:
        handle = agent.receive(key, span, address) if address else agent.send(key, span)
        completions.add(handle, key)
        if int(key) % 8 == 0:
            time.sleep(0)
        handle.cancel()
    ended = []
    while len(completions):
        ended += [(key, type(handle.error)) for key, handle in completions.collect(None)]
    return ended + completions.collect()


@every_route
def test_both_sides_cancel_at_once_ten_thousand_times(peers, route):
    address = route.connect(*peers)
    route.move(*peers, address, "warm", 0)
    for first in range(0, 10_000, 20):
        keys = [str(number) for number in range(first, first + 20)]
        for peer, source in zip(peers, (None, address), strict=True):
            peer.start(start_and_cancel, source, keys)
        for ended in [peer.finish() for peer in peers]:
            assert sorted(key for key, _ in ended) == sorted(keys)
            assert {kind for _, kind in ended} <= {kv.Cancelled, type(None)}
    route.move(*peers, address, "next", 1)


@every_route
def test_a_key_that_is_never_sent(peers, route):
    address = route.connect(*peers, timeout=0.5)
    peers[1].receive("never", address)
    with pytest.raises(kv.Timeout, match=f"'never' from {address}"):
        peers[1].wait("never")


def small_span(rank):
    return rank.cache.span(rank.tables, 10)


def offer_a_burst(worker, count):
    worker.send("large")
    for number in range(count):
        worker.agent.send(str(number), small_span(worker.rank))


def take_a_burst(worker, address, count):
    """Keeps 500 small requests open until a large one is done. Returns how many small ones ran."""
    numbers, completions, span = iter(range(count)), kv.Completions(), small_span(worker.rank)

    def top_up():
        for number in itertools.islice(numbers, 500 - len(completions)):
            completions.add(worker.agent.receive(str(number), span, address))

    top_up()
    large, ended = worker.agent.receive("large", worker.rank.span, address), 0
    while len(completions):
        for _, handle in completions.collect(None):
            handle.wait()
            ended += 1
        if not large.done():
            top_up()
    large.wait()
    return ended


@every_route
def test_a_burst_through_a_small_arena_starves_no_large_request(peers, route):
    address = route.connect(*peers, arena_bytes=1 << 20, timeout=2)
    peers[0].run(offer_a_burst, 10_000)
    assert 500 <= peers[1].run(take_a_burst, address, 10_000) < 10_000
    peers[1].check()


def connect_at_a_fixed_port(peers, route, **options):
    """Nothing else is given the sender's port while the sender restarts."""
    route.connect(*peers, **options)
    return route.open(peers[0], listen=f"127.0.0.1:{next(_ports)}", **options)


def restart(peers, route, victim, address):
    peers[victim] = Peer()
    peers[victim].new_cache((SOURCE, DESTINATION)[victim], route.memory)
    route.open(peers[victim], **({} if victim else {"listen": address}))


@every_route
@either_side
def test_a_killed_peer_is_an_error_and_can_reconnect(peers, route, victim):
    address = connect_at_a_fixed_port(peers, route, timeout=300)
    addresses = address, route.open(peers[1], timeout=300)
    start_transfer(*peers, address, "key")
    stall_transfer(*peers, "key", victim)
    peers[victim].kill()
    with pytest.raises(kv.PeerLost, match=f"'key' (from|to) {addresses[victim]}:"):
        peers[1 - victim].wait("key")
    restart(peers, route, victim, address)
    route.move(*peers, address, "next", 1)


@every_route
@either_side
def test_a_stopped_peer_is_a_timeout_and_can_reconnect(peers, route, victim):
    address = route.connect(*peers)
    route.move(*peers, address, "warm", 0)  # A GPU's first transfer could outlast the timeout.
    address = route.connect(*peers, timeout=1.5)
    start_transfer(*peers, address, "key")
    stall_transfer(*peers, "key", victim)
    with pytest.raises(kv.Timeout, match=r"'key' (from|to) 127\.0\.0\.1:"):
        peers[1 - victim].wait("key")
    await_idle(peers[1 - victim])
    peers[victim].resume()
    peers[victim].run(error_types)
    route.move(*peers, address, "next", 1)


def fork_a_sleeper(_):
    if (child := os.fork()) == 0:
        time.sleep(120)
        os._exit(0)
    return child


@host_routes
@either_side
def test_a_forked_child_keeps_no_connection_or_port_of_a_killed_parent(peers, route, victim):
    address = connect_at_a_fixed_port(peers, route, timeout=300)
    start_transfer(*peers, address, "key")
    child = peers[victim].run(fork_a_sleeper)
    try:
        peers[victim].kill()
        with pytest.raises(kv.PeerLost):
            peers[1 - victim].wait("key")
        restart(peers, route, victim, address)
        route.move(*peers, address, "next", 1)
    finally:
        os.kill(child, signal.SIGKILL)


def receive_again_and_again(worker, address, name):
    for number in range(100):
        worker.receive(f"{name} {number}", address)


def send_again_and_again(worker, name):
    """The last send is never ready, so that a transfer is open whenever the signal comes."""
    for number in range(100):
        worker.send(f"{name} {number}", ready=number < 99)


@host_routes
@either_side
@pytest.mark.parametrize("killed", [True, False], ids=["killed", "stopped"])
def test_a_signal_while_chunks_are_in_flight(peers, route, victim, killed):
    address = connect_at_a_fixed_port(peers, route, timeout=1.5, arena_bytes=8 << 20)
    peers[0].run(send_again_and_again, "key")
    peers[1].run(receive_again_and_again, address, "key")
    eventually(lambda: (stats := peers[1].stats()).arena_bytes_in_use or stats.open_transfers == 1)
    peers[victim].kill() if killed else peers[victim].stop()
    assert peers[1 - victim].run(error_types) - {type(None)} == {
        kv.PeerLost if killed else kv.Timeout
    }
    await_idle(peers[1 - victim])
    if killed:
        restart(peers, route, victim, address)
    else:
        peers[victim].resume()
        peers[victim].run(error_types)
    route.move(*peers, address, "next", 1)


def drain(worker, timeout):
    return worker.agent.drain(timeout)


@every_route
def test_a_sender_that_drains_still_serves_its_offers(peers, route):
    sender, receiver = peers
    address = route.connect(*peers)
    sender.send("key")
    assert not sender.run(drain, 0.01)
    with pytest.raises(kv.InvalidArgument, match="draining"):
        sender.send("late")
    receiver.receive("key", address)
    assert sender.run(drain, 60)
    sender.close()
    receiver.wait("key")
    receiver.check()


@host_routes
def test_nothing_listens_off_loopback_and_only_nixl_opens_ports_of_its_own(peers, route):
    address = route.connect(*peers)
    route.move(*peers, address, "key", 0)
    for peer in peers:
        listening = peer.listening()
        assert listening and all(host.is_loopback for host, _ in listening)
        assert route.transport == "nixl" or len(listening) == 1


@needs_nixl
def test_nixl_reads_that_wait_their_turn_end_with_their_link():
    """The usual arena grants more chunks than NIXL is given at once."""
    arrays = np.ones((2, 1, 64, 1 << 20), np.uint8)
    source, target = (
        kv.Cache([kv.Plane("k", list(own), axes="block dim", replicated=True)]).span(range(64), 64)
        for own in arrays
    )
    with kv.Agent(transport="nixl") as receiver:
        for attempt in range(3):
            arrays[1] = 0
            with kv.Agent(transport="nixl") as sender:
                sender.send(str(attempt), source)
                received = receiver.receive(str(attempt), target, sender.address)
                while not arrays[1, 0, 8 * attempt, 0] and not received.done():
                    time.sleep(0)
            eventually(received.done)
            assert received.error is not None or arrays[1].all()
            eventually(lambda: receiver.stats.arena_bytes_in_use == 0)
