"""Stores on several hosts, which are network namespaces, with a real Mooncake master."""

import hashlib
import json
import random
import re
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest
from oracle import Rank
from store_support import LAYOUT, PAGE, fleet_of, keys_of, process, put, restored_pages
from support import eventually, stopped

import kvferry as kv
from kvferry._cluster import mooncake

# The master gives up on a silent host after this many seconds, and by default after 10.
MASTER_OPTIONS = ("--client_ttl=4",)
SIZES = ("--page-tokens", PAGE, "--host-bytes", "1MiB")
LENDING = (*SIZES, "--cluster-bytes", "256MiB")
requests = count(1)


class Cluster:
    """Two hosts that put and restore, and a third that only lends memory."""

    def __init__(self, fleet):
        self.fleet, self.master = fleet, fleet.start_master(MASTER_OPTIONS)
        self.servers = [host.serve(*LENDING) for host in fleet.hosts]
        self.stores = [fleet.enter_context(kv.Store.connect(h.socket)) for h in fleet.hosts[:2]]

    def shares(self):
        """Whether each of the two finds, ten times in a row, what the other has just put."""
        for writer, reader in 5 * [self.stores, self.stores[::-1]]:
            put(writer, request := next(requests))
            writer.flush()
            if restored_pages(reader, request) < 4:
                return False
        return True

    def as_client(self, code):
        """Runs Python with a plain Mooncake client named `client`."""
        host = self.fleet.hub
        start = (
            "from mooncake.store import MooncakeDistributedStore as S; client = S(); "
            f"client.setup({host.address!r}, 'P2PHANDSHAKE', 0, 1 << 24, 'tcp', '', "
            f"{self.fleet.master!r})\n"
        )
        return host.run(sys.executable, "-c", start + code)

    def master_calls(self):
        code = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9003/metrics').read().decode())"
        text = self.fleet.hub.run(sys.executable, "-c", code)
        names = "batch_exist_key|batch_get_replica_list"
        return sum(map(int, re.findall(rf"^master_(?:{names})_requests_total (\d+)", text, re.M)))


@pytest.fixture(scope="module")
def cluster():
    with fleet_of(3) as fleet:
        yield Cluster(fleet)


def test_another_host_restores_into_other_layouts(cluster):
    (writer, reader), request = cluster.stores, next(requests)
    for rank in range(2):
        put(writer, request, replace(LAYOUT, tensor=(rank, 2)))
    writer.flush()
    with reader.lookup(Rank(replace(LAYOUT, tensor=(3, 4))).cache.spec, keys_of(request)) as hit:
        assert (hit.tokens, hit.cluster_tokens, hit.disk_tokens) == (4 * PAGE, 4 * PAGE, 0)
    assert restored_pages(reader, request) == 4


def test_a_miss_takes_at_most_two_round_trips_to_the_master(cluster):
    assert cluster.shares()
    spec, lookups = Rank(LAYOUT).cache.spec, 100
    before, start = cluster.master_calls(), time.monotonic()
    for _ in range(lookups):
        assert not cluster.stores[0].lookup(spec, keys_of(next(requests), 512))
    calls = cluster.master_calls() - before
    probes = 2 * len(cluster.servers) * (time.monotonic() - start + 1)
    assert lookups <= calls <= 2 * lookups + probes


def digest(data):
    return hashlib.sha256(data).hexdigest()[:32]


