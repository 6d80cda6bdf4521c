"""The connectors that are compared, and how each is tuned."""

from dataclasses import dataclass, field
from typing import Any

NO_CONNECTOR = "none"
KVFERRY = "kvferry"


@dataclass(frozen=True)
class Connector:
    name: str
    vllm_name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    package: str | None = None
    """A package that the connector needs beside vLLM."""

    def transfer_config(self, role: str) -> dict[str, Any]:
        return {
            "kv_connector": self.vllm_name,
            "kv_role": role,
            "kv_connector_extra_config": self.options,
        }


def offload_connectors(host_bytes: int) -> list[Connector]:
    """Connectors that keep `host_bytes` of cache in host memory."""
    return [
        Connector(KVFERRY, "kvferry", {"host_bytes": host_bytes}),
        Connector(
            "offloading",
            "OffloadingConnector",
            {"cpu_bytes_to_use": host_bytes, "block_size": 64},
        ),
        Connector("simple", "SimpleCPUOffloadConnector", {"cpu_bytes_to_use": host_bytes}),
        Connector(
            "lmcache",
            "LMCacheConnectorV1",
            environment={
                "LMCACHE_LOCAL_CPU": "True",
                "LMCACHE_MAX_LOCAL_CPU_SIZE": str(host_bytes / (1 << 30)),
                "LMCACHE_TRACK_USAGE": "false",
                "LMCACHE_LOG_LEVEL": "WARNING",
                "PYTHONHASHSEED": "0",
            },
            package="lmcache",
        ),
    ]


def handoff_connectors(*, over_tcp: bool) -> list[Connector]:
    """Connectors between a prefill and a decode engine on one host."""
    options = {}
    ucx = {"UCX_NET_DEVICES": "lo"}
    if over_tcp:
        options = {"path": "staged", "transport": "tcp"}
        ucx |= {
            "UCX_TLS": "tcp,cuda_copy",
            "UCX_TCP_TX_SEG_SIZE": "1M",
            "UCX_TCP_RX_SEG_SIZE": "1M",
        }
    else:
        # Without NVLink, UCX would otherwise not read through CUDA IPC.
        ucx |= {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    return [
        Connector(KVFERRY, "kvferry", options),
        Connector("nixl", "NixlConnector", environment=ucx, package="nixl"),
    ]
