"""Keeps a peer that is installed but cannot run from costing a benchmark all of its tables."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._cli import console

broken_peers: set[str] = set()
"""These are not tried again, since a failed compilation may take a minute."""


@contextmanager
def leaving_out_if_broken(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        broken_peers.add(name)
        console.note(f"kvferry: {name} is left out from here on: {error!r}")
