"""The kvferry command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import _core
from .._errors import Error, InvalidArgument
from .cluster import Move
from .config import load_model
from .layouts import parse_layout
from .models import PRESETS

_MAX_TOKENS = 1 << 24
_SUITES = ("copy", "planning", "transfer", "scaling", "designs", "topk")


def _parser() -> argparse.ArgumentParser:
    move = argparse.ArgumentParser(add_help=False)
    move.add_argument(
        "--model",
        help=f"a config.json, its folder, or one of {', '.join(PRESETS)} (default: minimax-m3)",
    )
    move.add_argument("--prefill", metavar="LAYOUT", help="such as dep2 or tp4,pp2 (default: dep2)")
    move.add_argument(
        "--decode", metavar="LAYOUT", help="such as tep2 or cp2,hnd,block64 (default: tep2)"
    )
    move.add_argument(
        "--tokens", type=int, default=8192, help="the request's length (default: 8192)"
    )
    run = argparse.ArgumentParser(add_help=False)
    run.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    run.add_argument("--arena-bytes", type=int, metavar="N", help="the size of each staging arena")

    parser = argparse.ArgumentParser(
        prog="kvferry", description="The KV-cache data plane for LLM serving."
    )
    parser.add_argument("--version", action="version", version=f"kvferry {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", parents=[move, run], help="move a request between processes, and check every byte"
    )
    demo.add_argument("--path", choices=("auto", "direct", "staged"), default="auto")
    demo.add_argument("--transport", choices=("ucx", "tcp"), default="ucx")
    commands.add_parser("plan", parents=[move], help="show who sends what to whom")
    bench = commands.add_parser(
        "bench", parents=[move, run], help="measure against plain copies and other designs"
    )
    bench.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(_SUITES)} (default: all)"
    )
    bench.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the results as JSON; with no FILE, to stdout in place of the tables",
    )
    bench.add_argument(
        "--plot",
        nargs="?",
        const=Path("kvferry-bench.png"),
        type=Path,
        metavar="FILE",
        help="draw them (default: kvferry-bench.png)",
    )
    return parser


def _move(arguments: argparse.Namespace) -> Move:
    if not 1 <= arguments.tokens <= _MAX_TOKENS:
        raise InvalidArgument(f"--tokens is {arguments.tokens}; expected 1 to {_MAX_TOKENS}")
    return Move(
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


# The commands are imported late because each rank's process imports this package too.
def _run(arguments: argparse.Namespace) -> None:
    move = _move(arguments)
    if arguments.command == "plan":
        from .plan import show_plan

        show_plan(move)
    elif arguments.command == "demo":
        from .demo import demo

        demo(
            move,
            _device(arguments.device),
            path=arguments.path,
            transport=arguments.transport,
            arena_bytes=arguments.arena_bytes,
        )
    else:
        from .bench import bench
        from .bench.results import Setup

        if unknown := [suite for suite in arguments.suites if suite not in _SUITES]:
            raise InvalidArgument(
                f"there is no suite '{unknown[0]}'; expected {', '.join(_SUITES)}"
            )
        standard = not (arguments.model or arguments.prefill or arguments.decode)
        setup = Setup(move, standard, _device(arguments.device), arguments.arena_bytes)
        bench(arguments.suites or _SUITES, setup, arguments.json, arguments.plot)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _run(arguments)
    except Error as error:
        print(f"kvferry: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
