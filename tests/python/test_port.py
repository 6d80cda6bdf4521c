"""An agent's port under strangers, eavesdroppers and damage. All of it is on loopback."""

import hashlib
import logging
import os
import random
import re
import resource
import socket
import ssl
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from oracle import Rank
from relay import Relay, endpoint
from routes import DESTINATION, SOURCE, Route, start_transfer
from support import eventually, run_python

import kvferry as kv

SECRET = "the ferryman's own secret"
MAX_UNPROVED = 128


@pytest.fixture
def agents():
    options = {"secret": SECRET, "transport": "tcp"}
    with kv.Agent(**options) as sender, kv.Agent(**options) as receiver:
        yield sender, receiver


def move(agents, key, address=None):
    (sender, receiver), destination = agents, Rank(DESTINATION)
    sender.send(key, Rank(SOURCE).fill().span)
    receiver.receive(key, destination.span, address or sender.address).wait(60)
    destination.check()


def refusals(agent):
    return int(re.search(r"refused_connections_total\{.*\} (\d+)", agent.metrics())[1])


def read_to_the_end(client):
    client.settimeout(60)
    answer = b""
    with suppress(ConnectionError):
        while data := client.recv(1 << 16):
            answer += data
    return answer


def descriptors(process="self"):
    return len(list(Path(f"/proc/{process}/fd").iterdir()))


def agent_threads_sleep():
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/stat")]
    return all("(kvferry-agent) R" not in thread for thread in threads)


@pytest.mark.parametrize(
    "junk",
    [
        b"POST / HTTP/1.1\r\nContent-Length: 4000\r\n\r\n" + b"x" * 4000,
        random.Random(0).randbytes(1 << 20),
        b"\x16\x03\x01\x40\x00\x01\xff\xff\xff" + bytes(1 << 20),  # A greeting of 16 MiB.
    ],
    ids=["http", "noise", "huge"],
)
def test_stray_input_is_closed_and_the_agent_sleeps(agents, junk):
    before = descriptors()
    with socket.create_connection(endpoint(agents[0].address)) as client:
        with suppress(ConnectionError):
            client.sendall(junk)
        assert len(read_to_the_end(client)) < 16  # At most an alert.
    eventually(lambda: refusals(agents[0]) == 1 and agent_threads_sleep())
    assert descriptors() == before
    move(agents, "key")


def test_a_wrong_secret_is_refused_without_being_repeated(agents, caplog):
    with kv.Agent(secret="a guess") as stranger, pytest.raises(kv.Mismatch, match="secrets differ"):
        stranger.receive("key", Rank().span, agents[0].address).wait(60)
    eventually(lambda: "was refused: the two agents' secrets differ" in caplog.text)
    assert "guess" not in caplog.text and SECRET not in caplog.text


def test_openssl_s_own_client_gets_in_with_the_key_that_the_manual_derives(agents):
    key = hashlib.pbkdf2_hmac("sha256", SECRET.encode(), b"kvferry agent", 100_000)
    command = ["openssl", "s_client", "-quiet", "-tls1_3", "-connect", agents[0].address]
    command += ["-psk", key.hex(), "-psk_identity", "kvferry"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        # A frame's length and type, and a Join with an unknown field after its own four.
        client.stdin.write(struct.pack("<IBI", 25, 0, 20) + bytes(16) + b"more")
        client.stdin.flush()
        admit = client.stdout.read(13 + 36)
        client.kill()
    assert admit[4] == 1
    assert admit[13:].decode() == Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_a_server_with_a_certificate_in_place_of_the_secret_is_told_nothing(agents, tmp_path):
    pem = tmp_path / "impostor.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=impostor"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        address = "{}:{}".format(*impostor.getsockname())
        received = agents[1].receive("key", Rank().span, address)
        with pytest.raises(ssl.SSLError):
            context.wrap_socket(impostor.accept()[0], server_side=True)
    with pytest.raises(kv.PeerLost, match="certificate"):
        received.wait(60)


def test_a_capture_shows_no_secret_key_or_cache_and_cannot_be_replayed(agents):
    sender = agents[0]
    with Relay(sender.address) as relay:
        move(agents, "a-telling-key", relay.address)
    capture = b"".join(way for connection in relay.connections for way in connection)
    assert len(relay.connections) > 2 and len(capture) > Rank(DESTINATION).span.bytes
    rows = [flat.tobytes() for _, _, flat in Rank(SOURCE).fill().arrays()]
    samples = {row[at : at + 16] for row in rows for at in range(0, len(row) - 16, 1 << 15)}
    assert not any(text in capture for text in (SECRET.encode(), b"a-telling-key", *samples))

    links = sender.stats.connections
    for number, (to_agent, _) in enumerate(relay.connections, 1):
        with socket.create_connection(endpoint(sender.address)) as replay:
            replay.sendall(to_agent)
            assert len(read_to_the_end(replay)) < 1024  # The handshake's answer, and an alert.
        eventually(lambda number=number: refusals(sender) == number)
    assert sender.stats.connections == links


def test_a_flipped_bit_in_a_chunk_fails_the_transfer_and_the_next_one_works(agents):
    with Relay(agents[0].address) as relay:
        relay.flip_at = 100_000  # Only a stream of chunks gets that far.
        with pytest.raises(kv.PeerLost, match=r"a chunk was lost.*tampered"):
            move(agents, "damaged", relay.address)
        move(agents, "next", relay.address)


JOIN_AS_ANOTHER_USER = """
import os, subprocess, sys
os.setuid(65534)
command = "openssl s_client -quiet -tls1_3 -psk_identity kvferry -psk".split() + ["00" * 32]
join = bytes([21, 0, 0, 0, 0, 16]) + bytes(19)
ends = ["-connect", sys.argv[1], "-bind", sys.argv[2]]
print(subprocess.run(command + ends, input=join, capture_output=True, timeout=60).stdout)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_pass_for_the_owner_of_a_port_on_another_loopback_address(sender):
    with socket.create_connection(endpoint(sender.address)) as own:
        alias = f"127.0.0.2:{own.getsockname()[1]}"
        assert (
            "one user of one host"
            in run_python("-c", JOIN_AS_ANOTHER_USER, sender.address, alias).stdout
        )
    assert sender.stats.connections == 0


def test_a_silent_client_is_closed():
    with (
        kv.Agent(timeout=0.1) as agent,
        socket.create_connection(endpoint(agent.address)) as client,
    ):
        assert read_to_the_end(client) == b""
        eventually(lambda: refusals(agent) == 1)


def keep_log(worker):
    worker.lines = []
    handler = logging.Handler()
    handler.emit = lambda record: worker.lines.append(record.getMessage())
    logging.getLogger("kvferry").addHandler(handler)


def log_lines(worker):
    return worker.lines


def test_a_thousand_silent_clients_hold_up_no_transfer_and_no_new_peer(peers):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    (sender, receiver), route = peers, Route("tcp")
    address = route.connect(*peers, secret=SECRET)
    sender.run(keep_log)
    start_transfer(*peers, address, "running")
    before, started = descriptors(sender.process.pid), time.monotonic()
    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        for client in threads.map(socket.create_connection, [endpoint(address)] * 1000):
            stack.enter_context(client)
            assert descriptors(sender.process.pid) <= before + MAX_UNPROVED + 1
        sender.ready("running")
        receiver.wait("running")
        receiver.check()
        sender.wait("running")
        route.open(receiver, secret=SECRET)
        route.move(*peers, address, "new peer", 1)
    eventually(lambda: descriptors(sender.process.pid) <= before)
    assert 1 <= len(sender.run(log_lines)) <= 2 + time.monotonic() - started
