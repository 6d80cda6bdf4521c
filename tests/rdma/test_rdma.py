"""Transfers over real verbs. `make test-rdma` runs these in a guest that has Soft-RoCE.

A transfer also succeeds if it bypasses RDMA, so the device's counter is checked. The guest is
emulated and slow: peers are forked, not spawned, and few bytes move.
"""

import ctypes
import os
import resource
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import test_conformance as conformance
import test_soak as soak
from oracle import Rank
from peer import Peer
from routes import DESTINATION, SOURCE, Route, await_idle, start_transfer
from support import eventually, run_python

import kvferry as kv
from kvferry._bench.packing import TiledRank
from kvferry._cli import doctor
from kvferry._cli.cluster import Scenario
from kvferry._cli.layouts import parse_layout
from kvferry._libraries import packaged_ucx
from kvferry._models import Model, attention

FOLDER = Path(__file__).parents[2] / "build/rdma"
WITH_VERBS = FOLDER / "ucx/lib/libucp.so.0"
PACKET_BYTES = 4096
# Only the card is named, and not the interface that the agents listen on.
ONLY_THE_CARD = {"UCX_NET_DEVICES": "rxe0:1", "UCX_TLS": "rc_verbs,ud_verbs"}
REQUEST_BYTES = Rank(DESTINATION).span.bytes

either_lane = pytest.mark.parametrize("lane", ["ucx", "nixl"])


def packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").read_text())


def lend_verbs_to_nixl(_):
    """NIXL's own libibverbs has no provider for Soft-RoCE."""
    ctypes.CDLL(str(FOLDER / "ucx/lib/libibverbs.so.1"), ctypes.RTLD_GLOBAL)


class Pair:
    """A sender and a receiver, each in a process of its own."""

    def __init__(self, stack, lane):
        self._stack, self.lane, self._requests = stack, lane, 0
        self.peers, self.address = [None, None], "192.0.2.1"

    def start(self, side, environment=ONLY_THE_CARD, prepare=None, **options):
        peer = Peer("fork", UCX_ZCOPY_THRESH="16k", **environment)
        self.peers[side] = self._stack.enter_context(peer)
        if prepare := prepare or (lend_verbs_to_nixl if self.lane == "nixl" else None):
            peer.run(prepare)
        peer.new_cache((SOURCE, DESTINATION)[side], request=None if side else 0)
        usual = {"transport": self.lane, "ucx_library": WITH_VERBS, "arena_bytes": 1 << 20}
        listen = "192.0.2.1" if side else self.address
        address = peer.open(**usual | options, listen=listen, secret="secret")
        self.address = self.address if side else address

    def move(self):
        """Runs a transfer, and returns its stats and whether RDMA carried its bytes."""
        (sender, receiver), before = self.peers, packets()
        self._requests += 1
        key = f"request {self._requests}"
        sender.fill(self._requests)
        sender.send(key)
        receiver.receive(key, self.address)
        stats = receiver.wait(key)
        sender.wait(key)
        receiver.check(self._requests)
        return stats, packets() - before >= REQUEST_BYTES // PACKET_BYTES

    def move_by_rdma(self):
        stats, by_rdma = self.move()
        assert (stats.lane, by_rdma) == (self.lane, True), stats.reason
        for peer in self.peers:
            await_idle(peer)

    def start_reading(self, key):
        """Returns once the card is moving the bytes of a transfer that cannot end."""
        sender, receiver = self.peers
        before = packets()
        sender.send(key, ready=False)
        receiver.receive(key, self.address)
        sender.ready(key, layers=[0, 1])
        eventually(lambda: packets() > before + 4)


@pytest.fixture
def pair(lane):
    with ExitStack() as stack:
        yield Pair(stack, lane)


@either_lane
def test_transfers_cancels_kills_and_recovery(pair):
    # With this timeout, only the loss of the connection can end a transfer within `wait`'s limit.
    for side in (0, 1):
        pair.start(side, timeout=300)
    pair.move_by_rdma()
    assert [len(peer.listening()) for peer in pair.peers] == [1, 1]

    for side in (0, 1):
        pair.start_reading(key := f"cancelled by {side}")
        pair.peers[side].cancel(key)
        for peer in pair.peers:
            with pytest.raises(kv.Cancelled):
                peer.wait(key)
        pair.move_by_rdma()

    for side in (0, 1):
        pair.start_reading(key := f"killed {side}")
        pair.peers[side].kill()
        with pytest.raises(kv.PeerLost):
            pair.peers[1 - side].wait(key)
        await_idle(pair.peers[1 - side])
        pair.start(side, timeout=300)
        pair.move_by_rdma()


@dataclass(frozen=True)
class RdmaRoute(Route):
    def open(self, peer, **options):
        return super().open(
            peer, listen="192.0.2.1", secret="secret", ucx_library=WITH_VERBS, **options
        )


@pytest.mark.parametrize(
    "check",
    [
        conformance.test_layers_and_tokens_move_as_they_become_ready,
        conformance.test_a_checksum_finds_blocks_that_changed_in_mid_transfer,
        conformance.test_late_chunks_of_a_cancelled_receive_leave_the_next_request_intact,
        conformance.test_a_sender_that_drains_still_serves_its_offers,
    ],
)
def test_conformance_of_ucx(check):
    """These need no short timeout, which the guest could not meet."""
    before = packets()
    with Peer("fork", **ONLY_THE_CARD) as sender, Peer("fork", **ONLY_THE_CARD) as receiver:
        check([sender, receiver], RdmaRoute("ucx"))
    assert packets() - before >= REQUEST_BYTES // PACKET_BYTES


