"""Every combination of lane and memory for a transfer between two processes."""

from dataclasses import dataclass, replace

import pytest
from oracle import HND, Layout, LogicalPlane
from support import eventually, needs_gpu, needs_nixl

SOURCE = Layout((LogicalPlane("k", dims=(256,)), LogicalPlane("index", heads=None)), range(600))
DESTINATION = replace(SOURCE, tensor=(1, 2), order=HND, block_rows=5, seed=1)


@dataclass(frozen=True)
class Route:
    transport: str
    memory: str = "numpy"
    path: str = "staged"

    @property
    def lane(self):
        on_one_host = "shared_memory" if self.transport == "auto" else self.transport
        return "direct" if self.path == "direct" else on_one_host

    def open(self, peer, **options):
        usual = {"transport": self.transport, "path": self.path, "arena_bytes": 64 << 10}
        return peer.open(**usual | options)

    def connect(self, sender, receiver, **options):
        """Gives each peer an agent and a cache, and returns the sender's address."""
        sender.new_cache(SOURCE, self.memory, request=0)
        receiver.new_cache(DESTINATION, self.memory)
        self.open(receiver, **options)
        return self.open(sender, **options)

    def move(self, sender, receiver, address, key, request):
        """Runs a transfer that must succeed and leave both agents idle."""
        sender.fill(request)
        sender.send(key)
        receiver.receive(key, address)
        assert receiver.wait(key).lane == sender.wait(key).lane == self.lane
        receiver.check(request)
        for peer in (sender, receiver):
            await_idle(peer)


def await_idle(peer):
    eventually(lambda: (stats := peer.stats()).arena_bytes_in_use == stats.open_transfers == 0)


def start_transfer(sender, receiver, address, key, **options):
    """Moves only the first layer. No kernel runs afterwards, so either peer may be signalled."""
    sender.send(key, ready=False, **options)
    receiver.receive(key, address)
    sender.ready(key, layers=0)
    receiver.await_first_layer()


HOST_ROUTES = [
    pytest.param(Route("auto"), id="shared-memory"),
    pytest.param(Route("tcp"), id="tcp"),
    pytest.param(Route("nixl"), id="nixl", marks=needs_nixl),
]
ROUTES = [
    *HOST_ROUTES,
    pytest.param(Route("auto", "cuda", "direct"), id="gpu-direct", marks=needs_gpu),
    pytest.param(Route("auto", "cuda"), id="gpu-shared-memory", marks=needs_gpu),
    pytest.param(Route("tcp", "cuda"), id="gpu-tcp", marks=needs_gpu),
    pytest.param(Route("nixl", "cuda"), id="gpu-nixl", marks=[needs_gpu, needs_nixl]),
]
