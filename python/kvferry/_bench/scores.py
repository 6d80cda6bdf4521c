"""Score distributions for the top-k benchmarks. Each fills a [..., width] tensor in place."""

import math
from collections.abc import Callable
from typing import Any

import torch

Fill = Callable[[Any], Any]


def _positions(scores: Any) -> Any:
    return torch.arange(scores.shape[-1], device=scores.device, dtype=torch.float32)


def normal(scores: Any) -> Any:
    return scores.normal_()


def indexer(scores: Any) -> Any:
    """Scores that resemble a real indexer's.

    They are mostly negative, have a heavy upper tail, are correlated between neighbours, and are
    high at the first and the most recent tokens.
    """
    at, shape = _positions(scores), (*scores.shape[:-1], 1)
    scores.normal_()
    scores.add_(scores.roll(1, -1), alpha=0.6).add_(scores.roll(2, -1), alpha=0.3)
    scores.add_(torch.empty_like(scores).exponential_()).sub_(1)
    scores.add_(4 * torch.exp((at - len(at)) / 256) + 10 * (at < 4)).div_(1.6)
    deviation, mean = scores.new_empty(shape).uniform_(1.3, 2.6), scores.new_empty(shape)
    return scores.mul_(deviation).add_(mean.uniform_(-4.5, -0.5))


def _mostly(filler: float, others: int) -> Fill:
    def fill(scores: Any) -> Any:
        rare = torch.rand_like(scores) < others / scores.shape[-1]
        return scores.uniform_(1, 2).masked_fill_(~rare, filler)

    return fill


def _one_infinity(scores: Any) -> Any:
    scores.normal_()[..., scores.shape[-1] // 4] = math.inf
    return scores


HARD_CASES: dict[str, Fill] = {
    "uniform": lambda scores: scores.uniform_(),
    "in [1, 1.245)": lambda scores: scores.uniform_(1, 1.245),
    "in [1, 1.001)": lambda scores: scores.uniform_(1, 1.001),
    "normal times 1e6": lambda scores: scores.normal_().mul_(1e6),
    "normal times 1e-10": lambda scores: scores.normal_().mul_(1e-10),
    "normal times 1e-40": lambda scores: scores.normal_().mul_(1e-20).mul_(1e-20),
    "ascending": lambda scores: scores.copy_(_positions(scores)),
    "descending": lambda scores: scores.copy_(-_positions(scores)),
    "period 7": lambda scores: scores.copy_(_positions(scores) % 7),
    "period 1,024": lambda scores: scores.copy_(_positions(scores) % 1024),
    "100 positive, the rest zero": _mostly(0, 100),
    "mostly NaN": _mostly(math.nan, 100),
    "one +inf": _one_infinity,
}
