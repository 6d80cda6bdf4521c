"""Checks the arguments of `kvferry bench serving`, and runs it."""

import argparse
import shlex
from collections.abc import Collection
from importlib.util import find_spec

from ..._cli.parser import SERVING_CONNECTORS, SERVING_WORKLOADS
from ..._cli.result_files import ResultFiles
from ..._cli.trace import read_timed_trace
from ..._errors import InvalidArgument
from ..._sizes import parse_size

# SGLang reserves more for a request. With less, a few short prompts would wait for all the others.
_CACHE_SIZES = {"vllm": "6GiB", "sglang": "8GiB"}


def _names(text: str, option: str, known: Collection[str]) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise InvalidArgument(f"{option} has '{unknown[0]}'; expected any of {', '.join(known)}")
    return names


def _workloads(arguments: argparse.Namespace) -> list[str]:
    if arguments.workloads is None:
        return [name for name in SERVING_WORKLOADS if name != "trace" or arguments.trace]
    names = _names(arguments.workloads, "--workloads", SERVING_WORKLOADS)
    if ("trace" in names) != (arguments.trace is not None):
        raise InvalidArgument("the workload 'trace' and --trace go together")
    return names


def _engine_flags(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidArgument(f"--engine-flags cannot be split into words: {error}") from None


def run(arguments: argparse.Namespace, device: str, files: ResultFiles) -> None:
    if arguments.suites != ["serving"]:
        raise InvalidArgument("the suite 'serving' runs alone")
    if arguments.prefill or arguments.decode or arguments.arena_bytes:
        raise InvalidArgument("the suite 'serving' takes no --prefill, --decode or --arena-bytes")
    if arguments.rounds < 1 or arguments.trace_requests < 1:
        raise InvalidArgument("--rounds and --trace-requests must be 1 or more")
    workloads = _workloads(arguments)
    connectors = None
    if arguments.connectors is not None:
        connectors = _names(
            arguments.connectors, "--connectors", SERVING_CONNECTORS[arguments.engine]
        )
    engine_flags = _engine_flags(arguments.engine_flags)
    cache_size = arguments.cache_bytes
    cache_bytes = parse_size(
        _CACHE_SIZES[arguments.engine] if cache_size is None else cache_size, "--cache-bytes"
    )
    host_bytes = parse_size(arguments.host_bytes, "--host-bytes")
    if find_spec(arguments.engine) is None:
        raise InvalidArgument(f"the suite 'serving' needs {arguments.engine} in this environment")

    # These need packages that come with an engine.
    from .rounds import ServingSetup, bench_serving
    from .workloads import TRACE_PAGE_TOKENS, one_replicas_share

    trace = []
    if arguments.trace is not None:
        requests = read_timed_trace(arguments.trace, TRACE_PAGE_TOKENS)
        files.require_no_overwrite(arguments.trace)
        trace = one_replicas_share(requests, arguments.trace_requests)
    setup = ServingSetup(
        engine=arguments.engine,
        model=arguments.model,
        device=device,
        workloads=workloads,
        connectors=connectors,
        rounds=arguments.rounds,
        cache_bytes=cache_bytes,
        host_bytes=host_bytes,
        trace=trace,
        engine_flags=engine_flags,
    )
    bench_serving(setup, files)
