"""kvferry bench"""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from ..._errors import Error, InvalidArgument
from ..rank import Rank
from .results import Setup

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _require_writable(path: Path, option: str) -> None:
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise InvalidArgument(f"{option} is '{path}', which cannot be written")


def _check_before_measuring(setup: Setup, json_file: str | None, plot_file: Path | None) -> None:
    if Rank(setup.move.destinations[0], None).span.bytes == 0:
        raise InvalidArgument(
            "the first decode rank holds nothing of the request; use more --tokens"
        )
    if json_file not in (None, "-"):
        _require_writable(Path(str(json_file)), "--json")
    if plot_file is None:
        return
    _require_writable(plot_file, "--plot")
    if plot_file.suffix.lower() not in _PLOT_FORMATS:
        raise InvalidArgument(
            f"--plot is '{plot_file}'; expected a name that ends in {', '.join(_PLOT_FORMATS)}"
        )
    if find_spec("matplotlib") is None:
        raise InvalidArgument("--plot needs matplotlib: pip install matplotlib")


def bench(
    names: Iterable[str], setup: Setup, json_file: str | None, plot_file: Path | None
) -> None:
    # Late, because each rank's process imports this package too.
    from .. import output
    from . import designs, local, report, topk, transfers

    suites = {
        "copy": local.copy_suite,
        "planning": local.planning_suite,
        "transfer": transfers.transfer_suite,
        "scaling": transfers.scaling_suite,
        "designs": designs.designs_suite,
    }
    _check_before_measuring(setup, json_file, plot_file)
    machine = output.machine(setup.device)
    if json_file != "-":
        output.console().print(f"{setup.move.tokens:,} tokens, on {machine}\n")
    results: report.Suites = {}
    for name in dict.fromkeys(names):
        with output.progress() as step:
            if name == "topk":
                tables = topk.topk_tables(setup, step)
            else:
                tables = {name: list(suites[name](setup, step))}
        results |= tables
        if json_file != "-":
            for title, table in tables.items():
                report.print_suite(title, table)

    document = report.to_json(results, machine, setup.move.tokens)
    try:
        if json_file == "-":
            print(document, end="")
        elif json_file is not None:
            Path(json_file).write_text(document, encoding="utf-8")
        if plot_file is not None:
            report.plot(results, machine, plot_file)
    except OSError as error:
        raise Error(f"the results could not be written: {error}") from None