@pytest.mark.parametrize("lane", ["ucx"])
def test_a_short_soak(pair):
    for side, axes in enumerate(("token head", "head token")):
        pair.start(side, arena_bytes=64 << 10)
        pair.peers[side].run(soak.prepare, axes)
    pair.move_by_rdma()
    before, succeeded = packets(), 0
    for first in range(0, 1000, 50):
        pair.peers[0].start(soak.one_round, None, first)
        pair.peers[1].start(soak.one_round, pair.address, first)
        succeeded += [peer.finish() for peer in pair.peers][1]
    assert packets() - before > succeeded > 500
    pair.move_by_rdma()


@either_lane
def test_a_sender_that_stops_for_less_than_the_timeout_is_not_lost(pair):
    """By default, UCX's keepalives give up on it after 30 s."""
    for side in (0, 1):
        pair.start(side, ONLY_THE_CARD | {"UCX_KEEPALIVE_INTERVAL": "1s"}, timeout=300)
    sender, receiver = pair.peers
    start_transfer(*pair.peers, pair.address, "key")
    sender.stop()
    time.sleep(36)
    sender.resume()
    sender.ready("key")
    assert receiver.wait("key").lane == pair.lane
    receiver.check()


def pose_as_another_host(_):
    libc, fake = ctypes.CDLL(None), Path(f"/tmp/boot-id-{os.getpid()}")
    fake.write_text(f"host-{os.getpid()}\n")
    new_mounts, private_tree, bind = 0x20000, 0x44000, 0x1000
    assert libc.unshare(new_mounts) == libc.mount(None, b"/", None, private_tree, None) == 0
    assert libc.mount(bytes(fake), b"/proc/sys/kernel/random/boot_id", None, bind, None) == 0


@pytest.mark.parametrize("lane", ["ucx"])
def test_by_default_one_host_shares_memory_and_two_hosts_take_rdma(pair):
    for side in (0, 1):
        pair.start(side, {}, transport="auto")
    stats, by_rdma = pair.move()
    assert (stats.lane, by_rdma) == ("shared_memory", False)
    pair.start(1, {}, pose_as_another_host, transport="auto")
    pair.move_by_rdma()
    assert [len(peer.listening()) for peer in pair.peers] == [1, 1]


def limit_locked_memory(_):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 20,) * 2)
    pose_as_another_host(_)
    # Drops all capabilities, since root may otherwise lock any amount.
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0


@pytest.mark.parametrize(
    ("lane", "environment", "prepare", "options", "cause"),
    [
        ("ucx", {}, limit_locked_memory, {}, "ulimit -l"),
        ("nixl", {}, limit_locked_memory, {}, "ulimit -l"),
        ("ucx", {}, pose_as_another_host, {"ucx_library": packaged_ucx()}, "no RDMA verbs"),
        ("nixl", ONLY_THE_CARD, pose_as_another_host, {}, "NIXL could not start"),
        ("nixl", {}, pose_as_another_host, {}, "none of this host's RDMA cards"),
    ],
)
def test_a_card_that_cannot_be_used_costs_only_speed(pair, environment, prepare, options, cause):
    pair.start(0, transport="tcp", ucx_library=None)
    pair.start(1, environment, prepare, **options)
    stats, by_rdma = pair.move()
    assert (stats.lane, by_rdma) == ("tcp", False) and cause in stats.reason
    pair.peers[1].close()


def test_doctor_moves_a_cache_over_rdma():
    before = packets()
    finding = doctor.examine_rdma("cpu", str(WITH_VERBS))
    assert finding.fact == "rxe0; through UCX, it has moved a cache"
    assert packets() - before >= 64 * 2 * 2 * 2 * 128 * 2 // PACKET_BYTES


def test_a_process_that_used_nixl_exits_cleanly_beside_the_systems_providers(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(FOLDER / "providers"))
    result = run_python("-c", "import kvferry; kvferry.Agent(transport='nixl').close()")
    assert result.returncode == 0, result.stderr


def move_packed(_, lane):
    """Returns the lane and the packed share of a bf16 request between two agents."""
    layout = parse_layout("tp1")
    (geometry,) = Scenario(Model("m", attention(range(2), 2, 128)), layout, layout, 256).sources
    source, target = TiledRank(geometry, "cpu"), TiledRank(geometry, "cpu")
    for rank in (source, target):
        rank.tile(np.arange(0x3800, 0x4000, 3, dtype=np.uint16))
    source.fill()
    target.clear()
    options = {"transport": lane, "ucx_library": WITH_VERBS, "arena_bytes": 1 << 20, "pack": True}
    options |= {"listen": "192.0.2.1", "secret": "secret"}
    with kv.Agent(**options) as sender, kv.Agent(**options) as receiver:
        sender.send("key", source.span)
        got = receiver.receive("key", target.span, sender.address)
        got.wait()
    target.check()
    return got.stats.lane, got.stats.packed_bytes / got.stats.bytes


def test_packed_chunks_move_by_rdma():
    with Peer("fork", **ONLY_THE_CARD) as peer:
        assert peer.run(move_packed, "ucx") == ("ucx", 1)
