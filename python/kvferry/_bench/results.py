"""What the suites are given, and what they give back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .._cli.cluster import Scenario
from .._cli.layouts import parse_layout
from .._models import PRESETS

ShowProgress = Callable[[str], None]


@dataclass(frozen=True)
class BenchSetup:
    scenario: Scenario
    standard: bool
    """No model or layout was asked for, so the suites run their usual cases."""
    device: str
    arena_bytes: int | None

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
    """A name that ends in "bytes" or "seconds" gives its unit."""

    @property
    def time_ratio(self) -> float | None:
        return None if self.baseline_seconds is None else self.seconds / self.baseline_seconds


Tables = dict[str, list[Result]]
