"""What a served store tells of its contents: events, `status`, `purge` and `/health`."""

import json
from urllib.request import urlopen

import numpy as np
import pytest
from store_support import PAGE, PAGE_BYTES, keys_of, put, restored_pages, server

import kvferry as kv


def changes(found):
    return [(e.position, *sorted(e.stored), "-", *sorted(e.removed)) for e in found.events]


def test_events_follow_a_page_through_the_tiers(address, tmp_path):
    disk = ("--disk-path", tmp_path, "--disk-bytes", "1MB")
    with server(address, *disk, host_bytes=4 * PAGE_BYTES), kv.Store.connect(address) as store:
        start = store.events()
        put(store, 1)
        store.flush()
        first = store.events(start.last)
        assert changes(first) == [(n, tier, "-") for tier in ("host", "disk") for n in range(4)]
        assert [event.key for event in first.events] == 2 * keys_of(1)
        assert [event.sequence for event in first.events] == list(range(1, 9))
        put(store, 2)
        evicted = [e for e in store.events(first.last).events if e.key in keys_of(1)]
        assert [(e.position, e.removed, e.tiers) for e in evicted] == [
            (position, {"host"}, {"disk"}) for position in (3, 2, 1, 0)
        ]
        assert store.events(start.last).events[:8] == first.events  # Reading takes nothing away.
        with pytest.raises(kv.InvalidArgument, match="before a restart"):
            store.events(1 << 40)


def test_a_reader_that_falls_behind_learns_how_many_events_it_has_lost():
    pages, array = 1 << 16, np.ones((1, 8), np.uint8)
    cache = kv.Cache([kv.Plane("k", [array], axes="block dim", replicated=True)], model="m")
    with kv.Store(page_tokens=1, host_bytes=256 * pages) as store:
        start = store.events().last
        for request in range(3):
            keys = kv.page_keys(range(pages), 1, salt=str(request))
            store.put(cache.span([0] * pages, pages), keys).wait()
        found = store.events(start)
        assert found.lost == 5 * pages - (1 << 18) == found.events[0].sequence - 1
        assert (len(found.events), store.events(found.last).lost) == (4096, 0)


def test_status_and_purge(address, cli):
    with server(address), kv.Store.connect(address) as store:
        put(store, 1)
        [model] = json.loads(cli("status", address, "--json"))["models"]
        assert model == {
            "model": "test",
            "host_pages": 4,
            "host_bytes": 4 * PAGE_BYTES,
            "disk_pages": 0,
            "disk_bytes": 0,
        }
        assert f"pages of {PAGE} tokens; clients: 1" in cli("status", address)
        assert "no page of the model 'tset'" in cli("purge", address, "tset", status=2)
        cli("purge", address, "test")
        assert (restored_pages(store, 1), store.usage()) == (0, [])
    assert "could not connect" in cli("status", address, status=1)


def test_the_server_makes_its_sockets_folder_and_answers_probes(tmp_path):
    address = tmp_path / "run" / "kvferry" / "store.sock"
    with server(address, "--metrics", 0) as child:
        url = child.stdout.readline().split()[-1].replace("metrics", "health")
        with urlopen(url) as reply:
            assert (reply.status, reply.read()) == (200, b"ok\n")
    assert address.parent.stat().st_mode & 0o777 == 0o700
