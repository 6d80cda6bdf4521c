"""Collects the rounds' measurements, and compares the answers with a plain engine's."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from .client import Answer
from .engine import KVFERRY, NO_CONNECTOR
from .workloads import Measurement

LOGPROB_TOLERANCE = 0.25
"""Above what 16-bit rounding gives when the same prompt is computed in other batches."""


def logprob_difference(answer: Answer, reference: Answer) -> float:
    """The most by which the two are known to differ on a candidate for the first token.

    A candidate that one of them does not list is at most as likely as the last that it lists.
    """
    ours, theirs = answer.first_logprobs, reference.first_logprobs
    if not ours or not theirs:
        return float("inf") if ours or theirs else 0.0
    return max(
        logprob - other.get(token, min(other.values()))
        for one, other in ((ours, theirs), (theirs, ours))
        for token, logprob in one.items()
    )


@dataclass(frozen=True)
class Cell:
    seconds: list[float]
    cached_share: float
    """The share of the prompts' tokens that the engine did not compute."""
    logprob_difference: float

    @property
    def median(self) -> float:
        return median(self.seconds)


Table = dict[str, dict[str, Cell]]
"""Cells by case, and then by connector."""


def over_best_peer(row: dict[str, Cell]) -> float | None:
    peers = [cell.median for name, cell in row.items() if name not in (KVFERRY, NO_CONNECTOR)]
    return row[KVFERRY].median / min(peers) if peers and KVFERRY in row else None


class Scoreboard:
    def __init__(self) -> None:
        self._cases: dict[str, dict[str, list[Measurement]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add(self, connector: str, measurement: Measurement) -> None:
        self._cases[measurement.case][connector].append(measurement)

    def table(self, connectors: list[str]) -> Table:
        return {
            case: {name: _cell(row[name], row[NO_CONNECTOR]) for name in connectors if name in row}
            for case, row in self._cases.items()
        }


def _cell(measurements: list[Measurement], references: list[Measurement]) -> Cell:
    answers = [answer for each in measurements for answer in each.answers]
    expected = [answer for each in references for answer in each.answers]
    return Cell(
        [each.seconds for each in measurements],
        sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers),
        max(map(logprob_difference, answers, expected), default=0.0),
    )
