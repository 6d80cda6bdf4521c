"""An agent or a store in a process that has run out of descriptors, address space or threads."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

import pytest
from oracle import Rank
from peer import Peer
from routes import DESTINATION, SOURCE, Route
from store_support import server

import kvferry as kv

either_side = pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])


def leave_descriptors(worker, spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    worker.hoard = []
    with suppress(OSError):
        while True:
            worker.hoard.append(os.dup(0))
    for _ in range(spare):
        os.close(worker.hoard.pop())


def free_descriptors(worker):
    for descriptor in worker.hoard:
        os.close(descriptor)


@either_side
@pytest.mark.parametrize("secret", [None, "secret"])
def test_a_peer_that_comes_when_descriptors_have_run_out_hears_the_cause(victim, secret, capfd):
    route, outcomes = Route("auto"), []
    with Peer() as sender, Peer() as receiver:
        peers = sender, receiver
        for spare in range(8):
            address = route.connect(*peers, secret=secret)
            peers[victim].run(leave_descriptors, spare)
            sender.send("key")
            receiver.receive("key", address)
            try:
                outcomes.append(receiver.wait("key").lane)
                receiver.check()
            except kv.Error as error:
                assert "Too many open files" in str(error)
                outcomes.append("refused")
            peers[victim].run(free_descriptors)
            if outcomes[-1] == "refused":
                sender.cancel("key")
                route.move(*peers, address, "next", 1)
    assert (outcomes[0], outcomes[-1]) == ("refused", "shared_memory")
    assert capfd.readouterr() == ("", "")


def connect_to_store(_, address):
    try:
        kv.Store.connect(address).close()
    except kv.Error as error:
        return str(error)
    return "ok"


def test_a_store_client_that_lacks_descriptors_hears_the_cause(address):
    outcomes = []
    with server(address), Peer() as peer:
        for spare in range(8):
            peer.run(leave_descriptors, spare)
            outcomes.append(peer.run(connect_to_store, address))
            peer.run(free_descriptors)
    assert outcomes[0] != "ok" and outcomes[-1] == "ok"
    assert all(each == "ok" or "Too many open files" in each for each in outcomes), outcomes


def transfer_with_address_space(_, transport, spare_bytes):
    """Returns "ok", or the message of the `kv.Error`. Any other exception is a fault."""
    source, destination = Rank(SOURCE).fill(), Rank(DESTINATION)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, resource.RLIM_INFINITY))
    try:
        with kv.Agent(transport=transport) as sender, kv.Agent(transport=transport) as receiver:
            sender.send("key", source.span)
            receiver.receive("key", destination.span, sender.address).wait(60)
    except kv.Error as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    destination.check()
    return "ok"


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_too_little_address_space_is_an_error(transport):
    outcomes = []
    for mebibytes in (4, 24, 64, 96, 128, 192, 256, 320, 2048):
        with Peer() as peer:
            outcomes.append(peer.run(transfer_with_address_space, transport, mebibytes << 20))
    assert "could not start the thread" in outcomes[0] and outcomes[-1] == "ok"


def limit_files(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def test_without_shared_memory_tcp_carries_the_chunks():
    with Peer() as sender, Peer() as receiver:
        sender.run(limit_files)
        address = Route("auto").connect(sender, receiver)
        Route("tcp").move(sender, receiver, address, "key", 1)


def forbid_threads(_, stack_bytes):
    """No thread can start while the default stack is larger than any address space."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes))
    assert libc.pthread_setattr_default_np(attributes) == 0


def open_store(_, folder):
    kv.Store(host_bytes=1 << 20, disk_path=folder, disk_bytes=1 << 20)


@either_side
def test_a_thread_that_cannot_start_is_an_error(victim, tmp_path):
    route = Route("auto")
    with Peer() as sender, Peer() as receiver:
        peers = sender, receiver
        address = route.connect(*peers)
        peers[victim].run(forbid_threads, 1 << 60)
        sender.send("key")
        receiver.receive("key", address)
        with pytest.raises(kv.Error, match="could not start the thread"):
            receiver.wait("key")
        with pytest.raises(kv.Error, match="could not start the thread"):
            peers[victim].run(open_store, tmp_path)
        with pytest.raises(kv.Error, match="could not start the thread"):
            peers[victim].open()
        peers[victim].run(forbid_threads, 8 << 20)
        route.move(*peers, route.connect(*peers), "next", 1)
