"""The suites' common input (`BenchSetup`) and output (`Result`)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from .._cli.cluster import Scenario
from .._cli.layouts import parse_layout
from .._models import PRESETS

ShowProgress = Callable[[str], None]


@dataclass(frozen=True)
class BenchSetup:
    scenario: Scenario
    standard: bool
    """True if the user named no model or layout, so the suites run their standard cases."""
    device: str
    arena_bytes: int | None
    cache_sample: NDArray[np.uint16] | None = None
    """The bf16 values of a real cache."""

    @property
    def paths(self) -> tuple[str, ...]:
        return ("direct", "staged") if self.device == "cuda" else ("staged",)

    def scenarios(self, *usual: tuple[str, str, str]) -> list[Scenario]:
        if not self.standard:
            return [self.scenario]
        return [
            replace(
                self.scenario,
                model=PRESETS[model],
                prefill=parse_layout(prefill),
                decode=parse_layout(decode),
            )
            for model, prefill, decode in usual
        ]


@dataclass(frozen=True)
class Result:
    case: str
    bytes: int
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    details: dict[str, int | float | str] = field(default_factory=dict)
    """Extra columns. A name that ends in "bytes" or "seconds" gives the value's unit."""

    @property
    def time_ratio(self) -> float | None:
        return None if self.baseline_seconds is None else self.seconds / self.baseline_seconds


Table = tuple[str, list[Result]]
"""A title and its rows. A suite yields each table as soon as it is complete."""

Tables = dict[str, list[Result]]
