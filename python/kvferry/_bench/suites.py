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
from .results import BenchSetup, Result, ShowProgress, Tables


def _one_table(
    name: str,
    suite: Callable[[BenchSetup, ShowProgress], Iterator[Result]],
    setup: BenchSetup,
    progress: ShowProgress,
) -> Tables:
    return {name: list(suite(setup, progress))}


def bench(names: Iterable[str], setup: BenchSetup, files: ResultFiles) -> None:
    simple = {
        "copy": local.copy_suite,
        "planning": local.planning_suite,
        "transfer": transfers.transfer_suite,
        "scaling": transfers.scaling_suite,
        "designs": designs.designs_suite,
        "nixl": nixl.nixl_suite,
    }
    suites: dict[str, Callable[[BenchSetup, ShowProgress], Tables]] = {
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
    for name in dict.fromkeys(names):
        with console.progress() as progress:
            tables = suites[name](setup, progress)
        results |= tables
        if files.leaves_stdout_free:
            for title, table in tables.items():
                report.print_suite(title, table)
    document = report.to_json(results, machine, setup.scenario.tokens)
    files.write(document, partial(report.plot, results, machine))
