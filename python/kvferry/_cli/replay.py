"""`kvferry replay`: runs a request trace through a store at several capacities."""

import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import _baselines, _core
from .._cache import Cache, Plane
from .._cluster.mooncake import MIN_LENT_BYTES
from .._errors import Error, InvalidArgument
from .._store import Store
from . import console
from .cluster import free_host_bytes
from .local_fleet import MAX_HOSTS
from .replay_fleet import cluster_hit_pages, unshared_hit_pages
from .result_files import ResultFiles


@dataclass(frozen=True)
class ReplayResult:
    capacity_pages: int
    pages: int
    hit_pages: int
    put_bytes: int
    put_seconds: float
    restored_bytes: int
    restore_seconds: float
    unshared_hit_rate: float | None = None
    cluster_hit_rate: float | None = None

    @property
    def hit_rate(self) -> float:
        return self.hit_pages / self.pages


class ReplayCache:
    """Stands in for an engine's cache. A page is one row, whose bytes depend on its number."""

    def __init__(self, longest: int, page_bytes: int, device: str) -> None:
        self.page_bytes = page_bytes
        self._buffer = _baselines.Buffer(longest * page_bytes, device == "cuda")
        array = self._buffer.array(0, "uint8", 1, (longest, page_bytes), (page_bytes, 1))
        plane = Plane("kv", [array], axes="block dim", replicated=True)
        self._cache = Cache([plane], model="replay")
        self._blocks = np.arange(longest)
        self._noise = np.random.default_rng(0).integers(0, 1 << 63, page_bytes // 8)

    def _content(self, pages: list[int]) -> NDArray[np.uint8]:
        return (np.array(pages, np.int64)[:, None] ^ self._noise).view(np.uint8).ravel()

    def serve(self, store: Store, pages: list[int]) -> tuple[float, float]:
        """Restores and checks the stored prefix, and puts the rest. Returns both times."""
        keys = [page.to_bytes(8, "little") for page in pages]
        start = time.perf_counter()
        with store.lookup(self._cache.spec, keys) as hit:
            store.restore(hit, self._cache.span(self._blocks, hit.tokens)).wait()
        restoring = time.perf_counter() - start if hit.tokens else 0
        expected = self._content(pages[: hit.tokens])
        actual = np.empty_like(expected)
        self._buffer.read(0, actual)
        if not np.array_equal(actual, expected):
            raise Error("a restored page has wrong bytes")
        # Corrupt the restored bytes too, so that the next restore has to write them again.
        self._buffer.write(0, np.concatenate([~expected, self._content(pages[hit.tokens :])]))
        start = time.perf_counter()
        store.put(self._cache.span(self._blocks, range(hit.tokens, len(pages))), keys).wait()
        return restoring, time.perf_counter() - start


def _run_one_store(requests: list[list[int]], capacity: int, cache: ReplayCache) -> ReplayResult:
    with Store(page_tokens=1, host_bytes=capacity * cache.page_bytes) as store:
        times = [cache.serve(store, pages) for pages in requests if pages]
        restoring, putting = map(sum, zip(*times, strict=True))
        stats = store.stats
    return ReplayResult(
        capacity,
        stats.lookup_tokens,
        stats.hit_tokens,
        stats.put_bytes,
        putting,
        stats.restored_bytes,
        restoring,
    )


def _with_hosts(
    run: ReplayResult, requests: list[list[int]], hosts: int, capacity: int, cache: ReplayCache
) -> ReplayResult:
    fleet = requests, hosts, capacity, cache.page_bytes, cache.serve
    return replace(
        run,
        unshared_hit_rate=unshared_hit_pages(*fleet) / run.pages,
        cluster_hit_rate=cluster_hit_pages(*fleet) / run.pages,
    )


def _capacities(text: str | None, distinct: int) -> list[int]:
    if text is None:
        return [*(size for size in (1000, 3000, 10000, 30000) if size < distinct), distinct]
    words = [word.strip() for word in text.split(",")]
    if not all(w == "all" or (w.isascii() and w.isdigit() and w[0] != "0") for w in words):
        raise InvalidArgument(f"--capacity is '{text}'; expected numbers of pages, as in 1000,all")
    return sorted({distinct if word == "all" else int(word[:19]) for word in words})


def _speed(count: int, seconds: float) -> str:
    return console.speed(count, seconds) if count else ""


def _plot(runs: list[ReplayResult], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    hits, speeds = figure.subplots(1, 2)
    sizes = [run.capacity_pages for run in runs]
    hits.plot(sizes, [run.hit_rate for run in runs], marker="o", label="one store")
    if runs[0].cluster_hit_rate is not None:
        hits.plot(sizes, np.array([r.cluster_hit_rate for r in runs]), marker="o", label="cluster")
        hits.plot(
            sizes, np.array([r.unshared_hit_rate for r in runs]), marker="o", label="unshared"
        )
        hits.legend(frameon=False)
    for label, rates in {
        "put": [run.put_bytes / run.put_seconds for run in runs],
        "restore": [run.restored_bytes / (run.restore_seconds or np.nan) for run in runs],
    }.items():
        speeds.plot(sizes, np.array(rates) / 1e9, marker="o", label=label)
    speeds.legend(frameon=False)
    for panel, label in ((hits, "hit rate"), (speeds, "GB/s")):
        panel.set(xscale="log", xlabel="capacity in pages", ylabel=label, ylim=(0, None))
    figure.savefig(path, dpi=110)


def replay(
    requests: list[list[int]],
    capacity: str | None,
    hosts: int,
    page_bytes: int,
    device: str,
    files: ResultFiles,
) -> None:
    if page_bytes <= 0 or page_bytes % 256 or page_bytes > 1 << 30:
        raise InvalidArgument(
            f"--page-bytes is {page_bytes}; expected a multiple of 256 up to 1 GiB"
        )
    if not 1 <= hosts <= MAX_HOSTS:
        raise InvalidArgument(f"--hosts is {hosts}; expected 1 to {MAX_HOSTS}")
    distinct = 1 + max(max(pages) for pages in requests if pages)
    longest = max(map(len, requests))
    capacities = _capacities(capacity, distinct)
    # More room than this changes nothing, even if each host had to hold every page.
    enough = distinct * hosts
    if (
        hosts > 1
        and (smallest := min(capacities[0], enough)) // hosts * page_bytes < MIN_LENT_BYTES
    ):
        raise InvalidArgument(
            f"a capacity of {smallest} pages is too small for --hosts, since each host must lend "
            "16 MiB or more; use a larger --page-bytes"
        )
    needed = (min(capacities[-1], enough) + (4 + hosts) * longest) * page_bytes
    if needed > free_host_bytes():
        raise InvalidArgument(
            f"the replay needs {console.size(needed)}, and {console.size(free_host_bytes())} are "
            "free; use a smaller --capacity or --page-bytes"
        )
    cache, runs = ReplayCache(longest, page_bytes, device), []
    with console.progress() as progress:
        for pages in capacities:
            progress(f"replay: a capacity of {pages:,} pages")
            run = _run_one_store(requests, min(pages, distinct), cache)
            if hosts > 1:
                run = _with_hosts(run, requests, hosts, min(pages, enough), cache)
            runs.append(replace(run, capacity_pages=pages))

    machine = console.machine(device)
    title = f"{len(requests):,} requests, pages of {console.size(page_bytes)}, on {machine}"
    if files.leaves_stdout_free:
        fleet_columns = (f"{hosts} hosts in a cluster", "unshared") if hosts > 1 else ()
        header = ("capacity in pages", "size", "hit rate", *fleet_columns, "put", "restore")
        rows = (
            (
                f"{run.capacity_pages:,}",
                console.size(run.capacity_pages * page_bytes),
                f"{run.hit_rate:.4f}",
                *(f"{r:.4f}" for r in (run.cluster_hit_rate, run.unshared_hit_rate) if hosts > 1),
                _speed(run.put_bytes, run.put_seconds),
                _speed(run.restored_bytes, run.restore_seconds),
            )
            for run in runs
        )
        console.print_table(title, header, rows)
    document = {
        "version": _core.VERSION,
        "machine": machine,
        "requests": len(requests),
        "hosts": hosts,
        "page_bytes": page_bytes,
        "runs": [asdict(run) | {"hit_rate": run.hit_rate} for run in runs],
    }
    files.write(json.dumps(document, indent=2) + "\n", lambda path: _plot(runs, title, path))
