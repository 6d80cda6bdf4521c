"""Fast fingerprints of tensors, computed on the tensors' device.

A tensor's bytes are cut into rows of 32-bit words, and each row is reduced to its dot product with
fixed random numbers, modulo 2^64. Two different rows give the same sum with a probability of at
most 2^-32. That tells a trainer's updates apart, but it is not a cryptographic hash.
"""

import hashlib
from functools import cache

import torch

_ROW_WORDS = 1 << 16
_ROW_BYTES = 4 * _ROW_WORDS
# Large batches save launches on a GPU; small batches keep the products in a CPU's cache.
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
        return torch.mv(words.long(), multipliers)  # Faster, but CUDA has no integer mv.
    return (words * multipliers).sum(1)


class Fingerprint:
    """A tensor's fingerprint. The constructor only queues work on the device's stream.

    The tensor may change once that work has finished.
    """

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self._heading = f"{tensor.dtype} {list(tensor.shape)}".encode()
        self._sums = []
        if tensor.numel() and not tensor.is_meta:
            data = tensor.detach().contiguous().view(-1).view(torch.uint8)
            size = _CPU_BATCH_BYTES if device.type == "cpu" else _GPU_BATCH_BYTES
            self._sums = [_row_sums(batch.to(device)) for batch in data.split(size)]

    def digest(self) -> str:
        """Call it only after the stream has finished the constructor's work."""
        sums = torch.cat(self._sums).cpu().numpy().tobytes() if self._sums else b""
        return hashlib.sha256(self._heading + sums).hexdigest()


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view with axes sorted by stride, so that a transposed tensor needs no copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
