from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from models import Model, random_tokens


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """By kind."""
    return cache(lambda kind: Model.make(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def dense(models):
    return models("dense")


@pytest.fixture
def tokens(request):
    """Makes prompts that no other test has, so that tests can share engines."""
    return lambda length, seed=0: random_tokens(f"{request.node.nodeid} {seed}", length)


@pytest.fixture
def address():
    with TemporaryDirectory() as folder:  # pytest's own is too long for a socket.
        yield Path(folder) / "store.sock"
