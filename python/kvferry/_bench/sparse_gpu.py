"""The GPU tables of the `sparse` suite. Needs PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import _baselines
from .._errors import Error
from .._topk import topk
from .graphs import REPLAYS, GraphTimer
from .optional_peers import leaving_out_if_broken
from .results import Result, ShowProgress
from .sparse_caches import BLOCKS, LAYERS, Decode, OwnCache, RowCache, installed_peers
from .sparse_shapes import BLOCK_TOKENS, PERSISTENT_SHARE, REQUESTS, ROW_BYTES, TOKENS, K

_CORRELATION = 0.88
_WARM_STEPS = 8
# An engine writes the newest token's row on the GPU, and never fetches it.
_SELECTABLE = TOKENS - 1
# A model has an array for each layer. With one for all, the GPU would keep a layer's address
# translations for the next.
_HOST_ARRAYS = 2


def to_device(array: Any) -> Any:
    return torch.from_numpy(array).cuda()


class _Selections:
    """Rows that fill all slots, and for each replay the rows that then miss."""

    def __init__(self, requests: int, miss_share: float) -> None:
        count = round(miss_share * K)
        scores = torch.rand(len(LAYERS), requests, _SELECTABLE, device="cuda")
        drawn = scores.topk(2 * K + REPLAYS * count).indices.int()
        self.filling = drawn[..., :K], drawn[..., K : 2 * K]
        self.missing = [drawn[..., 2 * K + i * count :][..., :count] for i in range(REPLAYS)]
        self.places = torch.randperm(K, device="cuda")[:count]


def _peer_details(decode: Decode, measure: Callable[[RowCache], float]) -> dict[str, float]:
    """The best time of each peer."""
    times: dict[str, float] = {}
    for name, makers in installed_peers().items():
        with leaving_out_if_broken(name):
            times[f"{name} seconds"] = min(measure(make(decode)) for make in makers)
    return times


class SparseBench:
    def __init__(self) -> None:
        shape = (1 + max(REQUESTS) * BLOCKS, BLOCK_TOKENS, ROW_BYTES)
        self.truth = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        self.arrays = [
            torch.empty(shape, dtype=torch.uint8, pin_memory=True).copy_(self.truth)
            for _ in range(_HOST_ARRAYS)
        ]
        self.timer = GraphTimer()

    def _plain_gather(self, decode: Decode, missing: list[Any]) -> float:
        """The best time, over three block sizes, of a kernel that is given the rows' addresses."""
        bases = torch.tensor([array.data_ptr() for array in decode.host], device="cuda")
        lists = [bases[:, None, None] + decode.host_rows(each) * ROW_BYTES for each in missing]
        sources, count = torch.clone(lists[0]), lists[0][0].numel()
        room = self.truth.new_empty((len(LAYERS), count, ROW_BYTES))
        offsets = torch.arange(sources.numel(), device="cuda").view_as(sources) * ROW_BYTES
        destinations = room.data_ptr() + offsets

        def gather(threads: int, layer: int) -> None:
            addresses = (sources[layer].data_ptr(), destinations[layer].data_ptr())
            stream = torch.cuda.current_stream().cuda_stream
            _baselines.gather_rows(*addresses, count, ROW_BYTES, threads, stream)

        return min(
            self.timer.seconds(partial(gather, threads), LAYERS, lambda i: sources.copy_(lists[i]))
            for threads in (64, 256, 1024)
        )

    def _fetch(self, selections: _Selections, cache: RowCache) -> float:
        indices = cache.decode.indices
        for rows in selections.filling:
            indices.copy_(rows)
            for layer in LAYERS:
                cache.fetch(layer)

        def prepare(replay: int) -> None:
            indices[..., selections.places] = selections.missing[replay]

        seconds = self.timer.seconds(cache.fetch, LAYERS, prepare)
        cache.check(self.truth)
        return seconds

    def _between_kernels(self, cache: RowCache) -> float:
        """The time that repeating the last fetch adds between kernels that allow no overlap."""
        tiny = cache.decode.lengths.clone()

        def both(layer: int) -> None:
            tiny.neg_()
            cache.fetch(layer)

        return self.timer.seconds(both, LAYERS) - self.timer.seconds(lambda _: tiny.neg_(), LAYERS)

    def _fetches_of(self, name: str, decode: Decode) -> Iterator[Result]:
        cache = OwnCache(decode)
        no_miss = self._fetch(_Selections(decode.requests, 0), cache)
        in_between = self._between_kernels(cache)
        for share in (0.05, 0.2, 1):
            selections, cache = _Selections(decode.requests, share), OwnCache(decode)
            seconds = self._fetch(selections, cache)
            meant = sum(rows.numel() for rows in (*selections.filling, *selections.missing))
            if cache.hot.stats().misses != meant:
                raise Error("a fetch has not missed the rows that it was meant to")
            plain = self._plain_gather(decode, selections.missing)
            details: dict[str, float | str] = {
                "no miss seconds": no_miss,
                "no miss, between kernels seconds": in_between,
                "less that, over the baseline": (seconds - no_miss) / plain,
                **_peer_details(decode, partial(self._fetch, selections)),
            }
            size = selections.missing[0][0].numel() * ROW_BYTES
            yield Result(
                f"{name}, {share:.0%} misses", size, seconds, "plain gather", plain, details
            )

    def fetches(self, progress: ShowProgress) -> Iterator[Result]:
        most = max(REQUESTS)
        for name, arrays, requests, shuffled in [
            *((f"batch of {each}", self.arrays, each, True) for each in REQUESTS),
            (f"batch of {most}, blocks in order", self.arrays, most, False),
            (f"batch of {most}, blocks in order, one array", self.arrays[:1], most, False),
        ]:
            progress(f"sparse: {name}")
            yield from self._fetches_of(name, Decode(arrays, requests, shuffled))

    def _step(self, cache: RowCache, warmed: Callable[[], object] = int) -> float:
        """Times `kv.topk` and a fetch. Every cache gets the same scores."""
        decode, random = cache.decode, torch.Generator("cuda").manual_seed(0)
        shape = (3, len(LAYERS), decode.requests, TOKENS)
        persistent, drifting, scores = torch.randn(shape, device="cuda", generator=random)
        lengths = torch.full_like(decode.lengths, _SELECTABLE)

        def advance(_: int) -> None:
            noise = scores.normal_(generator=random)
            drifting.mul_(_CORRELATION).add_(noise, alpha=(1 - _CORRELATION**2) ** 0.5)
            torch.add(
                PERSISTENT_SHARE**0.5 * persistent,
                drifting,
                alpha=(1 - PERSISTENT_SHARE) ** 0.5,
                out=scores,
            )

        def select_and_fetch(layer: int) -> None:
            topk(scores[layer], K, lengths=lengths, out=decode.indices[layer])
            cache.fetch(layer)

        for number in range(_WARM_STEPS):
            advance(number)
            for layer in LAYERS:
                select_and_fetch(layer)
        warmed()
        seconds = self.timer.seconds(select_and_fetch, LAYERS, advance)
        cache.check(self.truth)
        return seconds

    def _steps_of(self, requests: int) -> Result:
        decode = Decode(self.arrays, requests, shuffled=True)
        cache, before = OwnCache(decode), list[int]()
        seconds = self._step(cache, lambda: before.append(cache.hot.stats().misses))
        misses = (cache.hot.stats().misses - before[0]) // (REPLAYS * len(LAYERS))
        details: dict[str, float | str] = {
            "% misses": 100 * misses / (requests * K),
            **_peer_details(decode, self._step),
        }
        return Result(f"batch of {requests}", misses * ROW_BYTES, seconds, details=details)

    def steps(self, progress: ShowProgress) -> Iterator[Result]:
        for requests in REQUESTS:
            progress(f"sparse: top-k and fetch, batch of {requests}")
            yield self._steps_of(requests)
