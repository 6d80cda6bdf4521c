"""Orders kvferry's copies after SGLang's kernels, without making the scheduler wait for either."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class SideStream:
    """A stream that only waits. A copy that is given it starts after what it has waited for."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def after(self, *events: Any) -> Any:
        """Returns the stream, or None on a CPU. Events that are None are skipped."""
        for event in events:
            if self.stream is not None and event is not None:
                self.stream.wait_event(event)
        return self.stream


class HostTable:
    """The pages of some slots, on their way from the device."""

    def __init__(self, slots: torch.Tensor, page_size: int) -> None:
        self._page_size = page_size
        self._first_slots = slots[::page_size].to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.current_stream().record_event() if slots.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def pages(self) -> NDArray[np.int64]:
        if self._copied is not None:
            self._copied.synchronize()
        return np.asarray(self._first_slots.numpy() // self._page_size, np.int64)