@pytest.mark.parametrize(
    "harm", ["data[:9] + b'?' + data[10:]", "data[:-1]", "data + b'?'", "first"]
)
def test_a_damaged_or_misnamed_object_is_a_counted_miss(cluster, harm):
    """It finds the objects by the names that docs/store-format.md gives."""
    (writer, reader), request = cluster.stores, next(requests)
    put(writer, request)
    writer.flush()
    model = f"kvferry-1/{digest(struct.pack('<I', PAGE) + b'test')}/"
    pages = [model + digest(struct.pack("<I", n) + key) for n, key in enumerate(keys_of(request))]
    cluster.as_client(f"""
import hashlib, struct
for number in range(9):
    entry, at = client.get(f'{model}forms-{{number}}'), 4
    for _ in range(struct.unpack_from('<I', entry)[0] if entry else 0):
        size = struct.unpack_from('<I', entry, at)[0]
        form = '-' + hashlib.sha256(entry[at + 4 : (at := at + 4 + size)]).hexdigest()[:32]
        first, data = client.get('{pages[0]}' + form), client.get('{pages[2]}' + form)
        assert not data or client.upsert('{pages[2]}' + form, {harm}) == 0
""")
    before = reader.stats.corrupt_parts
    assert restored_pages(reader, request) == 2
    assert reader.stats.corrupt_parts > before
    put(reader, request)
    reader.flush()
    with kv.Store.connect(cluster.fleet.hosts[2].socket) as third:
        assert restored_pages(third, request) == 4


def test_status_and_purge(cluster, cli):
    put(cluster.stores[0], request := next(requests))
    cluster.stores[0].flush()
    assert re.search(r"cluster .* up", cli("status", cluster.fleet.hosts[0].socket))
    assert "removed any in the cluster" in cli("purge", cluster.fleet.hosts[0].socket, "test")
    assert [restored_pages(store, request) for store in cluster.stores] == [0, 0]
    eventually(cluster.shares)


def lose_node(cluster):
    cluster.servers[2].kill()
    yield
    cluster.servers[2] = cluster.fleet.hosts[2].serve(*LENDING)


def lose_master(cluster):
    cluster.master.kill()
    yield
    cluster.master = cluster.fleet.start_master(MASTER_OPTIONS)


def stop(process):
    with stopped(process.pid):
        yield


def cut_link(cluster):
    port = cluster.fleet.port_of(cluster.fleet.hosts[1])
    cluster.fleet.hub.run("ip", "link", "set", port, "nomaster")  # Packets are lost silently.
    yield
    cluster.fleet.hub.run("ip", "link", "set", port, "master", "switch")


CLIENT = """
import itertools, sys
import kvferry as kv
from store_support import put, restored_pages
store = kv.Store.connect(sys.argv[1])
for request in itertools.count(10**6):
    put(store, request)
    print(restored_pages(store, request - 50))
"""


def lose_client(cluster):
    with process("-c", CLIENT, cluster.fleet.hosts[0].socket) as client:
        for _ in range(100):
            client.stdout.readline()
        yield from stop(client)


FAULTS = {
    "a killed node": lose_node,
    "a stopped node": lambda cluster: stop(cluster.servers[2]),
    "a killed master": lose_master,
    "a stopped master": lambda cluster: stop(cluster.master),
    "a stopped and killed client": lose_client,
    "a cut link": cut_link,
}


def load(store, recent, ended):
    """Puts and restores, checking each byte. Returns the longest call's seconds."""
    longest, spec = 0, Rank(LAYOUT).cache.spec
    while not ended.wait(0.01):
        start, request = time.monotonic(), next(requests)
        put(store, request)
        assert restored_pages(store, request, timeout=0.2) == 4
        recent.append(request)
        restored_pages(store, random.choice(recent[-100:]), timeout=0.2)
        store.lookup(spec, keys_of(next(requests), 8), timeout=0.2)
        longest = max(longest, time.monotonic() - start)
    return longest


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_under_load_costs_only_hits(cluster, fault):
    eventually(cluster.shares)
    recent, ended = [], threading.Event()
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(load, store, recent, ended) for store in cluster.stores]
        try:
            eventually(lambda: len(recent) > 30 or any(each.done() for each in loads))
            for _ in FAULTS[fault](cluster):
                time.sleep(1 if "client" in fault else 6)
        finally:
            ended.set()
    # Mooncake's own calls give up only after 5 s or more.
    assert max(each.result() for each in loads) < 4
    eventually(cluster.shares)
    assert [store.stats.leases + store.stats.moves for store in cluster.stores] == [0, 0]


