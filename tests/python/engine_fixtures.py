"""Fixtures for the tests of all engines. Each engine's conftest.py supplies `models`."""

import pytest
from tiny_models import random_tokens


@pytest.fixture(scope="session")
def dense(models):
    return models("dense")


@pytest.fixture
def tokens(request):
    """Makes prompts that no other test has, so that tests can share engines."""
    return lambda length, seed=0: random_tokens(f"{request.node.nodeid} {seed}", length)


@pytest.fixture
def address(tmp_path):
    return tmp_path / "store.sock"
