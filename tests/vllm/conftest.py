"""The environment of the test engines, and fixtures for models and prompts."""

import os
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytest.register_assert_rewrite("engines", "tiny_models", "round_trips")

from engine_fixtures import address, dense, tokens  # noqa: E402, F401
from models import Model  # noqa: E402

_settings = TemporaryDirectory()

# Engines stay on loopback, send no usage stats, and keep their secret out of the user's folder.
# Each runs in the process that steps it. Those processes come from a fork server, which finds this
# folder only through PYTHONPATH.
os.environ.pop("KVFERRY_SECRET", None)
os.environ |= {
    "XDG_CONFIG_HOME": _settings.name,
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For `apply_model`.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Tuning the kernels for state takes minutes.
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from a kind of model to that model, built on first use."""
    return cache(lambda kind: Model.make(kind, tmp_path_factory.mktemp(kind)))
