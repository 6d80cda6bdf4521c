"""The environment of the test engines, and fixtures for models and prompts."""

import os
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytest.register_assert_rewrite("sglang_servers", "tiny_models")

_settings = TemporaryDirectory()

# Engines stay on loopback, and keep their secret out of the user's folder. They come from a fork
# server, which finds this folder only through PYTHONPATH.
os.environ.pop("KVFERRY_SECRET", None)
os.environ |= {
    "XDG_CONFIG_HOME": _settings.name,
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": "none",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PROMETHEUS_MULTIPROC_DIR": _settings.name,  # Its client looks for it on import.
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
}

from engine_fixtures import address, dense, tokens  # noqa: E402, F401
from tiny_models import TinyModel  # noqa: E402


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from a kind of model to that model, built on first use."""
    return cache(lambda kind: TinyModel.make(kind, tmp_path_factory.mktemp(kind)))
