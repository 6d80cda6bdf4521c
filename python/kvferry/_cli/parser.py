"""The argument parser of the `kvferry` command."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, cast

from .. import _core
from .._models import PRESETS

SUITES = (
    "copy",
    "planning",
    "transfer",
    "scaling",
    "designs",
    "load",
    "latency",
    "nixl",
    "topk",
    "sparse",
    "host",
    "store",
    "packing",
    "identity",
)
SERVING_WORKLOADS = (
    "first-token",
    "chats",
    "short-prompts",
    "beside-restores",
    "trace",
    "handoff",
    "handoff-tcp",
)
SERVING_CONNECTORS = {
    "vllm": ("kvferry", "offloading", "simple", "lmcache", "nixl", "nixl-push"),
    "sglang": ("kvferry", "hicache-kernel", "hicache-direct", "nixl"),
}
_TRANSPORTS = ("auto", "tcp", "ucx", "nixl")


def _add_device(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU"
    )


def _add_outputs(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the results as JSON; with no FILE, to stdout in place of the tables",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const=Path(f"kvferry-{command}.png"),
        type=Path,
        metavar="FILE",
        help=f"plot the results (default: kvferry-{command}.png)",
    )


def _add_serving(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the suite 'serving'",
        "It runs alone, in real engines. --model is a folder with weights "
        "(default: Qwen3-4B's shape with random weights).",
    ).add_argument
    add("--workloads", metavar="NAMES", help=f"any of {','.join(SERVING_WORKLOADS)}")
    add("--engine", choices=SERVING_CONNECTORS, default="vllm", help="(default: vllm)")
    known = (
        f"in {engine}, any of {','.join(names)}" for engine, names in SERVING_CONNECTORS.items()
    )
    add("--connectors", metavar="NAMES", help="; ".join(known))
    add("--rounds", type=int, default=5, metavar="N", help="after one to warm up (default: 5)")
    add("--cache-bytes", metavar="SIZE", help="on the GPU (default: 6GiB, or 8GiB in sglang)")
    add("--host-bytes", default="22GiB", metavar="SIZE", help="for each connector (default: 22GiB)")
    add("--trace", type=Path, metavar="FILE", help="requests to replay, with arrival times")
    add("--trace-requests", type=int, default=64, metavar="N", help="how many (default: 64)")
    add("--engine-flags", default="", metavar="TEXT", help="further flags for every engine")


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ucx-library", metavar="FILE", help="a libucp.so in place of the system's"
    )
    link = parser.add_argument_group("measuring the link between two hosts")
    add = link.add_argument
    add(
        "--listen",
        nargs="?",
        const="0.0.0.0",
        metavar="HOST[:PORT]",
        help="wait for one peer (default: 0.0.0.0); with --peer, this host's own address",
    )
    add("--peer", metavar="HOST:PORT", help="the address that --listen has printed")
    add("--secret-file", metavar="FILE", help="the same on both (default: $KVFERRY_SECRET)")
    add("--transport", choices=_TRANSPORTS, help="as for an agent (default: auto)")
    _add_device(link)


def _add_serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="SOCKET", help="the path of the Unix socket to make")
    add("--host-bytes", required=True, metavar="SIZE", help="the pool's size, such as 64GiB")
    add("--page-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--disk-path", metavar="FOLDER", help="a folder for the disk tier")
    add("--disk-bytes", metavar="SIZE", help="that tier's capacity")
    add(
        "--put-timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="seconds before others may write the cells of an unfinished put (default: 60)",
    )
    add(
        "--metrics",
        metavar="[HOST:]PORT",
        help="serve /metrics and /health; the default host is 127.0.0.1",
    )
    add = parser.add_argument_group("sharing pages with other hosts").add_argument
    add("--cluster", metavar="URL", help="mooncake://MASTER:PORT")
    add("--cluster-bytes", metavar="SIZE", help="the memory that this host lends (default: none)")
    add("--cluster-host", metavar="ADDRESS", help="this host's own address (default: 127.0.0.1)")
    add("--cluster-rdma", metavar="DEVICES", help="use these cards, such as mlx5_0, and not TCP")


def _add_replay(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=Path, metavar="TRACE", help="JSON lines with input_length and hash_ids")
    add("--capacity", metavar="PAGES", help="such as 1000,10000,all (default: a sweep)")
    add("--page-tokens", type=int, default=512, metavar="N", help="for each id (default: 512)")
    add("--page-bytes", default="64KiB", metavar="SIZE", help="default: 64KiB")
    add("--hosts", type=int, default=1, metavar="N", help="also split each capacity over N hosts")
    add("--keep-partial", action="store_true", help="take a last, partial page for a whole one")
    _add_device(parser)
    _add_outputs(parser, "replay")


def make_parser() -> argparse.ArgumentParser:
    scenario = argparse.ArgumentParser(add_help=False)
    scenario.add_argument(
        "--model",
        help=f"a config.json, its folder, or one of {', '.join(PRESETS)} (default: minimax-m3)",
    )
    scenario.add_argument(
        "--prefill", metavar="LAYOUT", help="such as dep2 or tp4,pp2 (default: dep2)"
    )
    scenario.add_argument(
        "--decode", metavar="LAYOUT", help="such as tep2 or cp2,hnd,block64 (default: tep2)"
    )
    scenario.add_argument(
        "--tokens", type=int, default=8192, help="the request's length (default: 8192)"
    )
    run = argparse.ArgumentParser(add_help=False)
    _add_device(run)
    run.add_argument("--arena-bytes", metavar="SIZE", help="the size of each staging arena")

    # An abbreviation that works today would break with the next flag.
    exact = partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = exact(prog="kvferry", description="The KV-cache data plane for LLM serving.")
    parser.add_argument("--version", action="version", version=f"kvferry {_core.VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=cast(Any, exact))
    demo = commands.add_parser(
        "demo",
        parents=[scenario, run],
        help="move a request between processes, and check every byte",
    )
    demo.add_argument("--path", choices=("auto", "direct", "staged"), default="auto")
    demo.add_argument("--transport", choices=_TRANSPORTS, default="auto")
    commands.add_parser("plan", parents=[scenario], help="show who sends what to whom")
    bench = commands.add_parser(
        "bench", parents=[scenario, run], help="measure against plain copies and other designs"
    )
    bench.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all of those); or cluster, steps or serving",
    )
    bench.add_argument(
        "--cache-sample", type=Path, metavar="FILE", help="a real cache's raw bf16, for 'packing'"
    )
    _add_outputs(bench, "bench")
    _add_serving(bench)
    _add_doctor(
        commands.add_parser("doctor", help="check what this machine offers, and what it lacks")
    )
    _add_serve(commands.add_parser("serve", help="run one store for this host's ranks and engines"))
    status = commands.add_parser("status", help="show what a served store holds")
    status.add_argument("address", metavar="SOCKET", help="the server's socket")
    status.add_argument("--json", action="store_true", help="print JSON, with all of the stats")
    purge = commands.add_parser("purge", help="remove a model's pages from a served store")
    purge.add_argument("address", metavar="SOCKET", help="the server's socket")
    purge.add_argument("model", metavar="MODEL", help="as `kvferry status` names it")
    _add_replay(commands.add_parser("replay", help="run a request trace through a store"))
    return parser
