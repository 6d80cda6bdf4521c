"""kvferry bench"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ..._errors import InvalidArgument
from ..outputs import Outputs
from .results import Result, Setup, Step, Tables


def _one_table(
    name: str, suite: Callable[[Setup, Step], Iterator[Result]], setup: Setup, step: Step
) -> Tables:
    return {name: list(suite(setup, step))}


def bench(names: Iterable[str], setup: Setup, outputs: Outputs) -> None:
    # Late, because each rank's process imports this package too.
    from .. import output
    from . import (
        designs,
        host,
        identity,
        latency,
        load,
        local,
        nixl,
        report,
        sparse,
        store,
        topk,
        transfers,
    )

    simple = {
        "copy": local.copy_suite,
        "planning": local.planning_suite,
        "transfer": transfers.transfer_suite,
        "scaling": transfers.scaling_suite,
        "designs": designs.designs_suite,
        "nixl": nixl.nixl_suite,
    }
    suites: dict[str, Callable[[Setup, Step], Tables]] = {
        **{name: partial(_one_table, name, suite) for name, suite in simple.items()},
        "load": load.load_tables,
        "latency": latency.latency_tables,
        "topk": topk.topk_tables,
        "sparse": sparse.sparse_tables,
        "host": host.host_tables,
        "store": store.store_tables,
        "identity": identity.identity_tables,
    }
    if setup.move.bytes == 0:
        raise InvalidArgument(
            "the first decode rank holds nothing of the request; use more --tokens"
        )
    machine = output.machine(setup.device)
    if outputs.tables:
        output.console().print(f"{setup.move.tokens:,} tokens, on {machine}\n")
    results: Tables = {}
    for name in dict.fromkeys(names):
        with output.progress() as step:
            tables = suites[name](setup, step)
        results |= tables
        if outputs.tables:
            for title, table in tables.items():
                report.print_suite(title, table)
    document = report.to_json(results, machine, setup.move.tokens)
    outputs.write(document, partial(report.plot, results, machine))
