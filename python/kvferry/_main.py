"""The entry point of the `kvferry` command: checks the arguments and runs a subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence

from . import _core
from ._cli.cluster import Scenario
from ._cli.layouts import parse_layout
from ._cli.parser import SUITES, make_parser
from ._cli.result_files import ResultFiles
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


def _bench(arguments: argparse.Namespace) -> None:
    from ._bench.results import BenchSetup
    from ._bench.serving import command as serving
    from ._bench.suites import bench

    known = (*SUITES, "serving")
    if unknown := [suite for suite in arguments.suites if suite not in known]:
        raise InvalidArgument(f"there is no suite '{unknown[0]}'; expected {', '.join(known)}")
    if arguments.json in known:
        raise InvalidArgument(f"--json took '{arguments.json}' for its file; name suites before it")
    if "serving" in arguments.suites:
        files = ResultFiles(arguments.json, arguments.plot)
        serving.run(arguments, _device(arguments.device), files)
        return
    arena_bytes = _size(arguments.arena_bytes, "--arena-bytes")
    standard = not (arguments.model or arguments.prefill or arguments.decode)
    setup = BenchSetup(_scenario(arguments), standard, _device(arguments.device), arena_bytes)
    bench(arguments.suites or SUITES, setup, ResultFiles(arguments.json, arguments.plot))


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
    serve(arguments.address, options, arguments.metrics)


def _replay(arguments: argparse.Namespace) -> None:
    from ._cli.replay import replay
    from ._cli.trace import read_trace

    if arguments.page_tokens < 1:
        raise InvalidArgument(f"--page-tokens is {arguments.page_tokens}; expected 1 or more")
    files = ResultFiles(arguments.json, arguments.plot)
    page_bytes = parse_size(arguments.page_bytes, "--page-bytes")
    requests = read_trace(arguments.trace, arguments.page_tokens, arguments.keep_partial)
    files.require_no_overwrite(arguments.trace)
    replay(requests, arguments.capacity, page_bytes, _device(arguments.device), files)


_COMMANDS = {
    "plan": _plan,
    "demo": _demo,
    "bench": _bench,
    "doctor": _doctor,
    "serve": _serve,
    "replay": _replay,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        _COMMANDS[arguments.command](arguments)
    except Error as error:
        print(f"kvferry: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
