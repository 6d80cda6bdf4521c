"""Busy CUDA streams, for tests of stream ordering."""

from contextlib import contextmanager

import torch

_BUSY_CYCLES = 400_000_000  # About 0.2 s.


@contextmanager
def busy_stream():
    """Switches to a new stream that is busy for about 0.2 s, so that later work queues up."""
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_BUSY_CYCLES)
        yield stream


def assign(destination, source, only_layer=None):
    """Enqueues a copy of one rank's GPU memory over another's, without waiting."""
    for (_, layer, to), (*_, origin) in zip(destination.arrays(), source.arrays(), strict=True):
        if only_layer in (None, layer):
            to.copy_(origin, non_blocking=True)
