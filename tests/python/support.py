"""Markers and helpers that several test files need."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import pytest

import kvferry as kv
from kvferry._libraries import packaged_nixl

needs_gpu = pytest.mark.skipif(kv.gpu_count() == 0, reason="there is no GPU, or no CUDA build")
needs_nixl = pytest.mark.skipif(not packaged_nixl(), reason="the nixl wheel is not installed")

TRANSPORTS = ["auto", "tcp", pytest.param("nixl", marks=needs_nixl)]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_ports(candidates):
    """Iterates over the candidates that are free, again and again. They should be below 32768: from
    there on, the system may give a port to any socket before the test's server listens on it."""
    # Nothing reserves a port, so test runs that share a machine start at different places.
    ports = islice(cycle(candidates), secrets.randbelow(len(candidates)), None)
    return filter(_is_free, ports)  # Threads share this, which a generator would not allow.


def _has_stopped(thread):
    with suppress(FileNotFoundError, ProcessLookupError):  # The thread may just have ended.
        return "(stopped)" in (thread / "status").read_text()
    return False


def suspend(pid):
    """Returns once every thread has stopped. After SIGSTOP they run on until one of them has taken
    the signal, which on a busy machine leaves time for a whole transfer."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: all(map(_has_stopped, Path(f"/proc/{pid}/task").iterdir())))


def resume(pid):
    os.kill(pid, signal.SIGCONT)


@contextmanager
def stopped(pid):
    suspend(pid)
    try:
        yield
    finally:
        resume(pid)


def run_python(*arguments):
    """Runs an interpreter that can import the modules beside this one."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
