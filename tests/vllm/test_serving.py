"""The manual's commands, with a pretrained model behind `vllm serve` and vllm-router."""

import json
import re
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from engine_support import free_port, served_store
from engines import DTYPE, FOR_DECODE, ON_GPU, Engine, connector
from prometheus_client.parser import text_string_to_metric_families
from servers import Server, route, serve
from support import eventually
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"
DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "vllm.md").read_text(encoding="utf-8")
OFFLOAD, HANDOFF = re.findall(r"'(\{.*?\})'", MANUAL, re.DOTALL)[:2]
TEXT = " ".join(f"On day {day} the ferry took {3 * day} cars over the river." for day in range(24))
NEW_TOKENS = 12
SECRET = secrets.token_hex(16)
HITS = "external_prefix_cache_hits_total"


@pytest.fixture(scope="module")
def alone():
    """The prompt's length, and the tokens that an engine with no connector generates."""
    prompt = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    with Engine(MODEL) as engine:
        return len(prompt), engine.generate(prompt, NEW_TOKENS).tokens


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "vllm.log"


@pytest.fixture(scope="module")
def deployment(log):
    """Prefill has the secret from the environment, and decode from a file."""
    secret_file = log.with_name("secret")
    secret_file.write_text(f"{SECRET}\n")
    with_file = json.loads(HANDOFF) | {
        "kv_connector_extra_config": {"secret_file": str(secret_file)}
    }
    with ExitStack() as stack, ThreadPoolExecutor() as threads, log.open("a") as lines:
        from_environment = {"environment": {"KVFERRY_SECRET": SECRET}}
        starting = [
            serve(MODEL, HANDOFF, "--block-size", 32, log=lines, **from_environment),
            serve(MODEL, with_file, "--block-size", 128, log=lines),
        ]
        prefill, decode = threads.map(stack.enter_context, starting)
        yield prefill, decode, stack.enter_context(route(prefill, decode))


def test_prefill_and_decode_behind_the_router(alone, deployment):
    (length, expected), (prefill, decode, router) = alone, deployment
    assert router.tokens(TEXT, NEW_TOKENS) == expected
    assert decode.metric(HITS) == length - 1
    assert decode.metric("kvferry_failures_total") == 0
    assert decode.metric("kvferry_latency_seconds_count", move="receive") == 1
    moved = (length - 1) * 6 * 2 * 768 * getattr(torch, DTYPE).itemsize
    assert decode.metric("kvferry_bytes_total", move="receive") == moved
    lane = "direct" if ON_GPU else "shared_memory"
    assert decode.metric("kvferry_lane_bytes_total", lane=lane) == moved
    assert prefill.metric("kvferry_bytes_total", move="send") == moved
    assert prefill.metric("kvferry_offer_blocks") == 0


def test_the_secret_is_shown_nowhere_and_the_identity_is_logged(deployment, log):
    shown = [server.get("server_info?config_format=json") for server in deployment[:2]]
    assert all("kvferry" in text and SECRET not in text for text in [*shown, log.read_text()])
    identities = re.findall(r"model identity (gpt2-\w+), address 127", log.read_text())
    assert len(identities) == 2 and len(set(identities)) == 1


def test_a_pause_and_a_reset_do_not_wait_for_offers(deployment):
    prefill, _, _ = deployment
    for path in ("pause", "pause?mode=keep&clear_cache=true", "reset_prefix_cache"):
        prefill.complete(TEXT, 1, kv_transfer_params=FOR_DECODE)
        assert prefill.metric("kvferry_offer_blocks") > 0
        assert prefill.post(path).json().get("success", True)
        prefill.post("resume")
        prefill.complete("Hello", 1)
        assert prefill.metric("kvferry_offer_blocks") == 0
    assert prefill.metric("kvferry_offers_expired_total") == 0


def test_the_offer_of_a_second_sample_expires(deployment):
    prefill, decode, router = deployment
    answer = router.complete(TEXT[1:], 2, n=2, temperature=1)
    assert len(answer["choices"]) == 2 and decode.metric("kvferry_failures_total") == 0
    assert prefill.metric("kvferry_offer_blocks") > 0
    time.sleep(30)  # The default lease.
    eventually(lambda: prefill.metric("kvferry_offer_blocks") == 0)
    assert prefill.metric("kvferry_offers_expired_total") == 1


