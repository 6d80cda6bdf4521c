"""Formats the serving benchmark's tables as text, JSON and a plot."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from ... import _core
from ..._cli import console
from .engine import Engine
from .scoreboard import Cell, Table, over_best_peer


def _connectors(table: Table) -> list[str]:
    return list(dict.fromkeys(name for row in table.values() for name in row))


def _text(cell: Cell | None) -> str:
    if cell is None:
        return ""
    low, middle, high = (1e3 * s for s in (min(cell.seconds), cell.median, max(cell.seconds)))
    return f"{middle:,.1f} ({low:,.1f} to {high:,.1f}) {cell.cached_share:4.0%}"


def print_table(title: str, table: Table) -> None:
    names = _connectors(table)
    rows = []
    for case, row in table.items():
        ratio = over_best_peer(row)
        difference = max(cell.logprob_difference for cell in row.values())
        cells = [_text(row.get(name)) for name in names]
        rows.append([case, *cells, "" if ratio is None else f"{ratio:.2f}", f"{difference:.3f}"])
    console.print_table(
        f"{title}: the median and range in ms, and the share of prompt tokens that were cached",
        ["case", *names, "kvferry over best peer", "logprobs differ by"],
        rows,
    )


def to_json(tables: dict[str, Table], engine: Engine, machine: str) -> str:
    document = {
        "version": _core.VERSION,
        engine.package: version(engine.package),
        "machine": machine,
        "tables": {
            title: {
                case: {name: asdict(cell) for name, cell in row.items()}
                for case, row in table.items()
            }
            for title, table in tables.items()
        },
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def plot(tables: dict[str, Table], engine: Engine, machine: str, path: Path) -> None:
    """One panel for each case, with a bar for each connector's median and a line for its range."""
    from matplotlib.figure import Figure

    cases = [(title, case, row) for title, table in tables.items() for case, row in table.items()]
    columns = 3
    rows = -(-len(cases) // columns) or 1
    figure = Figure(figsize=(4.5 * columns, 1.7 * rows + 0.5), layout="constrained")
    figure.suptitle(f"{engine.title} {version(engine.package)} on {machine} (ms)", parse_math=False)
    for number, (title, case, row) in enumerate(cases, 1):
        panel = figure.add_subplot(rows, columns, number)
        cells = row.values()
        bars = panel.barh(
            list(row),
            [1e3 * cell.median for cell in cells],
            xerr=[
                [1e3 * (cell.median - min(cell.seconds)) for cell in cells],
                [1e3 * (max(cell.seconds) - cell.median) for cell in cells],
            ],
            color=["#2a6fbb" if name == "kvferry" else "#b0b7bf" for name in row],
        )
        panel.bar_label(bars, fmt="{:,.1f}", padding=3)
        panel.invert_yaxis()
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_title(f"{title}: {case}", loc="left", fontsize=10)
    figure.savefig(path, dpi=110)
