"""The entry point that SGLang calls in each of its processes.

It only adds kvferry to the arguments. All else is hooked when an engine's arguments or KVFERRY_TOPK
ask for it.
"""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from .._engine.topk_mode import topk_mode
from .._errors import InvalidArgument
from ._hooks import UnsupportedRelease, check_release, wrap

NAME = "kvferry"
_FLAG = "--kvferry"
_BACKEND_FLAGS = ("--disaggregation-transfer-backend", "--unified-cache-external-linker-backend")


class _SetOptions(argparse.Action):
    """SGLang's arguments cannot get new fields, so the options travel in those of its linker."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        try:
            options = json.loads(values)
        except ValueError as error:
            raise argparse.ArgumentError(self, f"{values!r} is not JSON: {error}") from None
        if not isinstance(options, dict):
            example = '{"host_bytes": "8GiB"}'
            raise argparse.ArgumentError(self, f"expected a JSON object, such as '{example}'")
        namespace.unified_cache_external_linker_backend = NAME
        namespace.unified_cache_external_linker_config = options


def _add_arguments(add_sglangs: Callable[[Any], None], parser: Any) -> None:
    add_sglangs(parser)
    for flag in _BACKEND_FLAGS:
        if (action := parser._option_string_actions.get(flag)) is not None:
            action.choices = [*action.choices, NAME]
    parser.add_argument(
        _FLAG,
        action=_SetOptions,
        default=argparse.SUPPRESS,
        metavar="JSON",
        help="kvferry's options. With host_bytes or store, prefixes are offloaded to its store.",
    )


def _resolve(resolve: Callable[[Any], None], arguments: Any) -> None:
    """Every process resolves its arguments before it uses them."""
    fields = ("disaggregation_transfer_backend", "unified_cache_external_linker_backend")
    if all(getattr(arguments, field, None) != NAME for field in fields):
        return resolve(arguments)
    check_release()
    try:
        from ._activation import activate, prepare_arguments

        prepare_arguments(arguments)
    except ImportError as error:
        raise UnsupportedRelease(str(error)) from error
    resolve(arguments)
    try:
        activate(arguments)
    except ImportError as error:
        raise UnsupportedRelease(str(error)) from error


def _is_on_command_line() -> bool:
    words = [word for argument in sys.argv[1:] for word in argument.split("=", 1)]
    pairs = pairwise(words)
    return _FLAG in words or any(flag in _BACKEND_FLAGS and value == NAME for flag, value in pairs)


def register() -> None:
    """SGLang would only log any other exception than SystemExit."""
    try:
        mode = topk_mode()
    except InvalidArgument as error:
        raise SystemExit(str(error)) from error
    try:
        from sglang.srt.server_args import ServerArgs

        wrap(ServerArgs, "resolve_once(self)", _resolve)
        wrap(ServerArgs, "add_cli_args(parser)", _add_arguments)
        check_release()
        if mode is not None:
            from ._topk import install

            install(mode)
    except (ImportError, UnsupportedRelease) as error:
        if mode is not None or _is_on_command_line():
            is_named = isinstance(error, UnsupportedRelease)
            raise SystemExit(str(error if is_named else UnsupportedRelease(str(error)))) from error
