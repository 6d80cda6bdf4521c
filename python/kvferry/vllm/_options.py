"""What `kv_connector_extra_config` says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._errors import InvalidArgument
from .._sizes import parse_size

_AGENT = (
    "listen",
    "secret",
    "path",
    "transport",
    "arena_bytes",
    "timeout",
    "checksum",
    "ucx_library",
    "nixl_library",
)
_EMBEDDED = ("host_bytes", "page_tokens", "disk_path", "disk_bytes")
_KNOWN = (*_AGENT, "ttl", "model", "store", *_EMBEDDED)


@dataclass(frozen=True)
class Options:
    agent: dict[str, Any]
    """The arguments of each rank's agent."""
    embedded: dict[str, Any]
    """Those of the engine's own store, if it has one."""
    store: str | None
    """The socket of `kvferry serve`."""
    model: str | None
    secret: str
    timeout: float
    ttl: float


def _duration(given: Mapping[str, Any], name: str, default: float) -> float:
    seconds = _checks.seconds(given.get(name, default), name)
    if seconds <= 0:
        raise _checks.wrong(name, given[name], "a positive number of seconds")
    return seconds


def read_options(config: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in config.items() if value is not None}
    for name, value in given.items():
        if name not in _KNOWN:
            raise InvalidArgument(
                f"kv_connector_extra_config has {name!r}; expected any of {', '.join(_KNOWN)}"
            )
        if name.endswith("_bytes") and isinstance(value, str):
            given[name] = parse_size(value, name)
    embedded = {name: given[name] for name in _EMBEDDED if name in given}
    if embedded and "store" in given:
        raise InvalidArgument(
            f"both store and {next(iter(embedded))} are given; a served store takes its sizes "
            "from `kvferry serve`"
        )
    if given.get("store") == "":
        raise _checks.wrong("store", "", "the socket of `kvferry serve`")
    if embedded and "host_bytes" not in embedded:
        raise InvalidArgument(f"{next(iter(embedded))} is given; it needs host_bytes")
    return Options(
        agent={name: given[name] for name in _AGENT if name in given},
        embedded=embedded,
        store=_checks.text(given["store"], "store") if "store" in given else None,
        model=_checks.text(given["model"], "model") if "model" in given else None,
        secret=_checks.secret(given.get("secret", "")),
        timeout=_duration(given, "timeout", 30),
        ttl=_duration(given, "ttl", 300),
    )
