"""Fingerprints of tensors, taken on their device at a good part of its memory's speed.

A tensor's bytes are cut into rows of 32-bit words, and each row is reduced to its dot product with
fixed random numbers, modulo 2^64. Two different rows give the same sum with a chance of at most
2^-32. That tells a trainer's updates apart; it would not stop a forger.
"""

import hashlib
from functools import cache

import torch

_ROW_WORDS = 1 << 16
_ROW_BYTES = 4 * _ROW_WORDS
# A GPU wants few launches, and a CPU wants the products to stay in its cache.
_GPU_BATCH_BYTES, _CPU_BATCH_BYTES = 128 * _ROW_BYTES, 2 * _ROW_BYTES


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    stream = hashlib.shake_128(b"kvferry fingerprint").digest(8 * _ROW_WORDS)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).to(device)


def _row_sums(data: torch.Tensor) -> torch.Tensor:
    if len(data) % _ROW_BYTES or data.data_ptr() % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % _ROW_BYTES)])
    words, multipliers = data.view(torch.int32).view(-1, _ROW_WORDS), _multipliers(data.device)
    if data.is_cpu:
        return torch.mv(words.long(), multipliers)  # Faster, and CUDA has none for integers.
    return (words * multipliers).sum(1)


class Fingerprint:
    """Making one only queues work on the device's stream. The tensor may change after that work."""

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self._heading = f"{tensor.dtype} {list(tensor.shape)}".encode()
        self._sums = []
        if tensor.numel() and not tensor.is_meta:
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            size = _CPU_BATCH_BYTES if device.type == "cpu" else _GPU_BATCH_BYTES
            self._sums = [_row_sums(batch.to(device)) for batch in data.split(size)]

    def digest(self) -> str:
        """Only once the stream has done that work."""
        sums = torch.cat(self._sums).cpu().numpy().tobytes() if self._sums else b""
        return hashlib.sha256(self._heading + sums).hexdigest()


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if the tensor is only transposed, so that nothing is copied."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
