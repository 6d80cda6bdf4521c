"""Formats benchmark results as tables, JSON and a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from .. import _core
from .._cli import console
from .results import Result, Tables

_WITH_SPEED_RATIO = (
    "copy",
    "transfer",
    "load",
    "nixl",
    "topk cpu",
    "host to GPU",
    "host from GPU",
    "store",
    "store from disk",
    "packing in the store",
    "packing over TCP",
    "restore from another host",
    "a failing cluster",
    "hashing weights",
)


def _detail(name: str, value: int | float | str) -> str:
    if isinstance(value, float) and name.endswith("seconds"):
        return console.duration(value)
    if isinstance(value, int):
        return console.size(value) if name.endswith("bytes") else f"{value:,}"
    return f"{value:.2f}" if isinstance(value, float) else value


def print_suite(name: str, results: list[Result]) -> None:
    rows = []
    for result in results:
        row = {
            "case": result.case,
            "size": console.size(result.bytes),
            "time": console.duration(result.seconds),
        }
        if result.baseline_seconds is not None:
            ratio = result.seconds / result.baseline_seconds
            row["speed"] = console.speed(result.bytes, result.seconds)
            row["baseline"] = f"{result.baseline}, {console.duration(result.baseline_seconds)}"
            row["time ratio"] = f"{ratio:,.2f}"
            if name in _WITH_SPEED_RATIO:
                row["speed ratio"] = f"{1 / ratio:.2f}"
        for key, value in result.details.items():
            row[key.removesuffix(" seconds")] = _detail(key, value)
        rows.append(row)
    if rows:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        if not any(result.bytes for result in results):
            columns = [column for column in columns if column not in ("size", "speed")]
        console.print_table(name, columns, [[row.get(c, "") for c in columns] for row in rows])


def to_json(suites: Tables, machine: str, tokens: int) -> str:
    results = {
        name: [asdict(r) | {"time_ratio": r.time_ratio} for r in found]
        for name, found in suites.items()
    }
    document = {
        "version": _core.VERSION,
        "machine": machine,
        "tokens": tokens,
        "suites": results,
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def plot(suites: Tables, machine: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = {name: results for name, results in suites.items() if results}
    heights = [len(results) + 2 for results in shown.values()] or [1]
    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(10, 0.3 * sum(heights) + 0.6), layout="constrained")
        figure.suptitle(f"kvferry on {machine}")
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for panel, (name, results) in zip(panels, shown.items(), strict=False):
            rows = range(len(results))
            bars = panel.barh(rows, [r.seconds * 1e3 for r in results], color="#2a6fbb")
            panel.bar_label(bars, [console.duration(r.seconds) for r in results], padding=8)
            marks = [
                (r.baseline_seconds * 1e3, i) for i, r in enumerate(results) if r.baseline_seconds
            ]
            if marks:
                panel.scatter(
                    *zip(*marks, strict=True),
                    color="#d1495b",
                    marker="|",
                    s=200,
                    label="baseline",
                    zorder=3,
                )
                panel.legend(
                    loc="lower left", bbox_to_anchor=(0.85, 1), frameon=False, borderaxespad=0
                )
            times = [r.seconds for r in results]
            if max(times) > 30 * min(times):
                panel.set_xscale("log")
                panel.xaxis.set_major_formatter("{x:g}")
            panel.set_yticks(rows, [r.case for r in results])
            panel.invert_yaxis()
            panel.margins(x=0.15)
            panel.set_title(f"{name} (ms)", loc="left")
        figure.savefig(path, dpi=110)
