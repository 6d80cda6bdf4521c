"""Processes and servers, for the tests of all engines."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import free_ports

import kvferry as kv
from kvferry._bench.serving.server import Server
from kvferry._bench.serving.workloads import Sizes

# The gaps are for the ports that SGLang derives from a server's.
_ports = free_ports(range(12000, 32000, 32))


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def running(*arguments, ready, **options):
    """Runs a Python program. The `with` block starts once `ready()` no longer raises."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            deadline = time.monotonic() + 240
            while True:
                try:
                    ready()
                    break
                except (OSError, kv.PeerLost):
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.1)
            yield process
        finally:
            kill_tree(process.pid)


def served_store(address, *more):
    options = ("--host-bytes", "64MiB", "--page-tokens", 32, *more)
    return running(
        "-m", "kvferry", "serve", address, *options, ready=lambda: kv.Store.connect(address).close()
    )


def free_port():
    return next(_ports)


@dataclass
class HttpServer:
    """A subclass has the `prefix` of its metrics' names."""

    port: int

    def request(self, method, path, **arguments):
        url = f"http://127.0.0.1:{self.port}/{path}"
        response = requests.request(method, url, timeout=120, **arguments)
        if not response.ok:
            print(response.text)
        response.raise_for_status()
        return response

    def get(self, path):
        return self.request("GET", path).text

    def is_up(self):
        try:
            return self.request("GET", "health").ok
        except requests.ConnectionError:
            return False

    def post(self, path, body=None):
        return self.request("POST", path, json=body)

    def metric(self, name, **labels):
        """Summed over the series that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("metrics"))
            for sample in family.samples
            if sample.name == f"{self.prefix}:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no {name}"
        return sum(values)


SMALL_WORKLOADS = Sizes(
    prompts=(300,),
    chats=2,
    chat_tokens=270,
    turn_tokens=10,
    reply_tokens=2,
    short_prompts=4,
    short_prompt_tokens=8,
    long_reply_tokens=8,
    decoders=2,
    handoffs=2,
    context=512,
)


@contextmanager
def as_benchmark_server(process, name, arguments, port, log):
    """Lets the serving benchmark use an engine that a fork server has started."""
    log.touch()
    status = SimpleNamespace(poll=lambda: process.exitcode, returncode="unknown")
    try:
        yield Server(name, arguments, port, status, log)
    finally:
        kill_tree(process.pid)
