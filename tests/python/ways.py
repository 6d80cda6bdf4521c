"""Every way that bytes can take between two processes."""

from dataclasses import dataclass, replace

import pytest
from oracle import HND, Layout, Shape
from support import eventually, needs_gpu, needs_nixl

SOURCE = Layout((Shape("k", dims=(256,)), Shape("index", heads=None)), range(600))
DESTINATION = replace(SOURCE, tensor=(1, 2), order=HND, block_rows=5, seed=1)


@dataclass(frozen=True)
class Way:
    transport: str
    memory: str = "numpy"
    path: str = "staged"

    def open(self, peer, **options):
        usual = {"transport": self.transport, "path": self.path, "arena_bytes": 64 << 10}
        return peer.open(**usual | options)

    def join(self, sender, receiver, **options):
        """Gives both an agent and a cache, and returns the sender's address."""
        sender.hold(SOURCE, self.memory, request=0)
        receiver.hold(DESTINATION, self.memory)
        self.open(receiver, **options)
        return self.open(sender, **options)

    def move(self, sender, receiver, address, key, request):
        """A transfer that must succeed, and leave nothing behind."""
        sender.fill(request)
        sender.send(key)
        receiver.receive(key, address)
        assert receiver.wait(key).path == sender.wait(key).path == self.path
        receiver.check(request)
        for peer in (sender, receiver):
            await_rest(peer)


def await_rest(peer):
    eventually(lambda: (stats := peer.stats()).arena_bytes_in_use == stats.open_transfers == 0)


def begin(sender, receiver, address, key, **options):
    """Moves the first layer. Then neither process has a kernel running, so it may be signalled."""
    sender.send(key, ready=False, **options)
    receiver.receive(key, address)
    sender.ready(key, layers=0)
    receiver.await_first_layer()


ON_THE_HOST = [
    pytest.param(Way("ucx"), id="ucx"),
    pytest.param(Way("tcp"), id="tcp"),
    pytest.param(Way("nixl"), id="nixl", marks=needs_nixl),
]
WAYS = [
    *ON_THE_HOST,
    pytest.param(Way("ucx", "cuda", "direct"), id="gpu-direct", marks=needs_gpu),
    pytest.param(Way("ucx", "cuda"), id="gpu-ucx", marks=needs_gpu),
    pytest.param(Way("nixl", "cuda"), id="gpu-nixl", marks=[needs_gpu, needs_nixl]),
]
