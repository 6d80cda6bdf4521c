"""Hypothesis profiles, and fixtures for agents, peer processes and the command line."""

import pytest
from hypothesis import HealthCheck, settings
from peer import Peer

import kvferry as kv
from kvferry._main import main

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=100, suppress_health_check=HealthCheck
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")


@pytest.fixture
def sender():
    with kv.Agent() as agent:
        yield agent


@pytest.fixture
def receiver():
    with kv.Agent() as agent:
        yield agent


@pytest.fixture(scope="session")
def processes():
    started = [Peer(), Peer()]
    yield started
    for peer in started:
        peer.kill()


@pytest.fixture
def peers(processes):
    """Two other processes. Tests share them, since importing PyTorch takes seconds."""
    yield processes
    for index, peer in enumerate(processes):
        if peer.process.is_alive():
            peer.resume()
            peer.close()
        else:
            processes[index] = Peer()


@pytest.fixture
def cli(capsys):
    """Runs the command, checks its status, and returns its stdout, or its stderr if it fails."""

    def run(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else out

    return run


@pytest.fixture
def address(tmp_path):
    return tmp_path / "a store.sock"
