"""Part of the `store` suite: how the index's work grows with a page's parts and a disk's files."""

import time
from collections.abc import Iterator
from itertools import product
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from .._cache import Cache, Plane
from .._keys import page_keys
from .._spec import Heads
from .._store import Store
from .results import Result, ShowProgress

_RANKS = 8
_PAGE_TOKENS = 16
_PARTS_ON_DISK = 200_000
_PAGES_IN_A_REQUEST = 125


def _ranks(layers: int) -> list[Cache]:
    """Their rows are tiny, so that copying takes next to no time."""
    arrays = [np.ones((1, _PAGE_TOKENS, 1, 1), np.uint8)] * layers
    heads = (Heads.shard(total=_RANKS, size=_RANKS, rank=rank) for rank in range(_RANKS))
    return [Cache([Plane(name, arrays, heads=each) for name in "kv"], model="m") for each in heads]


def _layer_by_layer(layers: int, pages: int = 32) -> Result:
    tokens = pages * _PAGE_TOKENS
    keys = page_keys(range(tokens), _PAGE_TOKENS)
    spans = [
        cache.span([0] * pages, tokens, layers=[layer])
        for layer, cache in product(range(layers), _ranks(layers))
    ]
    rounds = []
    for _ in range(5):
        with Store(page_tokens=_PAGE_TOKENS, host_bytes=1 << 28) as store:
            start = time.perf_counter()
            for handle in [store.put(span, keys) for span in spans]:
                handle.wait()
            rounds.append(time.perf_counter() - start)
    return Result(
        f"{_RANKS} ranks put {pages} pages in {layers} layers, one by one", 0, median(rounds)
    )


def _start(parts: int) -> Result:
    ranks, tokens = _ranks(80), _PAGES_IN_A_REQUEST * _PAGE_TOKENS
    with TemporaryDirectory() as folder:

        def open_store() -> Store:
            return Store(
                page_tokens=_PAGE_TOKENS, host_bytes=1 << 28, disk_path=folder, disk_bytes=1 << 40
            )

        with open_store() as store:
            for request in range(parts // (2 * _RANKS * _PAGES_IN_A_REQUEST)):
                keys = page_keys(range(tokens), _PAGE_TOKENS, salt=str(request))
                for cache in ranks:
                    store.put(cache.span([0] * _PAGES_IN_A_REQUEST, tokens), keys).wait()
                store.flush()
        rounds = []
        for _ in range(3):
            start = time.perf_counter()
            with open_store():
                rounds.append(time.perf_counter() - start)
    return Result(f"a start with {parts:,} parts on disk", 0, median(rounds))


def index_results(progress: ShowProgress) -> Iterator[Result]:
    progress("store: the index")
    yield from (_layer_by_layer(layers) for layers in (20, 80, 320))
    yield _start(_PARTS_ON_DISK)
