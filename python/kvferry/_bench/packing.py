"""The `packing` suite: what packing bf16 gains in puts, restores, the pool and over TCP."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _baselines
from .._cli import console
from .._cli.cluster import Cluster, RankWorker, require_host_memory
from .._cli.geometry import RankGeometry, Slab
from .._cli.processes import call_all
from .._errors import Error, InvalidArgument
from .._keys import page_keys
from .._store import Store
from .results import BenchSetup, Result, ShowProgress, Table
from .store import PAGE_TOKENS, await_pinned, timed_move
from .timing import noise_buffer

Values = NDArray[np.uint16]

_CASE = ("qwen3-4b", "tp1", "tp1")
_SAMPLE_VALUES = 1 << 23
_REQUESTS_IN_POOL = 2
_TRANSFERS = 7


def read_sample(path: Path) -> Values:
    """The first values of a file of raw bf16."""
    try:
        with path.open("rb") as file:
            data = file.read(2 * _SAMPLE_VALUES)
    except OSError as error:
        raise InvalidArgument(f"--cache-sample cannot be read: {error}") from None
    if not data or len(data) % 2:
        raise InvalidArgument(f"--cache-sample has {len(data)} B; expected raw bf16, 2 B a value")
    return np.frombuffer(data, "<u2")


def sample_contents(sample: Values | None) -> dict[str, Values]:
    random = np.random.default_rng(0)
    normal = random.standard_normal(_SAMPLE_VALUES, np.float32).view(np.uint32) >> 16
    contents = {
        "normal values": normal.astype(np.uint16),
        "random bits": random.integers(0, 1 << 16, _SAMPLE_VALUES, np.uint16),
    }
    return contents if sample is None else {"the sample": sample} | contents


class TiledRank(RankWorker):
    """A rank whose cache is a list of values, repeated. Its peer must have the same geometry."""

    def tile(self, values: Values) -> None:
        self._values = values

    def _expected_slabs(self) -> Iterator[tuple[Slab, NDArray[np.uint8]]]:
        period, slabs = self._values.nbytes, self.geometry.slabs
        repeats = max(slab.size for slab in slabs) // period + 2
        repeated = np.tile(self._values, repeats).view(np.uint8)
        for slab in slabs:
            yield slab, repeated[slab.offset % period :][: slab.size]

    def check(self) -> None:
        """Looks only at the blocks that the request fills."""
        geometry = self.geometry
        whole_blocks = geometry.tokens // (geometry.block_tokens * geometry.layout.context)
        for slab, expected in self._expected_slabs():
            plane = slab.sections[0].plane
            if plane.state or plane.window:
                continue
            actual = np.empty_like(expected)
            self.buffer.read(slab.offset, actual)
            differs = (actual != expected).reshape(slab.blocks, -1)[:, : slab.sections[0].stop]
            if differs[geometry.table(plane)[:whole_blocks]].any():
                raise Error(f"plane '{plane.name}' has wrong bytes in layer {slab.layer}")


class StoreMoves:
    """Times a put and a restore of one rank's request."""

    def __init__(self, geometry: RankGeometry, device: str) -> None:
        self._geometry, self._device = geometry, device
        self._source, self._target = TiledRank(geometry, device), TiledRank(geometry, device)
        self._size = self._source.span.bytes
        self._host = noise_buffer(self._size, "pinned" if device == "cuda" else "cpu")
        self._own = noise_buffer(self._size, device)

    def fill(self, values: Values) -> None:
        for rank in (self._source, self._target):
            rank.tile(values)
        self._source.fill()

    def results(self, name: str, page_tokens: int = PAGE_TOKENS, **options: Any) -> list[Result]:
        """Measures in a full store that has these options."""
        source, target, size, device = (
            self._source.span,
            self._target.span,
            self._size,
            self._device,
        )
        ids = np.arange(self._geometry.tokens)
        keys = [page_keys(ids, page_tokens, salt=str(request)) for request in range(64)]
        self._target.clear()
        with Store(
            page_tokens=page_tokens,
            host_bytes=_REQUESTS_IN_POOL * self._geometry.size,
            gpu=0 if device == "cuda" else None,
            **options,
        ) as store:
            for _ in range(2 * _REQUESTS_IN_POOL):
                store.put(source, keys.pop()).wait()
            await_pinned(store, device)
            held = store.stats.pages * size / len(keys[0]) / store.stats.host_bytes_in_use
            plain = partial(_baselines.plain_copy, self._host, self._own, size)
            put = timed_move(f"{name}, put", lambda: store.put(source, keys.pop()), plain, device)
            store.put(source, keys[0]).wait()
            with store.lookup(target._cache.spec, keys[0]) as hit:
                plain = partial(_baselines.plain_copy, self._own, self._host, size)
                start = partial(store.restore, hit, target)
                restore = timed_move(f"{name}, restore", start, plain, device)
        self._target.check()
        for result in (put, restore):
            result.details["tokens held, over unpacked"] = held
        return [put, restore]


def _over_tcp(geometry: RankGeometry, device: str, contents: dict[str, Values]) -> Iterator[Result]:
    with Cluster([geometry], [geometry], device, TiledRank) as cluster:
        for name, values in contents.items():
            call_all(cluster.prefill + cluster.decode, "tile", values)
            cluster.fill()
            seconds = {}
            for pack in (False, True):
                cluster.open(path="staged", transport="tcp", pack=pack)
                cluster.clear()
                transfers = [cluster.transfer()[0] for _ in range(_TRANSFERS + 1)][1:]
                cluster.check()
                seconds[pack] = median(time for time, _ in transfers)
            stats = transfers[-1][1]
            share = stats.packed_bytes / stats.bytes
            case = f"{name}, {'GPU' if device == 'cuda' else 'host'} memory"
            yield Result(
                case,
                stats.bytes,
                seconds[True],
                "not packed",
                seconds[False],
                {"share packed": share},
            )


def packing_tables(setup: BenchSetup, progress: ShowProgress) -> Iterator[Table]:
    if setup.scenario.tokens % PAGE_TOKENS:
        console.note(f"packing: left out; it needs --tokens to be a multiple of {PAGE_TOKENS}")
        return
    geometry = setup.scenarios(_CASE)[0].sources[0]
    require_host_memory([geometry] * (_REQUESTS_IN_POOL + 4), setup.device)
    contents = sample_contents(setup.cache_sample)
    moves = StoreMoves(geometry, setup.device)
    in_store: list[Result] = []
    for name, values in contents.items():
        moves.fill(values)
        for pack, way in ((True, "packed"), (False, "not packed")):
            progress(f"packing: {name}, {way}")
            in_store += moves.results(f"{name}, {way}", pack=pack)
    del moves
    yield "packing in the store", in_store
    over_tcp: list[Result] = []
    for device in dict.fromkeys((setup.device, "cpu")):
        progress("packing: over TCP")
        over_tcp += _over_tcp(geometry, device, contents)
    yield "packing over TCP", over_tcp