def test_a_store_starts_before_the_master_and_ends_without_it():
    with fleet_of(1) as fleet:
        server = fleet.hosts[0].serve(*LENDING)
        with kv.Store.connect(fleet.hosts[0].socket) as store:
            put(store, 1)
            store.flush()
            assert (store.stats.cluster_up, restored_pages(store, 1)) == (0, 4)
            master = fleet.start_master()
            eventually(lambda: store.stats.cluster_sent_bytes > 0)
        master.kill()
        server.terminate()
        assert server.wait(60) == 0
        assert "does not answer; going on without it" in fleet.hosts[0].log.read_text()


def test_a_transfer_that_mooncake_gives_up_on_is_stopped_before_its_memory_is_free(monkeypatch):
    """The real one does so after 60 s on a slow link, and then goes on writing."""
    calls, clients = [], count()

    def make_client():
        number, client = next(clients), Mock()
        client.setup.return_value = client.register_buffer.return_value = 0
        client.batch_get_into.side_effect = lambda *_: calls.append(("get", number)) or [-800]
        client.close.side_effect = lambda: calls.append(("close", number))
        return client

    monkeypatch.setattr(mooncake, "_import_store", lambda: make_client)
    adapter = mooncake.Mooncake(mooncake.ClusterOptions("master:1", lent_bytes=1 << 30))
    assert adapter.join(4096, 4096)
    for seconds in (30, 0, 30):
        monkeypatch.setattr(mooncake, "_MAY_GIVE_UP_SECONDS", seconds)
        adapter.get(["name"], [4096], [8])
        calls.append("returned")
    # Client 0 lends the memory, and stays.
    assert calls == [
        *(("get", 1), "returned"),
        *(("get", 1), ("close", 1), "returned"),
        *(("get", 2), "returned"),
    ]


def test_a_cluster_to_which_no_host_lends_memory_is_named_in_the_log():
    with fleet_of(1) as fleet:
        fleet.start_master(MASTER_OPTIONS)
        [host] = fleet.hosts
        host.serve(*SIZES)
        with kv.Store.connect(host.socket) as store:
            put(store, next(requests))
            eventually(lambda: "no host has --cluster-bytes" in host.log.read_text())


def test_replay_shares_what_unshared_stores_miss(cli, tmp_path):
    with fleet_of(0):  # Skips if there are no namespaces.
        pass
    line = {"input_length": 4 * 512}
    lines = [line | {"hash_ids": [4 * (n % 5) + i for i in range(4)]} for n in range(20)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    out = cli(
        "replay",
        tmp_path / "trace",
        "--hosts",
        2,
        "--capacity",
        40,
        "--page-bytes",
        "1MiB",
        "--json",
        "-",
    )
    [run] = json.loads(out)["runs"]
    assert run["unshared_hit_rate"] < run["cluster_hit_rate"] == run["hit_rate"] == 0.75


def test_the_benchmark_reads_from_the_cluster(cli):
    with fleet_of(0):
        pass
    options = ("--model", "llama-3-70b", "--prefill", "tp8,pp8", "--tokens", 512, "--json")
    suites = json.loads(cli("bench", "cluster", *options))["suites"]
    assert all(
        r["details"]["share from the cluster"] > 0.5 for r in suites["restore from another host"]
    )
    assert len(suites["a failing cluster"]) == 6


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--cluster", "redis://a:1"], "expected mooncake://MASTER:PORT"),
        (["--cluster", "mooncake://a"], "expected mooncake://MASTER:PORT"),
        (["--cluster", "mooncake://a:1", "--cluster-host", "0.0.0.0"], "--cluster-host"),
        (["--cluster", "mooncake://a:1", "--cluster-bytes", "much"], "'much'"),
        (["--cluster", "mooncake://a:1", "--cluster-bytes", "1M"], "16MiB or more"),
        (["--cluster", "mooncake://a:1", "--cluster-rdma", "no_card"], "'no_card'"),
        (
            ["--cluster", "mooncake://192.0.2.1:1", "--cluster-bytes", "16MiB"],
            "writes to the memory",
        ),
        (["--cluster-bytes", "1G"], "need --cluster"),
    ],
)
def test_bad_options_are_named(address, cli, options, named):
    assert named in cli("serve", address, "--host-bytes", "1M", *options, status=2)
