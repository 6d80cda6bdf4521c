"""Starts the engines for each table, and measures them in interleaved rounds."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from ... import _core
from ..._cli import console
from ..._cli.result_files import ResultFiles
from ..._cli.trace import TimedRequest
from ..._errors import Error, InvalidArgument
from ..._store import machine_memory
from . import report
from .client import Deployment
from .engine import NO_CONNECTOR, Connector, Engine
from .model import ServedModel, served_model
from .scoreboard import LOGPROB_TOLERANCE, Scoreboard, Table
from .server import Server, free_port, started
from .sglang_engine import SGLang
from .vllm_engine import VLLM
from .workloads import OFFLOAD, Inputs, Sizes, Workload

SIZES = Sizes()
_REQUEST_SECONDS = 600
_MAX_LINE_BYTES = 4 << 20
# The host memory that pools must leave to the engines: a share of all, and an amount for each.
_MIN_RESERVED_SHARE = 0.1
_MIN_ENGINE_BYTES = 2 << 30


@dataclass(frozen=True)
class ServingSetup:
    engine: str
    model: str | None
    device: str
    workloads: Sequence[str]
    connectors: Sequence[str] | None
    """None stands for all that are installed."""
    rounds: int
    cache_bytes: int
    host_bytes: int
    trace: Sequence[TimedRequest]
    engine_flags: Sequence[str]


@dataclass(frozen=True)
class _Contest:
    """One table: the connectors whose engines run at the same time, and their workloads."""

    title: str
    connectors: list[Connector]
    workloads: dict[str, Workload]


def _chosen(connectors: list[Connector], setup: ServingSetup) -> list[Connector]:
    chosen = [Connector(NO_CONNECTOR)]
    for connector in connectors:
        if setup.connectors is not None and connector.name not in setup.connectors:
            continue
        if connector.package is None or find_spec(connector.package):
            chosen.append(connector)
            continue
        missing = f"the connector '{connector.name}' needs the package {connector.package}"
        if setup.connectors is not None:
            raise InvalidArgument(missing)
        console.note(f"{missing}, and is left out")
    return chosen


def _require_memory_for_pools(connectors: list[Connector], host_bytes: int) -> None:
    """Pools fill slowly. If they do not fit together, Linux kills an engine late in the run."""
    memory = machine_memory()
    if (limit := _core.memory_limit(b"/")) is not None:
        memory = min(memory, limit)
    reserve = max(round(_MIN_RESERVED_SHARE * memory), _MIN_ENGINE_BYTES * len(connectors))
    room = max(memory - reserve, 0)
    needed = sum(connector.pool_bytes for connector in connectors)
    if needed <= room:
        return
    names = [connector.name for connector in connectors if connector.pool_bytes]
    remedies = ["fewer --connectors"] if len(names) > 1 else []
    if largest := host_bytes * room // needed >> 20:
        remedies.append(f"a --host-bytes of at most {largest}MiB")
    raise InvalidArgument(
        f"offload with {', '.join(names)} needs {console.size(needed)} of pools and "
        f"{console.size(reserve)} for the engines, but there is {console.size(memory)} of memory"
        + (f"; give {' or '.join(remedies)}" if remedies else "")
    )


def _contests(engine: Engine, setup: ServingSetup) -> list[_Contest]:
    contests = []
    if offload := {name: OFFLOAD[name] for name in setup.workloads if name in OFFLOAD}:
        connectors = _chosen(engine.offload_connectors(setup.host_bytes), setup)
        _require_memory_for_pools(connectors, setup.host_bytes)
        contests.append(_Contest("offload", connectors, offload))
    for name in ("handoff", "handoff-tcp"):
        if name in setup.workloads:
            connectors = _chosen(engine.handoff_connectors(over_tcp=name == "handoff-tcp"), setup)
            contests.append(_Contest(name, connectors, {name: engine.handoff}))
    return contests


async def _measure(
    engine: Engine,
    contest: _Contest,
    servers: dict[str, list[Server]],
    model: ServedModel,
    setup: ServingSetup,
) -> Table:
    scoreboard = Scoreboard()
    names = list(servers)
    # An engine closes a connection that has been idle for 5 s, but must not under a request.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
        read_bufsize=_MAX_LINE_BYTES,
    ) as session:
        with console.progress() as progress:
            for number in range(setup.rounds + 1):  # Round 0 warms the engines up.
                trace = setup.trace if number else setup.trace[:1]
                inputs = Inputs(SIZES, model.vocabulary, number, trace)
                first = number % len(names)
                for title, workload in contest.workloads.items():
                    progress(f"serving: {title}, round {number} of {setup.rounds}")
                    for name in names[first:] + names[:first]:
                        deployment = Deployment(
                            *(engine.client(model, session, each) for each in servers[name])
                        )
                        async for measurement in workload(deployment, inputs):
                            if number:
                                scoreboard.add(name, measurement)
                        await deployment.engine.settle()
    return scoreboard.table(names)


def _run(
    engine: Engine, contest: _Contest, model: ServedModel, setup: ServingSetup, logs: Path
) -> Table:
    def start(connector: Connector, flags: Sequence[str]) -> Server:
        arguments, environment = engine.command(model, port := free_port())
        arguments += [*setup.engine_flags, *flags]
        environment |= connector.environment
        return stack.enter_context(started(connector.name, port, arguments, environment, logs))

    with ExitStack() as stack:
        servers = {c.name: [start(c, flags) for flags in c.flags] for c in contest.connectors}
        with console.progress() as progress:
            progress(f"serving: starting the engines for {contest.title}")
            for engines in servers.values():
                for server in engines:
                    server.wait_until_listening()
        return asyncio.run(_measure(engine, contest, servers, model, setup))


def _require_agreement(tables: dict[str, Table]) -> None:
    wrong = [
        f"{name} by {cell.logprob_difference:.2f} in '{title}: {case}'"
        for title, table in tables.items()
        for case, row in table.items()
        for name, cell in row.items()
        if not cell.logprob_difference <= LOGPROB_TOLERANCE
    ]
    if wrong:
        raise Error(f"logprobs differ from those with no connector: {'; '.join(wrong)}")


def bench_serving(setup: ServingSetup, files: ResultFiles) -> None:
    engine = (
        SGLang(SIZES, setup.cache_bytes)
        if setup.engine == "sglang"
        else VLLM(SIZES, setup.cache_bytes)
    )
    contests = _contests(engine, setup)
    machine = console.machine(setup.device)
    tables = {}
    with TemporaryDirectory(prefix="kvferry-bench-") as scratch:
        model = served_model(setup.model, Path(scratch), setup.device)
        if files.leaves_stdout_free:
            name = setup.model or "Qwen3-4B's shape with random weights"
            console.plain().print(f"{name}, on {machine}\n")
        try:
            for contest in contests:
                tables[contest.title] = _run(engine, contest, model, setup, Path(scratch))
                if files.leaves_stdout_free:
                    report.print_table(contest.title, tables[contest.title])
        finally:
            if tables:  # Engines that cannot start must not cost the tables before theirs.
                plot = partial(report.plot, tables, engine, machine)
                files.write(report.to_json(tables, engine, machine), plot)
    _require_agreement(tables)
