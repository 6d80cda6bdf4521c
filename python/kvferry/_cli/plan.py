"""`kvferry plan`: shows which rank sends which cells to which rank."""

from .._copy import plan
from . import console
from .cluster import Scenario
from .rank import SyntheticRank


def show_plan(scenario: Scenario) -> None:
    sources = [SyntheticRank(geometry, None) for geometry in scenario.sources]
    sent = [0] * len(sources)
    rows = []
    largest = 0
    for geometry in scenario.destinations:
        result = plan([source.span for source in sources], SyntheticRank(geometry, None).span)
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
        f"{scenario.name}, {scenario.tokens:,} tokens", ("from", "to", "size", "cells"), rows
    )
    out = console.plain()
    for rank, total in zip(sources, sent, strict=True):
        out.print(f"{rank.geometry.name} sends {console.size(total)}")
    out.print(f"The largest plan takes {console.size(largest)}.")
