"""Starts `vllm serve`, and talks to it as an operator's client would."""

import json
import os
import socket
from contextlib import contextmanager
from dataclasses import dataclass

import requests
from engines import DTYPE, NO_WARM_UP, running
from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Server:
    port: int

    def request(self, method, path, **arguments):
        url = f"http://127.0.0.1:{self.port}/{path}"
        response = requests.request(method, url, timeout=120, **arguments)
        response.raise_for_status()
        return response

    def get(self, path):
        return self.request("GET", path).text

    def post(self, path, body=None):
        return self.request("POST", path, json=body)

    def complete(self, prompt, length, rank=None, **more):
        body = {"model": "model", "prompt": prompt, "max_tokens": length, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, **more}
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return self.request("POST", "v1/completions", json=body, headers=headers).json()

    def tokens(self, *arguments, **more):
        return self.complete(*arguments, **more)["choices"][0]["token_ids"]

    def metric(self, name, **labels):
        """Summed over the series that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("metrics"))
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no {name}"
        return sum(values)


@contextmanager
def serve(model, transfer, *flags, environment=(), log=None):
    server = Server(free_port())
    transfer = transfer if isinstance(transfer, str) else json.dumps(transfer)
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with running(
        *("-m", "vllm.entrypoints.cli.main", "serve", model, "--kv-transfer-config", transfer),
        *("--served-model-name", "model", "--host", "127.0.0.1", "--port", server.port),
        *("--dtype", DTYPE, "--enforce-eager", "--kernel-config", json.dumps(NO_WARM_UP)),
        *("--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.05, *flags),
        ready=lambda: server.get("health"),
        env=os.environ | settings | dict(environment),
        stdout=log,
        stderr=log,
    ):
        yield server
