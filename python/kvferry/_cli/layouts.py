"""Parses parallel layouts such as "dep2", "tp4,pp2" and "tep2,hnd,block64"."""

import re
from dataclasses import dataclass
from itertools import product

from .._errors import InvalidArgument

MAX_RANKS = 256
_FIELDS = {
    "tp": "tensor",
    "tep": "tensor",
    "pp": "pipeline",
    "cp": "context",
    "dp": "data",
    "dep": "data",
    "block": "block_tokens",
}
_HELP = "tpN, tepN, dpN, depN, ppN, cpN, blockN, nhd or hnd, with commas between"


@dataclass(frozen=True)
class RankPosition:
    """A rank's coordinates in a parallel layout."""

    stage: int
    context: int
    tensor: int


@dataclass(frozen=True)
class ParallelLayout:
    text: str
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    data: int = 1
    block_tokens: int | None = None
    head_major: bool = False

    @property
    def positions(self) -> list[RankPosition]:
        """The ranks that hold a request. With data parallelism, only one group holds it."""
        sizes = (self.pipeline, self.context, self.tensor)
        return [RankPosition(*position) for position in product(*map(range, sizes))]


def parse_layout(text: str) -> ParallelLayout:
    sizes: dict[str, int] = {}
    orders: set[str] = set()
    for word in re.split(r"\s*,\s*|\s+", text.strip().lower()):
        match = re.fullmatch(r"([a-z]+)([1-9][0-9]{0,5})", word)
        if word in ("nhd", "hnd"):
            orders.add(word)
        elif match is None or match[1] not in _FIELDS:
            raise InvalidArgument(f"layout '{text}' has '{word}'; expected {_HELP}")
        elif _FIELDS[match[1]] in sizes:
            raise InvalidArgument(f"layout '{text}' states one size twice, at '{word}'")
        else:
            sizes[_FIELDS[match[1]]] = int(match[2])
    if len(orders) > 1:
        raise InvalidArgument(f"layout '{text}' has both nhd and hnd; expected one")
    layout = ParallelLayout(text, **sizes, head_major="hnd" in orders)
    ranks = layout.tensor * layout.pipeline * layout.context
    if ranks > MAX_RANKS:
        raise InvalidArgument(f"layout '{text}' has {ranks} ranks; the limit is {MAX_RANKS}")
    return layout
