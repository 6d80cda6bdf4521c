"""Transfers between two hosts, which are network namespaces joined by a veth pair."""

import ctypes
import io
import logging
import os
import re
import shutil
import subprocess
import time
from contextlib import redirect_stderr, redirect_stdout
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from peer import Peer
from routes import DESTINATION, SOURCE, Route, await_idle, start_transfer
from support import eventually, needs_nixl

import kvferry as kv
from kvferry._main import main

_NEW_MOUNTS_AND_NETWORK = 0x00020000 | 0x40000000
_HOSTS = ("192.0.2.1", "192.0.2.2")
between_hosts = pytest.mark.parametrize(
    "route", [Route("tcp"), pytest.param(Route("nixl"), marks=needs_nixl)], ids=["tcp", "nixl"]
)


def command(_, line):
    subprocess.run(line.split(), check=True, capture_output=True)


def isolate(worker):
    if ctypes.CDLL(None).unshare(_NEW_MOUNTS_AND_NETWORK) != 0:
        raise PermissionError
    command(worker, "mount --make-rprivate /")
    command(worker, "mount -t sysfs sysfs /sys")  # NIXL's UCX finds its devices there.
    command(worker, "ip link set lo up")


def await_carrier(_):
    eventually(lambda: Path("/sys/class/net/cable/operstate").read_text() == "up\n")


@pytest.fixture
def hosts():
    # Otherwise NIXL would see that both share a kernel, and bypass the veth pair.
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


@between_hosts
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


@between_hosts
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


def log_of_two_transfers(worker, address):
    handler = BufferingHandler(100)
    logging.getLogger("kvferry").addHandler(handler)
    stats = []
    for key in ("first", "second"):
        worker.receive(key, address)
        stats.append(worker.wait(key))
    worker.agent.close()
    return stats, [record.getMessage() for record in handler.buffer]


def test_containers_that_cannot_share_memory_fall_back_to_tcp_and_say_so_once(hosts):
    address = connect(hosts, Route("auto"), 30)
    for key in ("first", "second"):
        hosts[0].send(key)
    stats, lines = hosts[1].run(log_of_two_transfers, address)
    hosts[1].check()
    assert [(each.lane, "network namespace" in each.reason) for each in stats] == [
        ("tcp", True)
    ] * 2
    [line] = lines
    assert "fall back to the lane tcp" in line and "network namespace" in line


def test_peers_reach_an_agent_at_what_it_advertises(hosts):
    connect(hosts, Route("tcp"), 30)
    hosts[0].run(command, "ip address add 192.0.2.9/24 dev cable")
    address = hosts[0].open(listen="0.0.0.0:7000", advertise="192.0.2.9", secret="s")
    assert address == "192.0.2.9:7000"
    Route("tcp").move(*hosts, address, "key", 1)


def let_the_system_pick_from(_, ports):
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{ports[0]} {ports[-1]}")
    # A closed connection frees its port at once.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")


@needs_nixl
def test_nixl_does_not_take_the_port_that_its_agent_is_to_listen_on(hosts):
    if not os.access("/proc/sys/net/ipv4/ip_local_port_range", os.W_OK):
        pytest.skip("/proc/sys cannot be written here")
    ports = range(40000, 40016)
    hosts[0].run(let_the_system_pick_from, ports)
    for port in [*ports] * 4:
        address = f"127.0.0.1:{port}"
        assert hosts[0].open(transport="nixl", listen=address) == address


def set_variables(_, variables):
    os.environ.update(variables)


@needs_nixl
def test_nixl_stays_on_loopback_whatever_ucx_is_told(hosts):
    hosts[0].run(set_variables, {"UCX_NET_DEVICES": "all"})
    hosts[0].open(transport="nixl")
    listening = hosts[0].listening()
    assert len(listening) > 1 and all(host.is_loopback for host, _ in listening)


@pytest.mark.parametrize("transport", ["auto", "ucx", pytest.param("nixl", marks=needs_nixl)])
def test_settings_that_leave_ucx_only_cards_do_not_stop_a_transfer(hosts, transport):
    for peer in hosts:
        peer.run(set_variables, {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TLS": "rc,cuda"})
    Route("tcp").move(*hosts, connect(hosts, Route(transport), 30), "key", 1)


def run_doctor(_, *arguments):
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = main(["doctor", "--device", "cpu", *arguments])
    return status, output.getvalue()


def test_doctor_measures_the_link_between_two_hosts(hosts, tmp_path):
    for name in ("right", "wrong"):
        (tmp_path / name).write_text(name * 8)
    right, wrong = (("--secret-file", str(tmp_path / name)) for name in ("right", "wrong"))
    peer = ("--peer", f"{_HOSTS[0]}:7000")
    assert hosts[1].run(run_doctor, *peer)[0] == 2
    hosts[0].start(run_doctor, "--listen", "0.0.0.0:7000", *right)
    eventually(lambda: "secrets differ" in hosts[1].run(run_doctor, *peer, *wrong)[1])
    status, report = hosts[1].run(run_doctor, *peer, *right)
    assert status == 0 and re.search(r"tcp: [\d.]+ .B/s; 256.0 MiB.*Every byte", report, re.DOTALL)
    status, told = hosts[0].finish()
    assert status == 0 and f"kvferry doctor --peer {_HOSTS[0]}:7000" in told
