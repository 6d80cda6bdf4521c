"""The `store` suite: puts, restores, time to the first layer, lookups, and reads from disk."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from .. import _baselines, _core
from .._cache import Cache, Plane
from .._cli import console
from .._cli.cluster import Scenario, require_host_memory
from .._cli.processes import RemoteObject, stop_all
from .._cli.rank import SyntheticRank
from .._errors import Error
from .._handle import Handle
from .._keys import page_keys
from .._store import Store, store_options
from .local import elected_sources
from .results import BenchSetup, Result, ShowProgress, Table, Tables
from .store_index import index_results
from .timing import TimedCall, medians, noise_buffer, wall_seconds

PAGE_TOKENS = 256
_CASES = (
    ("minimax-m3", "tp2", "tp4"),
    ("llama-3-70b", "tp4", "tp8"),
    ("deepseek-v3.2", "tp2", "tp4"),
)
_IN_A_ROW = 8
_LOOKUP_PAGES = 512
_INDEXED_PAGES = 1 << 20


class ServerProcess:
    """A store server, to be run as a `RemoteObject`."""

    def start(self, address: str, host_bytes: int) -> None:
        self._native = _core.StoreServer(
            os.fsencode(address), store_options(PAGE_TOKENS, host_bytes)
        )


class StoreWorkload:
    """The ranks that put a request, and two ranks of different layouts that restore it."""

    def __init__(self, scenario: Scenario, device: str) -> None:
        geometries = elected_sources(scenario)
        require_host_memory([*geometries * 6, *[scenario.destinations[0]] * 2], device)
        self.scenario, self.device = scenario, device
        self.sources = [SyntheticRank(geometry, device) for geometry in geometries]
        for source in self.sources:
            source.fill()
        self.targets = {
            scenario.prefill.text: SyntheticRank(geometries[0], device),
            scenario.decode.text: SyntheticRank(scenario.destinations[0], device),
        }
        sizes = [rank.span.bytes for rank in (*self.sources, *self.targets.values())]
        self._host = noise_buffer(max(sizes), "pinned" if device == "cuda" else "cpu")
        self._own = noise_buffer(max(sizes), device)
        # Allow for parts that are not full, and for their rounding.
        self.request_bytes = (
            scenario.tokens // PAGE_TOKENS * 4096 * len(self.sources)
            + sum(geometry.size for geometry in geometries) * geometries[0].layout.context
        )
        self._salts = count()

    def plain_copy(self, size: int, put: bool) -> TimedCall:
        ends = (self._host, self._own) if put else (self._own, self._host)
        return partial(_baselines.plain_copy, *ends, size)

    def fresh_keys(self) -> list[bytes]:
        return page_keys(np.arange(self.scenario.tokens), PAGE_TOKENS, salt=str(next(self._salts)))

    def put(self, store: Store) -> list[bytes]:
        keys = self.fresh_keys()
        for source in self.sources:
            store.put(source.span, keys).wait()
        return keys

    def gpu(self) -> int | None:
        return 0 if self.device == "cuda" else None


def _warm_up(store: Store, request: StoreWorkload) -> None:
    """Puts requests until the whole pool has been written, and waits until it is pinned."""
    while not store.stats.evicted_pages:
        request.put(store)
    await_pinned(store, request.device)


def await_pinned(store: Store, device: str) -> None:
    deadline = time.monotonic() + 60
    while device == "cuda" and time.monotonic() < deadline:
        if store.stats.pinned_bytes == store.stats.host_bytes:
            break
        time.sleep(0.01)


def timed_move(name: str, start: Callable[[], Handle], plain: TimedCall, device: str) -> Result:
    """Times one call, from an idle device until its wait returns, and calls back to back."""

    def in_a_row() -> None:
        for handle in [start() for _ in range(_IN_A_ROW)]:
            handle.wait()

    seconds, baseline = medians(wall_seconds, [lambda: start().wait(), plain], device)
    works = (in_a_row, lambda: [plain() for _ in range(_IN_A_ROW)])
    rounds = [[wall_seconds(work, device) for work in works] for _ in range(3)]
    own, plains = map(median, zip(*rounds, strict=True))
    handle = start()
    handle.wait()
    stats = handle.stats
    details: dict[str, int | float | str] = {"speed ratio back to back": plains / own}
    if device == "cuda":
        details |= {"method": stats.method, "SMs": stats.sms}
    return Result(name, stats.bytes, seconds, "plain copy", baseline, details)


def _puts(store: Store, request: StoreWorkload, name: str) -> Result:
    span = request.sources[0].span
    keys = [request.fresh_keys() for _ in range(50)]
    before = store.stats.put_bytes
    plain = request.plain_copy(span.bytes, put=True)
    result = timed_move(name, lambda: store.put(span, keys.pop()), plain, request.device)
    if store.stats.put_bytes - before != (50 - len(keys)) * span.bytes:
        raise Error("some puts did not store all of their span")
    return result


def _restores(
    store: Store, request: StoreWorkload, target: SyntheticRank, name: str
) -> tuple[Result, Result]:
    span, spec = target.span, target.span._cache.spec
    layers = sorted({layer for plane in spec.planes for layer in plane.layers})
    target.clear()
    with store.lookup(spec, request.put(store)) as hit:

        def first_layer() -> float:
            start = time.perf_counter()
            handle = store.restore(hit, span)
            while not (handle.layer_done(layers[0]) or handle.done()):
                pass
            seconds = time.perf_counter() - start
            handle.wait()
            return seconds

        plain = request.plain_copy(span.bytes, put=False)
        whole = timed_move(name, partial(store.restore, hit, span), plain, request.device)
        first = median(first_layer() for _ in range(9))
    target.check()
    allowed = 2 * (whole.baseline_seconds or 0) / len(layers) + 200e-6
    return whole, Result(name, span.bytes // len(layers), first, "2 layers + 200 µs", allowed)


def _open(stack: ExitStack, request: StoreWorkload, served: bool) -> Store:
    size = 4 * request.request_bytes
    if not served:
        return stack.enter_context(
            Store(page_tokens=PAGE_TOKENS, host_bytes=size, gpu=request.gpu())
        )
    address = f"{stack.enter_context(TemporaryDirectory())}/socket"
    server = RemoteObject("the server", ServerProcess)
    stack.callback(stop_all, [server], timeout=5)
    server.call("start", address, size)
    return stack.enter_context(closing(Store.connect(address, gpu=request.gpu())))


def _lookups() -> Iterator[Result]:
    tokens, requests = _LOOKUP_PAGES * 16, _INDEXED_PAGES // _LOOKUP_PAGES
    plane = Plane("k", [np.ones((tokens, 16), np.uint8)], axes="block dim", replicated=True)
    cache = Cache([plane], model="lookup")
    span, ids = cache.span(np.arange(tokens), tokens), np.arange(tokens)
    with Store(page_tokens=16, host_bytes=_INDEXED_PAGES * 256) as store:
        for request in range(requests):
            store.put(span, page_keys(ids, 16, salt=str(request))).wait()
        times = []
        for request in np.random.default_rng(0).permutation(requests)[:301]:
            keys = page_keys(ids, 16, salt=str(request))
            start = time.perf_counter()
            hit = store.lookup(cache.spec, keys)
            middle = time.perf_counter()
            hit.release()
            times.append((middle - start, time.perf_counter() - middle))
            if hit.tokens != tokens:
                raise Error(f"a lookup found {hit.tokens} tokens of {tokens}")
        seconds, release = map(median, zip(*times, strict=True))
        name = f"{_LOOKUP_PAGES} pages among {store.stats.pages:,}"
        yield Result(name, span.bytes, seconds, details={"release seconds": release})


def _drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _from_disk(request: StoreWorkload) -> Result:
    name, target = next(iter(request.targets.items()))
    span, source = target.span, request.sources[0].span
    memory = np.random.default_rng(0).integers(0, 1 << 63, -(-span.bytes // 8))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "plain").write_bytes(memory.data)
        store = stack.enter_context(
            Store(
                page_tokens=PAGE_TOKENS,
                host_bytes=request.request_bytes // len(request.sources),
                disk_path=folder / "store",
                disk_bytes=8 * request.request_bytes,
                gpu=request.gpu(),
            )
        )
        # The pool holds fewer than two requests, so each is fully evicted before its next restore.
        turns = [request.fresh_keys() for _ in range(3)]
        for keys in turns:
            store.put(source, keys).wait()
            store.flush()

        def restore() -> None:
            turns.append(turns.pop(0))
            with store.lookup(span._cache.spec, turns[-1]) as hit:
                store.restore(hit, span).wait()

        def read() -> None:
            with (folder / "plain").open("rb", buffering=0) as file:
                view = memory.data.cast("B")
                for start in range(0, len(view), 8 << 20):
                    file.readinto(view[start : start + (8 << 20)])

        def cold(work: TimedCall) -> float:
            _drop_page_cache(folder)
            return wall_seconds(work, request.device)

        target.clear()
        rounds = [(cold(restore), cold(read)) for _ in range(3)]
        promoted = store.stats.promoted_bytes // len(rounds)
    target.check()
    seconds, baseline = map(median, zip(*rounds, strict=True))
    case = f"{request.scenario.model.name} {name}, lookup and restore"
    return Result(case, span.bytes, seconds, "plain read", baseline, {"read bytes": promoted})


def store_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.scenario.tokens % PAGE_TOKENS:
        console.note(f"store: left out; it needs --tokens to be a multiple of {PAGE_TOKENS}")
        return
    tables: Tables = {"store": [], "store first layer": [], "store from disk": []}
    for scenario in setup.scenarios(*_CASES):
        progress(f"store: {scenario.name}")
        request = StoreWorkload(scenario, setup.device)
        for served in (False, True):
            with ExitStack() as stack:
                store = _open(stack, request, served)
                _warm_up(store, request)
                name = f"{scenario.model.name}, {'served' if served else 'embedded'}"
                tables["store"].append(
                    _puts(store, request, f"{name}, put {scenario.prefill.text}")
                )
                for layout, target in request.targets.items():
                    whole, first = _restores(store, request, target, f"{name}, restore {layout}")
                    tables["store"].append(whole)
                    tables["store first layer"].append(first)
        if not tables["store from disk"]:
            progress("store: from disk")
            tables["store from disk"].append(_from_disk(request))
        del request
    yield from tables.items()
    progress("store: lookups")
    yield "store lookup", list(_lookups())
    yield "store index", list(index_results(progress)) if setup.standard else []
