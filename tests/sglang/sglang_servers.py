"""Starts real SGLang servers on the CPU, and talks to them as a client or a router would."""

import json
import multiprocessing
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from engine_support import HttpServer, free_port, kill_tree
from support import eventually

# Of the dense model: layers, K and V, heads, dims, and float32.
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4
CPU_FLAGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "dtype": "float32",
    "page_size": 16,
    "max_total_tokens": 2048,
    "context_length": 512,
    "max_running_requests": 4,
    "mem_fraction_static": 0.9,
    "enable_metrics": True,
    "sleep_on_idle": True,
    "host": "127.0.0.1",
    "admin_api_key": "admin",
}
STATE_FLAGS = {
    "page_size": 1,
    "max_mamba_cache_size": 32,
    "environment": {"SGLANG_MAMBA_CONV_DTYPE": "float32"},
}
ADMIN = {"Authorization": "Bearer admin"}
_TINY_FLAGS = {"skip_tokenizer_init": True, "chunked_prefill_size": 128, "skip_server_warmup": True}

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["server_process"])
_threads = ThreadPoolExecutor(32)


class StartError(Exception):
    pass


@dataclass
class Answer:
    tokens: list
    logprobs: list
    reason: str
    cached: int


def as_flags(options):
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None:
            flags += [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def write_log_in(folder):
    with Path(folder, "log").open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


def _serve(flags, environment, folder):
    from server_process import serve

    write_log_in(folder)
    serve(flags, environment, folder)


def fork_server(flags, environment, folder):
    """The server's log is the file `log` in the folder."""
    process = _processes.Process(target=_serve, args=(flags, environment, folder))
    process.start()
    return process


class Client(HttpServer):
    prefix = "sglang"

    def post(self, path, body=None):
        return self.request("POST", path, json=body, headers=ADMIN)

    def generate(self, prompt, length, **more):
        sampling = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | more
        found = self.post("generate", body).json()["meta_info"]
        chosen = found.get("output_token_logprobs", [])
        return Answer(
            [entry[1] for entry in chosen],
            [entry[0] for entry in chosen],
            found["finish_reason"]["type"],
            found["cached_tokens"],
        )

    def count(self, name, **labels):
        return self.metric(f"kvferry_{name}_total", **labels)

    def flush(self):
        """SGLang refuses until it is idle, so this also shows that nothing holds a page."""
        url = f"http://127.0.0.1:{self.port}/flush_cache"
        eventually(lambda: requests.post(url, headers=ADMIN, timeout=60).ok)

    def restored_tokens(self, oracle, prompt, length=3, **request):
        """Flushes SGLang's own cache, checks an answer, and returns the tokens that were loaded."""
        self.flush()
        answer = self.generate(prompt, length, **request)
        oracle.check(prompt, answer)
        self.flush()
        return answer.cached


class Server(Client):
    """It starts in the background. Keyword arguments are SGLang's flags."""

    default_flags = CPU_FLAGS
    launch = staticmethod(fork_server)

    def __init__(self, model, environment=(), **options):
        super().__init__(free_port())
        self._folder = TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        if isinstance(options.get("kvferry"), dict):
            # A busy machine may not answer a lookup in the default time.
            options["kvferry"] = {"lookup_timeout": 30} | options["kvferry"]
        own = {"model_path": model, "port": self.port, "nccl_port": free_port()}
        self.options = self.default_flags | _TINY_FLAGS | own | options
        self.port = self.options["port"]
        ranks = options.get("tp_size", 1) * options.get("pp_size", 1)
        environment = {
            "TMPDIR": self._folder.name,
            "PROMETHEUS_MULTIPROC_DIR": self._folder.name,
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0-1"] * ranks),
        } | dict(environment)
        self.process = self.launch(as_flags(self.options), environment, self._folder.name)

    def started(self):
        deadline = time.monotonic() + 240
        while "Uvicorn running on" not in self.log():
            if not self.process.is_alive() or time.monotonic() > deadline:
                raise StartError(self.log())
            time.sleep(0.05)
        eventually(self._is_listening)
        return self

    def _is_listening(self):
        try:
            return self.request("GET", "model_info").ok
        except requests.ConnectionError:
            return False

    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @contextmanager
    def holding_prefill(self):
        """A prompt of over 400 tokens then stops before its last step."""
        marker = Path(self._folder.name, "hold")
        marker.touch()
        try:
            yield
        finally:
            marker.unlink()

    def waited_layers(self):
        """The layers for whose restore the model has waited."""
        return set(map(int, re.findall(r"^waited for layer (\d+)", self.log(), re.M)))

    def identity(self):
        return re.findall(r"model identity (?:is now )?(\S+)", self.log())[-1]

    def kill(self):
        kill_tree(self.process.pid)
        self.process.join()

    def __enter__(self):
        try:
            return self.started()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        print(self.log()[-20000:])
        self._folder.cleanup()


@contextmanager
def together(*servers):
    """Waits for servers that start side by side."""
    with ExitStack() as stack:
        for server in servers:
            stack.push(server)
        yield [server.started() for server in servers]


def prefill_server(model, kind=Server, **options):
    own = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": free_port()}
    return kind(model, disaggregation_transfer_backend="kvferry", **own | options)


def decode_server(model, kind=Server, **options):
    own = {"disaggregation_mode": "decode"}
    if kind.default_flags["device"] == "cpu":  # SGLang's default needs pinned memory.
        own["disaggregation_decode_retraction_backup"] = "cpu_tensor"
    return kind(model, disaggregation_transfer_backend="kvferry", **own | options)


def in_background(call, *arguments, **options):
    return _threads.submit(call, *arguments, **options)


def new_room(prefill):
    """What SGLang's router adds to a request, for both engines."""
    return {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.options["disaggregation_bootstrap_port"],
        "bootstrap_room": random.SystemRandom().getrandbits(62) + 1,
    }


def hand_off(prefill, decode, prompt, length, **request):
    """Decode's answer. Prefill's must be a success too."""
    request = new_room(prefill) | request
    first = in_background(prefill.generate, prompt, length, **request)
    answer = decode.generate(prompt, length, **request)
    first.result()
    return answer


def error_of(call, *arguments, **options):
    """The text of the HTTP error that the call must end with."""
    try:
        answer = call(*arguments, **options)
    except requests.HTTPError as error:
        return error.response.text
    raise AssertionError(f"expected an error, and got {answer}")
