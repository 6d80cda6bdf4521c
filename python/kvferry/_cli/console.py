"""Prints tables and progress. Text from the user is never interpreted as markup."""

import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from .. import _baselines


def plain(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 300
    return console


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    body = list(rows)
    for index, name in enumerate(header):
        numeric = all(row[index][:1].isdigit() or not row[index] for row in body)
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in body:
        table.add_row(*row)
    out = plain()
    out.print(title, style="bold")
    out.print(table)
    out.print()


def note(text: str) -> None:
    """A line on stderr that stays, also while `progress` shows a spinner."""
    print(text, file=sys.stderr)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows the current step on stderr: a spinner, or else a line."""
    errors = plain(stderr=True)
    if not errors.is_terminal:
        yield lambda step: errors.print(f"{step} ...")
        return
    with errors.status("", refresh_per_second=4) as status:
        yield lambda step: status.update(errors.render_str(step))


def size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale * (10 if unit == "GiB" else 1):
            return f"{count / scale:,.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e6:.{0 if seconds >= 1e-4 else 1}f} µs"


def speed(count: int, seconds: float) -> str:
    rate = count / seconds / 1e9
    return f"{rate:,.0f} GB/s" if rate >= 100 else f"{rate:.2f} GB/s"


def machine(device: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}"
    return f"{_baselines.gpu_name()}, {cpu}" if device == "cuda" else cpu
