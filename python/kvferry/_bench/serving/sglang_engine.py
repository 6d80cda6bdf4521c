"""The benchmark in SGLang: its flags, its connectors and how each is tuned."""

import json
from dataclasses import dataclass

import aiohttp

from . import sglang_client
from .client import Client, Deployment
from .engine import KVFERRY, Connector, Engine, ucx_settings
from .model import ServedModel
from .server import Server, free_port
from .workloads import Inputs, Measurements, Sizes

# HiCache's manual advises this size, and kvferry's pages have it too.
_PAGE_TOKENS = 64


def _pair(backend: str, *flags: str) -> list[list[str]]:
    common = ["--disaggregation-transfer-backend", backend, *flags]
    bootstrap = [sglang_client.BOOTSTRAP_FLAG, str(free_port())]
    return [
        ["--disaggregation-mode", "decode", *common],
        ["--disaggregation-mode", "prefill", *common, *bootstrap],
    ]


@dataclass(frozen=True)
class SGLang(Engine):
    sizes: Sizes
    cache_bytes: int

    package, title = "sglang", "SGLang"

    def _cache_tokens(self, model: ServedModel) -> int:
        return self.cache_bytes // model.token_bytes() // _PAGE_TOKENS * _PAGE_TOKENS

    def command(self, model: ServedModel, port: int) -> tuple[list[str], dict[str, str]]:
        arguments = [
            *("-m", "sglang.launch_server", "--model-path", str(model.folder)),
            *("--host", "127.0.0.1", "--port", str(port), "--nccl-port", str(free_port())),
            *("--skip-tokenizer-init", "--skip-server-warmup", "--log-level-http", "warning"),
            *("--context-length", str(self.sizes.context)),
            *("--max-running-requests", str(self.sizes.short_prompts)),
            *(
                "--page-size",
                str(_PAGE_TOKENS),
                "--max-total-tokens",
                str(self._cache_tokens(model)),
            ),
            # With the cache's size given, this only limits what may be taken.
            *("--mem-fraction-static", "0.95"),
        ]
        return arguments, {"SGLANG_HOST_IP": "127.0.0.1"}

    def offload_connectors(self, host_bytes: int) -> list[Connector]:
        hicache = [
            "--enable-hierarchical-cache",
            *("--hicache-ratio", str(host_bytes / self.cache_bytes)),
            *("--hicache-write-policy", "write_through"),
        ]
        layouts = {"kernel": "page_first", "direct": "page_first_direct"}
        store = ["--kvferry", json.dumps({"host_bytes": host_bytes})]
        return [
            Connector(KVFERRY, [store], pool_bytes=host_bytes),
            *(
                Connector(
                    f"hicache-{copies}",
                    [[*hicache, "--hicache-io-backend", copies, "--hicache-mem-layout", layout]],
                    pool_bytes=host_bytes,
                )
                for copies, layout in layouts.items()
            ),
        ]

    def handoff_connectors(self, *, over_tcp: bool) -> list[Connector]:
        options = {"path": "staged", "transport": "tcp"} if over_tcp else {}
        return [
            Connector(KVFERRY, _pair("kvferry", "--kvferry", json.dumps(options))),
            Connector("nixl", _pair("nixl"), ucx_settings(over_tcp=over_tcp), "nixl"),
        ]

    def client(self, model: ServedModel, session: aiohttp.ClientSession, server: Server) -> Client:
        return sglang_client.SGLangClient(
            session, server, self._cache_tokens(model), max(self.sizes.prompts), model.vocabulary
        )

    def handoff(self, deployment: Deployment, inputs: Inputs) -> Measurements:
        return sglang_client.handoff(deployment, inputs)
