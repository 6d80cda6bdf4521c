"""The manual's commands, with a pretrained model behind `sglang serve` and SGLang's router."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from engine_support import free_port, running
from huggingface_hub import snapshot_download
from sglang_servers import CPU_FLAGS, Client, as_flags
from tiny_models import TinyModel

from kvferry._engine.metrics import METRICS

MANUAL = (Path(__file__).parents[2] / "docs" / "sglang.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line) for line in re.findall(r"^sglang serve MODEL (.*?) ?&?$", MANUAL, re.M)
]
OFFLOAD, PREFILL, DECODE = COMMANDS[:3]
TEXT = " ".join(f"On day {day} the ferry took {3 * day} cars over the river." for day in range(22))


@pytest.fixture(scope="module")
def model():
    path = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"]
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return TinyModel(path, reference.eval())


@contextmanager
def serve(model, *flags):
    """Later flags replace earlier ones, so a free port takes the place of the manual's."""
    server = Client(free_port())
    options = CPU_FLAGS | {"port": server.port, "nccl_port": free_port()}
    with running(
        *("-c", "from sglang.cli.main import main; main()", "serve", model.path),
        *flags,
        *as_flags(options | {"chunked_prefill_size": 128}),
        ready=lambda: server.get("health"),
        env=os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": "0-1"},
    ):
        yield server


@pytest.fixture(scope="module")
def deployment(model):
    """Prefill has a store too."""
    port, router = free_port(), Client(free_port())
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        starting = [
            serve(model, *PREFILL, *OFFLOAD, "--disaggregation-bootstrap-port", port),
            serve(model, *DECODE, "--disaggregation-decode-retraction-backup", "cpu_tensor"),
        ]
        prefill, decode = threads.map(stack.enter_context, starting)
        routing = running(
            *("-m", "sglang_router.launch_router", "--pd-disaggregation"),
            *("--prefill", f"http://127.0.0.1:{prefill.port}", port),
            *("--decode", f"http://127.0.0.1:{decode.port}"),
            *("--host", "127.0.0.1", "--port", router.port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            ready=lambda: router.get("readiness"),
        )
        stack.enter_context(routing)
        yield prefill, decode, router


def test_prefill_and_decode_behind_the_router(model, deployment):
    prefill, decode, router = deployment
    prompt = transformers.AutoTokenizer.from_pretrained(model.path).encode(TEXT)
    for hit in (0, len(prompt) // 64 * 64):
        prefill.flush()
        model.check(prompt, answer := router.generate(prompt, 8))
        assert answer.cached == hit
    token_bytes = 30 * 2 * 3 * 64 * 4
    assert decode.count("bytes", move="receive") // token_bytes == 2 * len(prompt)
    assert prefill.count("bytes", move="restore") == hit * token_bytes
    assert prefill.count("failures") == decode.count("failures") == 0


def test_the_manual_lists_the_metrics_that_exist(deployment):
    exported = set(re.findall(r"^# TYPE sglang:kvferry_(\w+)", deployment[0].get("metrics"), re.M))
    lacking = set(re.findall(r"`(\w+)`", re.search(r"It lacks (.*?)\. ", MANUAL)[1]))
    names = {f"{name}_total" if m.kind == "counter" else name for name, m in METRICS.items()}
    assert exported == names - lacking
