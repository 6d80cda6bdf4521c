"""The manual's commands, with a pretrained model behind `vllm serve` and vLLM's own proxy."""

import json
import os
import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
import torch
from engines import DTYPE, NO_WARM_UP, Engine, running
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"
MANUAL = (Path(__file__).parents[2] / "docs/vllm.md").read_text(encoding="utf-8")
OFFLOAD, HANDOFF = re.findall(r"'(\{.*?\})'", MANUAL, re.DOTALL)
TEXT = " ".join(f"On day {day} the ferry took {3 * day} cars over the river." for day in range(24))
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def alone():
    """The prompt's length, and what an engine with no connector makes of it."""
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    with Engine(MODEL) as engine:
        return len(prompt), engine.generate(prompt, NEW_TOKENS).tokens


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path):
    response = requests.get(f"http://127.0.0.1:{port}/{path}", timeout=60)
    response.raise_for_status()
    return response.text


def serve(port, transfer, *flags):
    return running(
        *("-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--kv-transfer-config", transfer),
        *("--host", "127.0.0.1", "--port", port, "--dtype", DTYPE, "--enforce-eager"),
        *("--kernel-config", json.dumps(NO_WARM_UP)),
        *("--kv-cache-memory-bytes", 256 << 20, "--gpu-memory-utilization", 0.05, *flags),
        ready=lambda: get(port, "health"),
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
    )


def complete(port):
    request = {"model": MODEL, "prompt": TEXT, "max_tokens": NEW_TOKENS, "temperature": 0}
    request |= {"ignore_eos": True, "return_token_ids": True}
    response = requests.post(f"http://127.0.0.1:{port}/v1/completions", json=request, timeout=120)
    response.raise_for_status()
    return response.json()["choices"][0]["token_ids"]


def counter(port, name, move=None):
    families = text_string_to_metric_families(get(port, "metrics"))
    (value,) = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"vllm:{name}_total" and sample.labels.get("move") == move
    ]
    return value


def test_prefill_and_decode_behind_the_proxy(alone):
    length, expected = alone
    prefill, decode, proxy = free_port(), free_port(), free_port()
    with ExitStack() as stack:
        stack.enter_context(serve(prefill, HANDOFF, "--block-size", 32))
        stack.enter_context(serve(decode, HANDOFF, "--block-size", 128))
        stack.enter_context(
            running(
                *(Path(sys.prefix, "proxy.py"), "--port", proxy),
                *("--prefiller-host", "127.0.0.1", "--prefiller-port", prefill),
                *("--decoder-host", "127.0.0.1", "--decoder-port", decode),
                ready=lambda: get(proxy, "healthcheck"),
            )
        )
        assert complete(proxy) == expected
        assert counter(decode, "external_prefix_cache_hits") == length - 1
        assert counter(decode, "kvferry_failures", "receive") == 0
        moved = (length - 1) * 6 * 2 * 768 * getattr(torch, DTYPE).itemsize
        assert counter(decode, "kvferry_bytes", "receive") == moved
        assert counter(prefill, "kvferry_bytes", "send") == moved


@pytest.mark.slow
def test_offload(alone):
    port = free_port()
    with serve(port, OFFLOAD, "--no-enable-prefix-caching"):
        for restored in (0, 256):
            assert complete(port) == alone[1]
            assert counter(port, "external_prefix_cache_hits") == restored
