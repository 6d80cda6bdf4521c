"""A stand-in for the forward pass: writes predictable bytes to a cache, and checks them."""

import zlib
from itertools import accumulate

import numpy as np
import torch

_CHOICES = 1 << 22
_NOISE = np.random.default_rng(0).integers(0, 256, _CHOICES + 8192, np.uint8)


def prefix_hashes(tokens):
    """For each position, a hash of the tokens up to and including it."""
    hashes = accumulate(tokens, lambda before, token: zlib.crc32(bytes([token]), before), initial=1)
    return np.array(list(hashes)[1:], np.int64)


class KnownBytes:
    """One layer's cache on one rank. A row depends on its tokens, its layer and its global head."""

    def __init__(self, path, layout, tensor, size, rank):
        self._path, self._layout = path, layout
        self.array = tensor.view(torch.uint8).numpy()
        held = max(1, layout.heads // size) * layout.slots_per_head
        first = rank * layout.heads // size * layout.slots_per_head
        self._slots = range(first, first + held)
        assert (self.array.shape[1], self.array.shape[3]) == (held, sum(layout.widths)), path

    def write(self, hashes, table, tokens):
        ratio = self._layout.tokens_per_row
        rows = np.arange(tokens.start // ratio, tokens.stop // ratio)
        for slot in self._slots:
            self.array[self._index(table, rows, slot)] = self._expected(hashes, rows, slot)

    def check(self, hashes, table, position):
        """Checks every earlier row that the token at `position` may read."""
        window = self._layout.window
        first = 0 if window is None else max(0, position - window + 1)
        rows = np.arange(first, position // self._layout.tokens_per_row)
        for slot in self._slots:
            found = self.array[self._index(table, rows, slot)]
            wrong = rows[(found != self._expected(hashes, rows, slot)).any(axis=1)]
            assert not len(wrong), f"{self._path}, slot {slot}: rows {wrong} are wrong"

    def _expected(self, hashes, rows, slot):
        last_tokens = (rows + 1) * self._layout.tokens_per_row - 1
        choices = hashes[last_tokens] ^ zlib.crc32(f"{self._path} {slot}".encode())
        runs = np.lib.stride_tricks.sliding_window_view(_NOISE, self.array.shape[3])
        return runs[choices % _CHOICES]

    def _index(self, table, rows, slot):
        _, _, block_rows, row_bytes = self.array.shape
        blocks, within = np.asarray(table)[rows // block_rows], rows % block_rows
        local = slot - self._slots.start
        if len(self._layout.widths) == 1:
            return blocks, local, within
        first, second = self._layout.widths
        values = within[:, None] * first + np.arange(first)
        scales = block_rows * first + within[:, None] * second + np.arange(second)
        return blocks[:, None], local, *np.divmod(np.hstack([values, scales]), row_bytes)
