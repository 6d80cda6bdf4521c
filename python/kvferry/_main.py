"""The entry point of the `kvferry` command: checks the arguments and runs a subcommand."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from . import _core
from ._cli.cluster import Scenario
from ._cli.layouts import parse_layout
from ._cli.parser import SUITES, make_parser
from ._cli.result_files import ResultFiles
from ._cluster.mooncake import ClusterOptions, master_of, require_own_address
from ._errors import Error, InvalidArgument
from ._models import load_model
from ._sizes import parse_size
from ._store import store_options

_MAX_TOKENS = 1 << 24


def _scenario(arguments: argparse.Namespace) -> Scenario:
    if not 1 <= arguments.tokens <= _MAX_TOKENS:
        raise InvalidArgument(f"--tokens is {arguments.tokens}; expected 1 to {_MAX_TOKENS}")
    return Scenario(
        load_model("minimax-m3" if arguments.model is None else arguments.model),
        parse_layout("dep2" if arguments.prefill is None else arguments.prefill),
        parse_layout("tep2" if arguments.decode is None else arguments.decode),
        arguments.tokens,
    )


def _device(asked: str | None) -> str:
    if asked == "cuda" and _core.gpu_count() == 0:
        raise InvalidArgument(
            "--device is cuda, but there is no GPU, or kvferry was built without nvcc"
        )
    return asked or ("cuda" if _core.gpu_count() > 0 else "cpu")


def _size(text: str | None, option: str) -> int | None:
    return None if text is None else parse_size(text, option)


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM an exception, so that engines are stopped and finished tables are written."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


# The commands are imported late because each rank's process imports this package too.
def _plan(arguments: argparse.Namespace) -> None:
    from ._cli.plan import show_plan

    show_plan(_scenario(arguments))


def _demo(arguments: argparse.Namespace) -> None:
    from ._cli.demo import demo

    demo(
        _scenario(arguments),
        _device(arguments.device),
        path=arguments.path,
        transport=arguments.transport,
        arena_bytes=_size(arguments.arena_bytes, "--arena-bytes"),
    )


@_cleaning_up_on_sigterm()
def _bench(arguments: argparse.Namespace) -> None:
    from ._bench.packing import read_sample
    from ._bench.results import BenchSetup
    from ._bench.serving import command as serving
    from ._bench.suites import bench

    known = (*SUITES, "cluster", "steps", "serving")
    if unknown := [suite for suite in arguments.suites if suite not in known]:
        raise InvalidArgument(f"there is no suite '{unknown[0]}'; expected {', '.join(known)}")
    if arguments.json in known:
        raise InvalidArgument(f"--json took '{arguments.json}' for its file; name suites before it")
    files = ResultFiles(arguments.json, arguments.plot)
    if "serving" in arguments.suites:
        serving.run(arguments, _device(arguments.device), files)
        return
    arena_bytes = _size(arguments.arena_bytes, "--arena-bytes")
    standard = not (arguments.model or arguments.prefill or arguments.decode)
    sample = None
    if arguments.cache_sample is not None:
        sample = read_sample(arguments.cache_sample)
        files.require_no_overwrite(arguments.cache_sample)
    device = _device(arguments.device)
    setup = BenchSetup(_scenario(arguments), standard, device, arena_bytes, sample)
    bench(arguments.suites or SUITES, setup, files)


def _doctor(arguments: argparse.Namespace) -> None:
    from ._cli.doctor import doctor
    from ._cli.link_check import measure_peer, serve_one_peer

    if arguments.listen is None and arguments.peer is None:
        if arguments.secret_file or arguments.transport or arguments.device:
            raise InvalidArgument("--secret-file, --transport and --device need --listen or --peer")
        doctor(arguments.ucx_library)
        return
    shared = _device(arguments.device), arguments.secret_file
    options = {"transport": arguments.transport or "auto", "ucx_library": arguments.ucx_library}
    if arguments.peer is None:
        serve_one_peer(arguments.listen, *shared, **options)
    else:
        measure_peer(arguments.peer, arguments.listen, *shared, **options)


def _cluster(arguments: argparse.Namespace) -> ClusterOptions | None:
    if arguments.cluster is None:
        if (arguments.cluster_bytes, arguments.cluster_host, arguments.cluster_rdma) != (None,) * 3:
            raise InvalidArgument(
                "--cluster-bytes, --cluster-host and --cluster-rdma need --cluster"
            )
        return None
    return ClusterOptions(
        master_of(arguments.cluster),
        require_own_address(
            "127.0.0.1" if arguments.cluster_host is None else arguments.cluster_host
        ),
        _size(arguments.cluster_bytes, "--cluster-bytes") or 0,
        arguments.cluster_rdma,
    )


def _serve(arguments: argparse.Namespace) -> None:
    from ._cli.serve import serve

    disk_bytes = _size(arguments.disk_bytes, "--disk-bytes")
    if (disk_bytes is None) != (arguments.disk_path is None):
        raise InvalidArgument("--disk-path and --disk-bytes go together")
    options = store_options(
        arguments.page_tokens,
        parse_size(arguments.host_bytes, "--host-bytes"),
        arguments.disk_path,
        disk_bytes,
        arguments.put_timeout,
    )
    serve(arguments.address, options, _cluster(arguments), arguments.metrics)


def _status(arguments: argparse.Namespace) -> None:
    from ._cli.store_admin import status

    status(arguments.address, arguments.json)


def _purge(arguments: argparse.Namespace) -> None:
    from ._cli.store_admin import purge

    purge(arguments.address, arguments.model)


@_cleaning_up_on_sigterm()
def _replay(arguments: argparse.Namespace) -> None:
    from ._cli.replay import replay
    from ._cli.trace import read_trace

    if arguments.page_tokens < 1:
        raise InvalidArgument(f"--page-tokens is {arguments.page_tokens}; expected 1 or more")
    files = ResultFiles(arguments.json, arguments.plot)
    page_bytes = parse_size(arguments.page_bytes, "--page-bytes")
    requests = read_trace(arguments.trace, arguments.page_tokens, arguments.keep_partial)
    files.require_no_overwrite(arguments.trace)
    replay(
        requests, arguments.capacity, arguments.hosts, page_bytes, _device(arguments.device), files
    )


_COMMANDS = {
    "plan": _plan,
    "demo": _demo,
    "bench": _bench,
    "doctor": _doctor,
    "serve": _serve,
    "status": _status,
    "purge": _purge,
    "replay": _replay,
}


def _drop_unwritten_output() -> None:
    """Python flushes stdout at exit, and would print a traceback if that failed again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal has no "µs" or "→".
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = make_parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command](arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"kvferry: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _drop_unwritten_output()
        return 141
    except OSError as error:
        _drop_unwritten_output()
        print(f"kvferry: {error}", file=sys.stderr)
        return 1
    return 0
