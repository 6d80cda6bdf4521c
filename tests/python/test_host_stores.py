"""An engine's stores on two hosts, with orders and reports pickled as between processes."""

import pickle
import socket
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from oracle import Layout, LogicalPlane, Rank
from store_support import LAYOUT, PAGE, keys_of, put, server
from support import eventually

import kvferry as kv
from kvferry._engine.host_stores import HostStores
from kvferry._engine.lookup import StoreLookup
from kvferry._engine.metrics import MetricsRecorder
from kvferry._engine.options import read_options
from kvferry._engine.orders import StepOrders, WorkerReport
from kvferry._engine.page_tracker import PageTracker
from kvferry._engine.rank_store import RankStore

HERE, THERE = socket.gethostname(), "another-host"
WITH_STATE = Layout(shapes=(LogicalPlane("k"), LogicalPlane("ssm", state=True)))


class TwoHosts(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.paths = {host: folder / f"{number}.sock" for number, host in enumerate((HERE, THERE))}
        options = {host: read_options({"store": str(path)}) for host, path in self.paths.items()}
        self.stores = HostStores(
            options[HERE], [HERE, THERE], PAGE, lambda size: size == PAGE, True
        )
        self.rank = RankStore(options[THERE], 1, None)
        self.rank.host = THERE
        self.callback(self.stores.close)
        self.callback(self.rank.close)

    def serve(self, host, *options):
        child = self.enter_context(server(self.paths[host], *options))
        return child, self.enter_context(kv.Store.connect(self.paths[host]))

    def step(self):
        orders, report = StepOrders(""), WorkerReport()
        self.stores.add_orders(orders)
        self.rank.follow(pickle.loads(pickle.dumps(orders)), lambda: None)
        self.rank.add_to_report(report)
        self.stores.handle_report(pickle.loads(pickle.dumps(report)))

    def look_up(self, layout):
        is_connecting = self.stores.try_first_connection()
        eventually(lambda: self.step() or not is_connecting())
        specs = {host: [Rank(layout).cache.spec] for host in self.paths}
        lookup = StoreLookup(self.stores, specs, keys_of(1), 30, MetricsRecorder())
        eventually(lambda: self.step() or lookup.poll())
        return lookup


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "0123456789abcdef")
    with TwoHosts(tmp_path) as made:
        yield made


@pytest.mark.parametrize(
    ("layout", "here", "there", "agreed"),
    [(LAYOUT, [4], [3], 3), (WITH_STATE, [1, 2, 4], [1, 3], 1), (WITH_STATE, [2], [3], 0)],
)
def test_the_hosts_agree_on_a_length_that_both_can_restore(hosts, layout, here, there, agreed):
    stores = [hosts.serve(host)[1] for host in (HERE, THERE)]
    for store, ends in zip(stores, (here, there), strict=True):
        for pages in ends:
            put(store, 1, replace(layout, tokens=range(pages * PAGE)))
    lookup = hosts.look_up(layout)
    assert lookup.tokens == agreed * PAGE
    for store, host in zip(stores, (HERE, THERE), strict=True) if agreed else ():
        rank = Rank(replace(layout, tokens=range(lookup.tokens)))
        store.restore(lookup.hits[host], rank.span).wait()
        rank.check(1)
    lookup.release()
    eventually(lambda: hosts.step() or not any(store.stats.leases for store in stores))


def test_one_hosts_store_that_is_missing_or_restarts_costs_only_hits(hosts):
    put(hosts.serve(HERE)[1], 1)
    assert (hosts.look_up(LAYOUT).tokens, hosts.stores.is_up()) == (0, False)
    for generation in (1, 2):
        child, store = hosts.serve(THERE)
        put(store, 1)
        assert (hosts.look_up(LAYOUT).tokens, hosts.stores.is_up()) == (4 * PAGE, True)
        hosts.step()
        assert hosts.rank.generation == generation
        child.kill()
        child.wait()
        assert (hosts.look_up(LAYOUT).tokens, hosts.stores.is_up()) == (0, False)


def test_stores_with_unequal_pages_are_not_used(hosts, caplog):
    hosts.serve(HERE)
    hosts.serve(THERE, "--page-tokens", 2 * PAGE)
    hosts.look_up(LAYOUT)
    assert not hosts.stores.is_up()
    assert f"pages of {PAGE} and {2 * PAGE} tokens" in caplog.text


@pytest.mark.parametrize("host", [HERE, THERE])
def test_a_router_hears_of_a_put_and_that_a_restarted_store_has_lost_it(hosts, host):
    servers = {each: hosts.serve(each) for each in (HERE, THERE)}
    hosts.look_up(LAYOUT)
    tracker, heard = PageTracker(hosts.stores.connections[host]), []

    def has_heard(count):
        hosts.step()
        heard.extend(tracker.take_changes())
        return len(heard) >= count

    tracker.note(keys_of(1)[0], lambda: "first page", is_in_host=False)
    put(servers[host][1], 1)
    eventually(lambda: has_heard(1))
    servers[host][0].kill()
    servers[host][0].wait()
    hosts.serve(host)
    eventually(lambda: has_heard(2))
    assert heard == [("first page", "host", True), ("first page", "host", False)]


def test_later_requests_do_not_keep_an_earlier_one_waiting_for_a_missing_store(hosts, monkeypatch):
    is_connecting = hosts.stores.try_first_connection()
    now = time.monotonic()
    monkeypatch.setattr("time.monotonic", lambda: now)  # No deadline comes.
    for _ in range(2000):
        hosts.step()
        hosts.stores.try_first_connection()
        if not is_connecting():
            return
        time.sleep(0.005)
    pytest.fail("the first request still waits")


def test_a_page_that_is_evicted_and_put_again_unseen_is_still_reported(hosts, monkeypatch):
    store = hosts.serve(HERE)[1]
    hosts.serve(THERE)
    hosts.look_up(LAYOUT)
    connection = hosts.stores.connections[HERE]
    tracker, heard = PageTracker(connection), []
    for seconds, expected in ((0, [True]), (60, [True, False, True])):
        monkeypatch.setattr("kvferry._engine.page_tracker._REMEMBER_SECONDS", seconds)
        store.purge("test")
        put(store, 1)
        tracker.note(keys_of(1)[0], lambda: "first page", is_in_host=not seconds)
        connection.probe(connection.status().generation)  # As after a rank has lost its client.

        def has_heard_all(expected=expected):
            heard.extend(stored for _, _, stored in tracker.take_changes())
            return heard == expected

        eventually(has_heard_all)
