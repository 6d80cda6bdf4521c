"""What the benchmark needs to know of an engine, and of the connectors that it compares there."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import aiohttp

from .client import Client, Deployment
from .model import ServedModel
from .server import Server
from .workloads import Inputs, Measurements

NO_CONNECTOR = "none"
KVFERRY = "kvferry"


@dataclass(frozen=True)
class Connector:
    name: str
    flags: Sequence[Sequence[str]] = ((),)
    """For each of its engines: the one that answers, and then prefill, if that is another."""
    environment: Mapping[str, str] = field(default_factory=dict)
    package: str | None = None
    """A package that the connector needs beside the engine."""
    pool_bytes: int = 0
    """The host memory that its cache takes when it is full."""


class Engine(ABC):
    package: str
    title: str

    @abstractmethod
    def command(self, model: ServedModel, port: int) -> tuple[list[str], dict[str, str]]:
        """The arguments for Python, and the variables, that serve the model on this port."""

    @abstractmethod
    def offload_connectors(self, host_bytes: int) -> list[Connector]:
        """Connectors that keep `host_bytes` of cache in host memory."""

    @abstractmethod
    def handoff_connectors(self, *, over_tcp: bool) -> list[Connector]:
        """Connectors between a prefill and a decode engine on one host."""

    @abstractmethod
    def client(
        self, model: ServedModel, session: aiohttp.ClientSession, server: Server
    ) -> Client: ...

    @abstractmethod
    def handoff(self, deployment: Deployment, inputs: Inputs) -> Measurements:
        """The workload of prefill and decode, which each engine's router calls in its own way."""


def ucx_settings(*, over_tcp: bool) -> dict[str, str]:
    """For NIXL, between two engines on one host."""
    if over_tcp:
        sizes = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
        return {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,cuda_copy", **sizes}
    # Without NVLink, UCX would otherwise not read through CUDA IPC.
    return {"UCX_NET_DEVICES": "lo", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
