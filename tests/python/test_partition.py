"""Network partitions between two hosts, which are network namespaces joined by a veth pair."""

import ctypes
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from peer import Peer
from routes import DESTINATION, HOST_ROUTES, SOURCE, await_idle, start_transfer
from support import eventually

import kvferry as kv

_NEW_MOUNTS_AND_NETWORK = 0x00020000 | 0x40000000
_HOSTS = ("192.0.2.1", "192.0.2.2")


def command(_, line):
    subprocess.run(line.split(), check=True, capture_output=True)


def isolate(worker):
    if ctypes.CDLL(None).unshare(_NEW_MOUNTS_AND_NETWORK) != 0:
        raise PermissionError
    command(worker, "mount --make-rprivate /")
    command(worker, "mount -t sysfs sysfs /sys")  # UCX finds its devices there.
    command(worker, "ip link set lo up")


def await_carrier(_):
    eventually(lambda: Path("/sys/class/net/cable/operstate").read_text() == "up\n")


@pytest.fixture
def hosts():
    # Otherwise UCX would see that both share a kernel, and bypass the veth pair.
    only = "tcp,cuda_copy" if kv.gpu_count() else "tcp"
    with Peer(UCX_TLS=only) as first, Peer(UCX_TLS=only) as second:
        try:
            for peer in (first, second):
                peer.run(isolate)
            first.run(command, f"ip link add cable type veth peer cable netns {second.process.pid}")
        except (OSError, subprocess.CalledProcessError):
            missing = "" if shutil.which("ip") else "there is no ip command, so "
            pytest.skip(f"{missing}network namespaces cannot be made here")
        for peer, host in zip((first, second), _HOSTS, strict=True):
            peer.run(command, f"ip address add {host}/24 dev cable")
            peer.run(command, "ip link set cable up")
        for peer in (first, second):
            peer.run(await_carrier)
        yield first, second


def partition(hosts):
    """Sends packets to a MAC address that does not exist, so that they are lost silently."""
    for peer, other in zip(hosts, reversed(_HOSTS), strict=True):
        peer.run(command, f"ip neighbour replace {other} lladdr 02:00:00:00:00:99 dev cable")


def heal(hosts):
    for peer, other in zip(hosts, reversed(_HOSTS), strict=True):
        peer.run(command, f"ip neighbour delete {other} dev cable")


def connect(hosts, route, timeout):
    hosts[0].new_cache(SOURCE, request=0)
    hosts[1].new_cache(DESTINATION)
    addresses = [
        route.open(peer, listen=host, secret="s", timeout=timeout, checksum=True)
        for peer, host in zip(hosts, _HOSTS, strict=True)
    ]
    return addresses[0]


@pytest.mark.parametrize("route", HOST_ROUTES)
def test_a_transfer_outlives_a_short_partition(hosts, route):
    sender, receiver = hosts
    start_transfer(*hosts, connect(hosts, route, 30), "key")
    sender.ready("key", layers=1)
    partition(hosts)
    sender.ready("key")
    time.sleep(0.5)
    assert receiver.stats().open_transfers == 1
    heal(hosts)
    assert receiver.wait("key").bytes == sender.wait("key").bytes
    receiver.check()


@pytest.mark.parametrize("route", HOST_ROUTES)
def test_a_long_partition_times_out_on_both_sides_and_heals(hosts, route):
    address = connect(hosts, route, 1.5)
    start_transfer(*hosts, address, "key")
    hosts[0].ready("key", layers=1)
    partition(hosts)
    hosts[0].ready("key")
    for peer, other in zip(hosts, reversed(_HOSTS), strict=True):
        with pytest.raises(kv.Timeout, match=f"'key' (from|to) {other}:"):
            peer.wait("key")
        await_idle(peer)
    hosts[1].receive("meanwhile", address)
    with pytest.raises((kv.Timeout, kv.PeerLost), match=address):
        hosts[1].wait("meanwhile")
    heal(hosts)
    route.move(*hosts, address, "next", 1)
