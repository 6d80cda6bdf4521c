"""`kvferry bench`: runs the suites that were asked for, and reports their tables."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from .._cli import console
from .._cli.result_files import ResultFiles
from .._errors import InvalidArgument
from . import (
    cluster,
    designs,
    host,
    identity,
    latency,
    load,
    local,
    nixl,
    packing,
    report,
    sparse,
    steps,
    store,
    topk,
    transfers,
)
from .results import BenchSetup, Result, ShowProgress, Table, Tables

Suite = Callable[[BenchSetup, ShowProgress], Iterator[Table]]


def _one_table(
    name: str,
    suite: Callable[[BenchSetup, ShowProgress], Iterator[Result]],
    setup: BenchSetup,
    progress: ShowProgress,
) -> Iterator[Table]:
    yield name, list(suite(setup, progress))


def _tables_of(suite: Suite, setup: BenchSetup) -> Iterator[Table]:
    """Shows the suite's progress only while it measures, so that a table can be printed."""
    tables = suite(setup, lambda step: show(step))
    while True:
        with console.progress() as show:
            table = next(tables, None)
        if table is None:
            return
        yield table


def bench(names: Iterable[str], setup: BenchSetup, files: ResultFiles) -> None:
    simple = {
        "copy": local.copy_suite,
        "planning": local.planning_suite,
        "transfer": transfers.transfer_suite,
        "scaling": transfers.scaling_suite,
        "designs": designs.designs_suite,
        "nixl": nixl.nixl_suite,
    }
    suites: dict[str, Suite] = {
        **{name: partial(_one_table, name, suite) for name, suite in simple.items()},
        "load": load.load_tables,
        "latency": latency.latency_tables,
        "topk": topk.topk_tables,
        "sparse": sparse.sparse_tables,
        "steps": steps.step_tables,
        "host": host.host_tables,
        "store": store.store_tables,
        "packing": packing.packing_tables,
        "cluster": cluster.cluster_tables,
        "identity": identity.identity_tables,
    }
    if setup.scenario.bytes == 0:
        raise InvalidArgument(
            "the first decode rank holds nothing of the request; use more --tokens"
        )
    machine = console.machine(setup.device)
    if files.leaves_stdout_free:
        console.plain().print(f"{setup.scenario.tokens:,} tokens, on {machine}\n")
    results: Tables = {}

    def write_files() -> None:
        document = report.to_json(results, machine, setup.scenario.tokens)
        files.write(document, partial(report.plot, results, machine))

    try:
        for name in dict.fromkeys(names):
            for title, rows in _tables_of(suites[name], setup):
                results[title] = rows
                if files.leaves_stdout_free:
                    report.print_suite(title, rows)
    except BaseException:
        if results:  # A failure or an interrupt must not cost the tables before it.
            write_files()
        raise
    write_files()