def test_the_router_sends_to_both_engines_at_once_if_prefill_offers_early(alone, deployment):
    (length, expected), (_, decode, _) = alone, deployment
    early = json.loads(HANDOFF) | {"kv_connector_extra_config": {"offer_early": True}}
    with (
        serve(MODEL, early, environment={"KVFERRY_SECRET": SECRET}) as prefill,
        route(prefill, decode) as router,
        ThreadPoolExecutor() as threads,
    ):
        hits = decode.metric(HITS)
        assert router.tokens(TEXT, NEW_TOKENS, cache_salt="first") == expected
        # Decode gets the next request although prefill cannot answer.
        prefill.post("pause?mode=keep&clear_cache=false")
        second = threads.submit(router.tokens, TEXT, NEW_TOKENS, cache_salt="second")
        eventually(lambda: decode.metric("num_requests_waiting") == 1)
        prefill.post("resume")
        assert second.result() == expected
        assert decode.metric(HITS) == hits + 2 * (length - 1)
        assert decode.metric("kvferry_failures_total") == 0


def test_the_dashboard_and_the_alerts_name_real_metrics_and_labels(deployment, address):
    promql, store = pytest.importorskip("promql_parser"), Server(free_port())
    with served_store(address, "--metrics", store.port):
        eventually(store.is_up)
        text = store.get("metrics") + deployment[1].get("metrics")
    labels = {s.name: s.labels for f in text_string_to_metric_families(text) for s in f.samples}
    panels = json.loads((DOCS / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        nodes = []
        promql.walk(promql.parse(target["expr"].replace("$__rate_interval", "1m")), nodes.append)
        selectors = [getattr(node, "vector_selector", node) for node in nodes]
        names = [each.name for each in selectors if isinstance(each, promql.VectorSelector)]
        groups = [n.modifier for n in nodes if isinstance(n, promql.AggregateExpr) and n.modifier]
        grouped = {label for group in groups for label in group.labels}
        assert names and all(grouped <= labels[name].keys() for name in names), target
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped
    alerts = re.findall(r"`((?:vllm:)?kvferry_\w+)`", (DOCS / "deployment.md").read_text("utf-8"))
    assert alerts and set(alerts) <= labels.keys()


def test_offload_with_data_parallelism_on_one_disk_folder(alone, tmp_path):
    transfer = json.loads(OFFLOAD)
    transfer["kv_connector_extra_config"] |= {"disk_path": str(tmp_path), "disk_bytes": "1GB"}
    flags = ("--data-parallel-size", 2, "--api-server-count", 1, "--no-enable-prefix-caching")
    # vLLM would otherwise want a NUMA node for each rank.
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    with serve(MODEL, transfer, *flags[2 * ON_GPU :], environment=one_node) as server:
        for rank, hits in [(0, 0), (0 if ON_GPU else 1, 256), (0, 512)]:
            assert server.tokens(TEXT, NEW_TOKENS, rank) == alone[1]
            assert server.metric(HITS) == hits
        assert server.metric("kvferry_store_pages") == 1
        assert server.metric("kvferry_store_disk_errors_total") == 0


def test_a_store_that_restarts_under_load_fails_no_request(dense, tokens, address):
    prompts = [tokens(300, seed) for seed in range(4)]
    flags = ("--no-enable-prefix-caching", "--skip-tokenizer-init", "--max-model-len", 512)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        store = stack.enter_context(served_store(address))
        server = stack.enter_context(serve(dense.path, connector(store=str(address)), *flags))
        expected = [server.tokens(prompt, 2) for prompt in prompts]
        over = threading.Event()

        def load(number):
            while not over.is_set():
                assert server.tokens(prompts[number], 2) == expected[number]

        clients = [threads.submit(load, number) for number in range(len(prompts))]
        try:
            for _ in range(4):
                hits = server.metric(HITS)
                eventually(lambda: server.metric(HITS) > hits + 1000)  # noqa: B023
                store.kill()
                store.wait()
                store = stack.enter_context(served_store(address))
        finally:
            over.set()
        assert [client.exception() for client in clients] == [None] * len(prompts)
