"""Helpers that the store's tests share."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from oracle import Layout, Rank

import kvferry as kv
from kvferry._cli.local_fleet import LocalFleet, NoNamespaces

PAGE = 16
LAYOUT = Layout(tokens=range(4 * PAGE))
PAGE_BYTES = 3 * 9 * PAGE * 32


def keys_of(request, pages=4):
    return kv.page_keys(range(pages * PAGE), PAGE, salt=str(request))


def put(store, request, layout=LAYOUT):
    handle = store.put(Rank(layout).fill(request).span, keys_of(request))
    handle.wait()
    return handle.stats


def restored_pages(store, request, layout=LAYOUT, timeout=None):
    """Restores the request's stored prefix, checks every byte, and returns its page count."""
    with store.lookup(Rank(layout).cache.spec, keys_of(request), timeout=timeout) as hit:
        rank = Rank(replace(layout, tokens=range(hit.tokens), seed=1))
        store.restore(hit, rank.span).wait()
    rank.check(request)
    return hit.tokens // PAGE


@contextmanager
def process(*arguments):
    """Runs Python until the `with` block ends. The child can import this folder's modules."""
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def server(address, *options, host_bytes="1MiB"):
    sizes = ("--page-tokens", PAGE, "--host-bytes", host_bytes)
    with process("-m", "kvferry", "serve", address, *sizes, *options) as child:
        assert child.stdout.readline() == f"serving at {address}\n"
        yield child


def stop(child):
    child.send_signal(signal.SIGTERM)
    assert child.wait(30) == 0


def fleet_of(hosts):
    pytest.importorskip("mooncake")
    try:
        return LocalFleet(hosts)
    except NoNamespaces:
        pytest.skip("network namespaces cannot be made here")
