"""Starts `vllm serve`, and talks to it as an operator's client would."""

import json
import os
from contextlib import contextmanager

import pytest
from engine_support import HttpServer, free_port, running
from engines import DTYPE, NO_WARM_UP


class Server(HttpServer):
    prefix = "vllm"

    def complete(self, prompt, length, rank=None, **more):
        body = {"model": "model", "prompt": prompt, "max_tokens": length, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, **more}
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return self.request("POST", "v1/completions", json=body, headers=headers).json()

    def tokens(self, *arguments, **more):
        return self.complete(*arguments, **more)["choices"][0]["token_ids"]


SERVE_SETTINGS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}


def serve_arguments(model, transfer):
    transfer = transfer if isinstance(transfer, str) else json.dumps(transfer)
    return (
        *("-m", "vllm.entrypoints.cli.main", "serve", model, "--kv-transfer-config", transfer),
        *("--dtype", DTYPE, "--enforce-eager", "--kernel-config", json.dumps(NO_WARM_UP)),
        *("--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.05),
    )


@contextmanager
def serve(model, transfer, *flags, environment=(), log=None):
    server = Server(free_port())
    with running(
        *serve_arguments(model, transfer),
        *("--served-model-name", "model", "--host", "127.0.0.1", "--port", server.port, *flags),
        ready=lambda: server.get("health"),
        env=os.environ | SERVE_SETTINGS | dict(environment),
        stdout=log,
        stderr=log,
    ):
        yield server


@contextmanager
def route(prefill, decode):
    """Starts vllm-router with the manual's flags."""
    pytest.importorskip("vllm_router")
    router = Server(free_port())
    with running(
        *("-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"),
        *("--prefill", f"http://127.0.0.1:{prefill.port}"),
        *("--decode", f"http://127.0.0.1:{decode.port}"),
        *("--host", "127.0.0.1", "--port", router.port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        ready=lambda: router.get("health"),
    ):
        yield router
