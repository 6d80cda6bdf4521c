"""The `cluster` suite's baseline, as a program for one host: Mooncake reads one contiguous object.

    python -m kvferry._bench.mooncake_reads MASTER HOST BYTES

It puts the object, and then reads it once for each line of its input, and prints the seconds.
"""

import sys
import time

import numpy as np

from .._cluster.mooncake import ClusterOptions, Mooncake
from .._core import TierStatus
from .._errors import Error


def main(master: str, host: str, size: int) -> None:
    client, memory = Mooncake(ClusterOptions(master, host)), np.ones(size, np.uint8)
    whole = ["kvferry-baseline"], [memory.ctypes.data], [size]
    if not client.join(memory.ctypes.data, size) or client.put(*whole) != [TierStatus.ok]:
        raise Error("Mooncake did not take the baseline's object")
    for _ in sys.stdin:
        start = time.perf_counter()
        if client.get(*whole) != [TierStatus.ok]:
            raise Error("Mooncake did not return the baseline's object")
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
