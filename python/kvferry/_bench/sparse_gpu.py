"""The GPU tables of the `sparse` suite. Needs PyTorch."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from .. import _baselines
from .._errors import Error
from .._hot_cache import HotCache
from .._topk import topk
from .graphs import REPLAYS, GraphTimer
from .results import Result, ShowProgress
from .sparse_shapes import BLOCK_TOKENS, PERSISTENT_SHARE, ROW_BYTES, SLOTS, TOKENS, K, latents

_REQUESTS = (1, 8, 64)
_LAYERS = range(16)
_BLOCKS = TOKENS // BLOCK_TOKENS
_CORRELATION = 0.88
_WARM_STEPS = 8


def to_device(array: Any) -> Any:
    return torch.from_numpy(array).cuda()


class _Decode:
    """A batch of requests in a hot cache. Each layer has its own table into one host array."""

    def __init__(self, host: Any, requests: int, shuffled: bool) -> None:
        self.requests = requests
        order = torch.randperm if shuffled else torch.arange
        ids = torch.stack([order(len(host), device="cuda") for _ in _LAYERS])
        self.table = ids[:, : requests * _BLOCKS].view(-1, requests, _BLOCKS).int()
        self.lengths = self.table.new_full((requests,), TOKENS)
        shape = (len(_LAYERS), requests * SLOTS // BLOCK_TOKENS, BLOCK_TOKENS, ROW_BYTES)
        self.slots = torch.zeros(shape, dtype=torch.uint8, device="cuda")
        layers = latents([host] * len(_LAYERS))
        self.hot = HotCache(layers, latents(list(self.slots)), slots=SLOTS, k=K)
        self.indices, self.out = self.table.new_zeros((2, len(_LAYERS), requests, K))

    def fetch(self, layer: int) -> None:
        batch = {"lengths": self.lengths, "block_table": self.table[layer]}
        self.hot.fetch(layer, self.indices[layer], out=self.out[layer], **batch)

    def host_rows(self, indices: Any) -> Any:
        """Maps indices of shape [layers, requests, k], from layer 0 on, to host rows."""
        table = self.table[: len(indices)].long()
        return (
            table.gather(-1, indices.long() // BLOCK_TOKENS) * BLOCK_TOKENS + indices % BLOCK_TOKENS
        )

    def check(self, truth: Any) -> None:
        for slots, out, rows in zip(
            self.slots, self.out, self.host_rows(self.indices), strict=True
        ):
            if not torch.equal(slots.view(-1, ROW_BYTES)[out], truth.view(-1, ROW_BYTES)[rows]):
                raise Error("a fetch has given wrong bytes")


class _TorchCache:
    """The baseline: one layer of an LRU cache in plain PyTorch, which gathers on the CPU."""

    def __init__(self, decode: _Decode, host: Any) -> None:
        self.decode, self.host = decode, host.view(-1, ROW_BYTES)
        self.slot_of = decode.table.new_full((decode.requests, TOKENS + 1), -1, dtype=torch.int64)
        self.row_of = self.slot_of.new_full((decode.requests, SLOTS), TOKENS)
        self.used = torch.zeros_like(self.row_of)
        self.slots = host.new_zeros((decode.requests, SLOTS, ROW_BYTES), device="cuda")
        self.staged = torch.empty(
            (decode.requests * K, ROW_BYTES), dtype=host.dtype, pin_memory=True
        )
        self.clock = 0

    def step(self, scores: Any) -> Any:
        self.clock += 1
        indices = scores.topk(K, sorted=False).indices
        slots = self.slot_of.gather(1, indices)
        missing = slots < 0
        self.used.scatter_reduce_(1, slots.clamp(min=0), ~missing * self.clock, "amax")
        oldest = self.used.topk(K, largest=False).indices
        slots = torch.where(missing, oldest.gather(1, (missing.cumsum(1) - 1).clamp(min=0)), slots)
        where = missing.nonzero(as_tuple=True)
        taken = (where[0], slots[where])
        self.slot_of[where[0], self.row_of[taken]] = -1
        self.slot_of.scatter_(1, indices, slots)
        self.row_of.scatter_(1, slots, indices)
        self.used.scatter_(1, slots, self.clock)
        rows = self.decode.host_rows(indices[None])[0][where].cpu()
        staged = torch.index_select(self.host, 0, rows, out=self.staged[: len(rows)])
        self.slots[taken] = staged.cuda(non_blocking=True)
        return slots


class SparseBench:
    def __init__(self) -> None:
        shape = (max(_REQUESTS) * _BLOCKS, BLOCK_TOKENS, ROW_BYTES)
        self.truth = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        self.host = torch.empty(shape, dtype=torch.uint8, pin_memory=True).copy_(self.truth)
        self.timer = GraphTimer()

    def _plain_gather(self, decode: _Decode, missing: list[Any]) -> float:
        """The best time, over three block sizes, of a kernel that is given the rows' addresses."""
        lists = [self.host.data_ptr() + decode.host_rows(each) * ROW_BYTES for each in missing]
        sources, count = torch.clone(lists[0]), lists[0][0].numel()
        room = decode.slots.new_empty((len(_LAYERS), count, ROW_BYTES))
        offsets = torch.arange(sources.numel(), device="cuda").view_as(sources) * ROW_BYTES
        destinations = room.data_ptr() + offsets

        def gather(threads: int, layer: int) -> None:
            addresses = (sources[layer].data_ptr(), destinations[layer].data_ptr())
            stream = torch.cuda.current_stream().cuda_stream
            _baselines.gather_rows(*addresses, count, ROW_BYTES, threads, stream)

        return min(
            self.timer.seconds(partial(gather, threads), _LAYERS, lambda i: sources.copy_(lists[i]))
            for threads in (64, 256, 1024)
        )

    def _fetch(self, decode: _Decode, share: float) -> tuple[float, list[Any]]:
        """Times a fetch in which `share` of the rows miss. Also returns each replay's misses."""
        count = round(share * K)
        scores = torch.rand(len(_LAYERS), decode.requests, TOKENS, device="cuda")
        drawn = scores.topk(2 * K + REPLAYS * count).indices.int()
        decode.hot.invalidate(torch.arange(decode.requests, device="cuda"))
        for first in (0, K):  # Fill all slots, so that each miss evicts a row.
            decode.indices.copy_(drawn[..., first : first + K])
            for layer in _LAYERS:
                decode.fetch(layer)
        missing = [drawn[..., 2 * K + i * count :][..., :count] for i in range(REPLAYS)]
        places, before = torch.randperm(K, device="cuda")[:count], decode.hot.stats().misses

        def prepare(replay: int) -> None:
            decode.indices[..., places] = missing[replay]

        seconds = self.timer.seconds(decode.fetch, _LAYERS, prepare)
        decode.check(self.truth)
        if decode.hot.stats().misses - before != sum(each.numel() for each in missing):
            raise Error("a fetch has not missed the rows that it was meant to")
        return seconds, missing

    def _between_kernels(self, decode: _Decode) -> float:
        """The time that repeating the last fetch adds between kernels that allow no overlap."""
        tiny = decode.lengths.clone()

        def both(layer: int) -> None:
            tiny.neg_()
            decode.fetch(layer)

        return self.timer.seconds(both, _LAYERS) - self.timer.seconds(
            lambda _: tiny.neg_(), _LAYERS
        )

    def fetches(self, progress: ShowProgress) -> Iterator[Result]:
        for requests, shuffled in [*((each, True) for each in _REQUESTS), (_REQUESTS[-1], False)]:
            name = f"{requests} requests" + ("" if shuffled else ", blocks in order")
            progress(f"sparse: {name}")
            decode = _Decode(self.host, requests, shuffled)
            no_miss, _ = self._fetch(decode, 0)
            in_between = self._between_kernels(decode)
            for share in (0.05, 0.2, 1):
                seconds, missing = self._fetch(decode, share)
                plain = self._plain_gather(decode, missing)
                details: dict[str, int | float | str] = {
                    "no miss seconds": no_miss,
                    "no miss, between kernels seconds": in_between,
                    "less that, over the baseline": (seconds - no_miss) / plain,
                }
                size = missing[0][0].numel() * ROW_BYTES
                case = f"{name}, {share:.0%} misses"
                yield Result(case, size, seconds, "plain gather", plain, details)

    def _step(self, requests: int) -> Result:
        decode = _Decode(self.host, requests, shuffled=True)
        persistent, drifting, scores = torch.randn(3, len(_LAYERS), requests, TOKENS, device="cuda")
        peer, peer_times = _TorchCache(decode, self.host), []

        def advance(_: int) -> None:
            drifting.mul_(_CORRELATION).add_(scores.normal_(), alpha=(1 - _CORRELATION**2) ** 0.5)
            torch.add(
                PERSISTENT_SHARE**0.5 * persistent,
                drifting,
                alpha=(1 - PERSISTENT_SHARE) ** 0.5,
                out=scores,
            )
            torch.cuda.synchronize()
            start = time.perf_counter()
            peer.step(scores[0])
            torch.cuda.synchronize()
            peer_times.append(time.perf_counter() - start)

        def select_and_fetch(layer: int) -> None:
            topk(scores[layer], K, lengths=decode.lengths, out=decode.indices[layer])
            decode.fetch(layer)

        for number in range(_WARM_STEPS):
            advance(number)
            for layer in _LAYERS:
                select_and_fetch(layer)
        before = decode.hot.stats().misses
        seconds = self.timer.seconds(select_and_fetch, _LAYERS, advance)
        decode.check(self.truth)
        misses = (decode.hot.stats().misses - before) // (REPLAYS * len(_LAYERS))
        details: dict[str, int | float | str] = {"% misses": 100 * misses / (requests * K)}
        theirs = median(peer_times[_WARM_STEPS:])
        return Result(
            f"{requests} requests", misses * ROW_BYTES, seconds, "PyTorch", theirs, details
        )

    def steps(self, progress: ShowProgress) -> Iterator[Result]:
        for requests in _REQUESTS:
            progress(f"sparse: top-k and fetch, {requests} requests")
            yield self._step(requests)
