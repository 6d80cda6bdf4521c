"""Parses and checks a connector's options, which docs/vllm.md and docs/sglang.md list."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from numbers import Real
from typing import Any

from .. import _checks
from .._agent import Agent, check_agent_arguments
from .._errors import InvalidArgument
from .._sizes import parse_size
from .._store import store_options
from .secret import Secret, find_secret

_AGENT_OPTIONS = (
    "listen",
    "advertise",
    "path",
    "transport",
    "arena_bytes",
    "timeout",
    "checksum",
    "pack",
    "ucx_library",
    "nixl_library",
)
_OWN_STORE_OPTIONS = ("host_bytes", "page_tokens", "disk_path", "disk_bytes")
_OTHER_OPTIONS = (
    "secret_file",
    "ttl",
    "offer_share",
    "offer_early",
    "keep_turn_seconds",
    "lookup_timeout",
    "on_load_failure",
    "trust_other_connectors",
    "model",
    "store",
    "read_only",
    "prompts_only",
)
_DOCUMENTED_OPTIONS = (*_AGENT_OPTIONS, *_OTHER_OPTIONS, *_OWN_STORE_OPTIONS)


@dataclass(frozen=True)
class ConnectorOptions:
    agent: dict[str, Any]
    """The arguments of each rank's `Agent`, except for the secret."""
    own_store: dict[str, Any]
    """The arguments of the engine's own store; empty if it has none."""
    store: str | None
    """The socket of `kvferry serve`."""
    model: str | None
    secret: Secret
    timeout: float
    lookup_timeout: float
    ttl: float
    offer_share: float
    offer_early: bool
    keep_turn_seconds: float | None
    trust_other_connectors: bool
    read_only: bool
    prompts_only: bool

    @property
    def has_store(self) -> bool:
        return self.store is not None or bool(self.own_store)


def _duration(given: Mapping[str, Any], name: str, default: float) -> float:
    seconds = _checks.seconds(given.get(name, default), name)
    if seconds <= 0:
        raise _checks.invalid_value(name, given[name], "a positive number of seconds")
    return seconds


def _flag(given: Mapping[str, Any], name: str) -> bool:
    return _checks.instance(given.get(name, False), bool, name)


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise _checks.invalid_value("offer_share", value, "a fraction above 0, and at most 1")
    return float(value)


def _own_store(given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: given[name] for name in _OWN_STORE_OPTIONS if name in given}
    if arguments and "store" in given:
        raise InvalidArgument(
            f"both store and {next(iter(arguments))} are given; a served store takes its sizes "
            "from `kvferry serve`"
        )
    if arguments and "host_bytes" not in arguments:
        raise InvalidArgument(f"{next(iter(arguments))} is given; it needs host_bytes")
    if arguments:  # The default page size follows from the engine's blocks, and is always valid.
        with_pages: dict[str, Any] = {"page_tokens": 1, **arguments}
        store_options(**with_pages).check()
    return arguments


def _agent(given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: given[name] for name in _AGENT_OPTIONS if name in given}
    check_agent_arguments(**arguments)
    return arguments


def _name(given: Mapping[str, Any], option: str, expected: str) -> str | None:
    if given.get(option) == "":
        raise _checks.invalid_value(option, "", expected)
    return _checks.text(given[option], option) if option in given else None


def read_options(
    config: Mapping[str, Any], *, only_prefills: bool = False, lacking: Collection[str] = ()
) -> ConnectorOptions:
    """Checks `config`, which may not have the options that this engine is `lacking`.

    With `only_prefills`, offers may by default hold more of the cache.
    """
    known = [name for name in _DOCUMENTED_OPTIONS if name not in lacking]
    given = {name: value for name, value in config.items() if value is not None}
    for name, value in given.items():
        if name not in (*known, "secret") or name in lacking:
            raise InvalidArgument(
                f"kvferry has no option {name!r}; expected any of {', '.join(known)}"
            )
        if name.endswith("_bytes") and isinstance(value, str):
            given[name] = parse_size(value, name)
    if given.get("on_load_failure", "fail") not in ("recompute", "fail"):
        raise _checks.invalid_value(
            "on_load_failure", given["on_load_failure"], '"recompute" or "fail"'
        )
    return ConnectorOptions(
        agent=_agent(given),
        own_store=_own_store(given),
        store=_name(given, "store", "the socket of `kvferry serve`"),
        model=_name(given, "model", "a name for the weights"),
        timeout=_duration(given, "timeout", 30),
        lookup_timeout=_duration(given, "lookup_timeout", 2),
        ttl=_duration(given, "ttl", 30),
        offer_share=_share(given.get("offer_share", 0.9 if only_prefills else 0.5)),
        offer_early=_flag(given, "offer_early"),
        keep_turn_seconds=(
            _duration(given, "keep_turn_seconds", 0) if "keep_turn_seconds" in given else None
        ),
        trust_other_connectors=_flag(given, "trust_other_connectors"),
        read_only=_flag(given, "read_only"),
        prompts_only=_flag(given, "prompts_only"),
        secret=find_secret(given.get("secret_file"), given.get("secret")),
    )


def start_agent(options: ConnectorOptions, arguments: Mapping[str, Any]) -> Agent:
    agent = Agent(**arguments, secret=options.secret.for_agents)
    host = agent.address.rpartition(":")[0].strip("[]")
    if not options.secret.given and not ip_address(host).is_loopback:
        agent.close()
        raise InvalidArgument(
            f"listen is {options.agent['listen']!r}, which is not loopback and so needs a secret "
            "that the other hosts have too; set secret_file or KVFERRY_SECRET"
        )
    return agent
