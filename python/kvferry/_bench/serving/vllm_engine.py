"""The benchmark in vLLM: its flags, its connectors and how each is tuned."""

import json
from dataclasses import dataclass
from typing import Any

import aiohttp

from . import vllm_client
from .client import Client, Deployment
from .engine import KVFERRY, Connector, Engine, ucx_settings
from .model import ServedModel
from .server import Server, free_port
from .workloads import Inputs, Measurements, Sizes

_HANDOFF_ROLES = ("kv_consumer", "kv_producer")
# Once a second, LMCache evicts a fifth of its pages if its pool is over 80% full.
_LMCACHE_SHARE_KEPT = 0.8 * 0.8


def _flags(
    name: str, options: dict[str, Any], roles: tuple[str, ...] = ("kv_both",)
) -> list[list[str]]:
    common = {"kv_connector": name, "kv_connector_extra_config": options}
    return [["--kv-transfer-config", json.dumps(common | {"kv_role": role})] for role in roles]


def _lmcache(host_bytes: int) -> Connector:
    """LMCache in its recommended mode, with a server that the engine starts.

    `LMCacheConnectorV1` will not do: it is deprecated, and miscopies a cache with fused K and V.
    """
    # On the default port, the engine would join any LMCache server that is running already.
    port = free_port()
    pool_bytes = round(host_bytes / _LMCACHE_SHARE_KEPT)
    server = (
        f"--l1-size-gb {pool_bytes / (1 << 30)} --eviction-policy LRU --max-workers 4 "
        "--disable-observability --http-port 0"
    )
    options = {
        "lmcache.mp.host": "127.0.0.1",
        "lmcache.mp.port": port,
        "lmcache.mp.mp_transfer_mode": "lmcache_driven",  # The default on a GPU only.
        "lmcache.mp.autostart": True,
        "lmcache.mp.autostart.server_args": server,
        "lmcache.mp.autostart.wait_timeout": 300,
    }
    environment = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING"}
    flags = _flags("LMCacheMPConnector", options)
    return Connector("lmcache", flags, environment, "lmcache", pool_bytes)


@dataclass(frozen=True)
class VLLM(Engine):
    sizes: Sizes
    cache_bytes: int

    package, title = "vllm", "vLLM"

    def command(self, model: ServedModel, port: int) -> tuple[list[str], dict[str, str]]:
        arguments = [
            *("-m", "vllm.entrypoints.cli.main", "serve", str(model.folder)),
            *("--host", "127.0.0.1", "--port", str(port)),
            "--skip-tokenizer-init",
            "--enable-prompt-tokens-details",
            "--disable-uvicorn-access-log",
            *("--max-model-len", str(self.sizes.context)),
            *("--max-num-seqs", str(self.sizes.short_prompts)),
            *("--kv-cache-memory-bytes", str(self.cache_bytes)),
            # With the cache's size given, this is only the share that must be free at start-up.
            *("--gpu-memory-utilization", "0.05"),
        ]
        environment = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
            "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        return arguments, environment

    def offload_connectors(self, host_bytes: int) -> list[Connector]:
        pool = {"cpu_bytes_to_use": host_bytes}
        flags = {
            KVFERRY: _flags("kvferry", {"host_bytes": host_bytes}),
            "offloading": _flags("OffloadingConnector", pool | {"block_size": 64}),
            "simple": _flags("SimpleCPUOffloadConnector", pool),
        }
        return [
            *(Connector(name, each, pool_bytes=host_bytes) for name, each in flags.items()),
            _lmcache(host_bytes),
        ]

    def handoff_connectors(self, *, over_tcp: bool) -> list[Connector]:
        options = {"path": "staged", "transport": "tcp", "offer_early": True} if over_tcp else {}
        ucx = ucx_settings(over_tcp=over_tcp)
        return [
            Connector(KVFERRY, _flags("kvferry", options, _HANDOFF_ROLES)),
            Connector("nixl", _flags("NixlConnector", {}, _HANDOFF_ROLES), ucx, "nixl"),
            Connector("nixl-push", _flags("NixlPushConnector", {}, _HANDOFF_ROLES), ucx, "nixl"),
        ]

    def client(self, model: ServedModel, session: aiohttp.ClientSession, server: Server) -> Client:
        return vllm_client.VLLMClient(session, server)

    def handoff(self, deployment: Deployment, inputs: Inputs) -> Measurements:
        return vllm_client.handoff(deployment, inputs)
