"""Measures how much copies from the host slow down matrix products. Needs PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter

import torch

from .._policy import CopyPolicy
from .fragments import Fragments
from .results import Result

_SHAPES = {"prefill": (4096, 8192, 8192), "decode": (64, 28672, 8192)}
_COPIES = 16


def _products_while(product: Callable[[], object], busy: Callable[[], bool]) -> tuple[float, float]:
    """Runs products while `busy()`. Returns the time per product and the elapsed time.

    Some products are always queued on the GPU, as in a real model.
    """
    start, count = perf_counter(), 0
    previous = torch.cuda.current_stream().record_event()
    while busy():
        for _ in range(4):
            product()
        count += 4
        latest = torch.cuda.current_stream().record_event()
        previous.synchronize()
        previous = latest
    elapsed = perf_counter() - start
    previous.synchronize()
    return (perf_counter() - start) / max(count, 1), elapsed


def _alone(product: Callable[[], object]) -> float:
    stop = perf_counter() + 0.08
    return _products_while(product, lambda: perf_counter() < stop)[0]


def _with_copies(
    product: Callable[[], object], fragments: Fragments, policy: CopyPolicy
) -> tuple[float, float, float]:
    """Returns a product's time alone, its time during copies, and the time of one copy."""
    alone = _alone(product)
    copies = torch.cuda.ExternalStream(fragments.memory.stream)
    start = perf_counter()
    for _ in range(_COPIES):
        fragments.copy(policy)
    enqueueing = perf_counter() - start
    each, elapsed = _products_while(product, lambda: not copies.query())
    return alone, each, (enqueueing + elapsed) / _COPIES


def interference_results(fragments: Fragments) -> Iterator[Result]:
    policies = {"DMA": CopyPolicy(method="dma")}
    for sms in (2, 4, 8, 16, torch.cuda.get_device_properties(0).multi_processor_count):
        policies[f"kernel on {sms} SMs"] = CopyPolicy(method="kernel", max_sms=sms)
    for phase, (m, n, k) in _SHAPES.items():
        a, b = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        product = partial(torch.mm, a, b.T, out=a @ b.T)
        _alone(product)
        for name, policy in policies.items():
            rounds = [_with_copies(product, fragments, policy) for _ in range(3)]
            alone, each, copy = map(median, zip(*rounds, strict=True))
            moved = fragments.count * fragments.size
            details: dict[str, int | float | str] = {
                "copy GB/s": moved / copy / 1e9,
                "ms lost for each GB": (1 - alone / each) * copy / moved * 1e12,
            }
            yield Result(f"{phase}, {name}", a.nbytes + b.nbytes, each, "alone", alone, details)
