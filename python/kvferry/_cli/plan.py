"""kvferry plan"""

from .._copy import plan
from . import console
from .cluster import Move
from .rank import Rank


def show_plan(move: Move) -> None:
    sources = [Rank(geometry, None) for geometry in move.sources]
    sent = [0] * len(sources)
    rows = []
    largest = 0
    for geometry in move.destinations:
        result = plan([source.span for source in sources], Rank(geometry, None).span)
        largest = max(largest, result.plan_bytes)
        cells: dict[str, list[str]] = {}
        for line in str(result).splitlines():
            source, _, box = line.partition(": ")
            cells.setdefault(source, []).append(box)
        for index, share in enumerate(result.source_bytes):
            sent[index] += share
            if share:
                boxes = "\n".join(cells[f"source {index}"])
                rows.append(
                    (sources[index].geometry.name, geometry.name, console.size(share), boxes)
                )
    console.print_table(
        f"{move.name}, {move.tokens:,} tokens", ("from", "to", "size", "cells"), rows
    )
    out = console.plain()
    for rank, total in zip(sources, sent, strict=True):
        out.print(f"{rank.geometry.name} sends {console.size(total)}")
    out.print(f"The largest plan takes {console.size(largest)}.")
