"""Markers and helpers that several test files need."""

import subprocess
import sys
import time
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
