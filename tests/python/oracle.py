"""Test caches, and the expected value of each of their bytes, computed with NumPy alone."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

import kvferry as kv

FILLER = 0xA5


@dataclass(frozen=True)
class LogicalPlane:
    """A plane of the logical array. Without heads it is replicated."""

    name: str
    heads: int | None = 4
    dims: tuple[int, ...] = (16,)
    dtype: str = "int16"
    tokens_per_row: int = 1
    window: int | None = None
    state: bool = False


@dataclass(frozen=True)
class Layout:
    """One rank's share of the planes, and where it keeps them."""

    shapes: tuple[LogicalPlane, ...] = (
        LogicalPlane("k"),
        LogicalPlane("v"),
        LogicalPlane("index", heads=None),
    )
    tokens: range = range(100)
    layers: range = range(3)
    tensor: tuple[int, int] = (0, 1)
    token_shard: tuple[int, int, int] = (0, 1, 1)
    block_rows: int = 8
    blocks_per_entry: int = 1
    order: tuple[str, ...] = ("block", "token", "head", "dim0", "dim1")
    padded: tuple[str, ...] = ()
    backwards: tuple[str, ...] = ()
    offset: int = 0
    seed: int = 0


def content(shape, layer, rows, heads, request):
    """The logical array, as [row, head, *dims]. Any two cells almost certainly differ."""
    size = math.prod(shape.dims) * np.dtype(shape.dtype).itemsize
    cells = np.empty((len(rows), len(heads), size), np.uint8)
    for index, head in enumerate(heads):
        random = np.random.default_rng([zlib.crc32(shape.name.encode()), layer, head, request])
        count = max(rows, default=0) + 1
        cells[:, index] = np.frombuffer(random.bytes(count * size), np.uint8).reshape(-1, size)[
            rows
        ]
    return cells.view(shape.dtype).reshape(len(rows), len(heads), *shape.dims)


class Placement:
    """Where a rank keeps one plane, within a flat array for each layer."""

    def __init__(self, shape, layout):
        self.shape, self.layout = shape, layout
        rank, size = layout.tensor
        total = shape.heads or 1
        start = rank * total // size
        self.heads = range(start, start + max(1, total // size))
        self.block_rows = 1 if shape.state else layout.block_rows
        self.split = 1 if shape.state else layout.blocks_per_entry
        entries = 3 + (0 if shape.state else layout.tokens.stop // (self.block_rows * self.split))
        table = np.random.default_rng(layout.seed).permutation(entries)
        self.table = table[:1] if shape.state else table

        extents = {"block": entries * self.split, "token": self.block_rows, "head": len(self.heads)}
        extents |= {f"dim{i}": extent for i, extent in enumerate(shape.dims)}
        self.offset, self.length, strides = layout.offset, 1, {}
        for axis in filter(extents.__contains__, reversed(layout.order)):
            strides[axis] = self.length
            if axis in layout.backwards:
                self.offset += self.length * (extents[axis] - 1)
                strides[axis] *= -1
            self.length *= extents[axis] + (axis in layout.padded)
        self.length += layout.offset + 3
        self.extents, self.strides = list(extents.values()), [strides[axis] for axis in extents]

    def blank(self):
        item = np.dtype(self.shape.dtype).itemsize
        return np.full(self.length * item, FILLER, np.uint8).view(self.shape.dtype)

    def view(self, flat):
        """Views a flat array as [block, token, head, *dims]."""
        if not isinstance(flat, np.ndarray):
            return flat.as_strided(self.extents, self.strides, self.offset)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.extents, flat.dtype, flat, self.offset * flat.itemsize, strides)

    def rows(self):
        """The logical rows that the rank holds, and their positions among the rank's own rows."""
        shape, tokens = self.shape, self.layout.tokens
        if shape.state:
            return np.array([0]), np.array([0])
        start = max(0, tokens.stop - shape.window) if shape.window else tokens.start
        rank, size, run = self.layout.token_shard
        rows = np.arange(tokens.stop // shape.tokens_per_row)
        own = rows[rows * shape.tokens_per_row // run % size == rank]
        positions = np.flatnonzero(own >= start // shape.tokens_per_row)
        return own[positions], positions

    def image(self, layer, request):
        flat = self.blank()
        rows, positions = self.rows()
        entry, within = np.divmod(positions, self.block_rows * self.split)
        blocks = self.table[entry] * self.split + within // self.block_rows
        cells = content(self.shape, layer, rows, self.heads, request)
        self.view(flat)[blocks, within % self.block_rows] = cells
        return flat

    def plane(self, flats):
        shape = self.shape
        heads = shape.heads and kv.Heads(self.heads.start, self.heads.stop, shape.heads)
        entry_tokens = self.split * self.block_rows * shape.tokens_per_row
        # A state plane's token axis would count as part of its row.
        index = (slice(None), 0) if shape.state else ...
        return kv.Plane(
            shape.name,
            {layer: self.view(flat)[index] for layer, flat in flats.items()},
            axes=("block head" if shape.state else "block token head") + " dim" * len(shape.dims),
            heads=heads,
            replicated=heads is None,
            tokens_per_row=shape.tokens_per_row,
            window=shape.window,
            state=shape.state,
            group=shape.name,
            block_tokens=entry_tokens if self.split > 1 else None,
        )


def _allocate(flat, memory):
    if memory == "numpy":
        return flat
    import torch

    tensor = torch.from_numpy(flat)
    return tensor.pin_memory() if memory == "pinned" else tensor.to(memory)


class Rank:
    """A cache full of filler. `memory` is "numpy", "pinned" or a PyTorch device."""

    def __init__(self, layout=None, memory="numpy"):
        self.layout = layout = layout or Layout()
        self.placements = [Placement(shape, layout) for shape in layout.shapes]
        self.flats = {
            place: {layer: _allocate(place.blank(), memory) for layer in layout.layers}
            for place in self.placements
        }
        planes = [place.plane(flats) for place, flats in self.flats.items()]
        self.cache = kv.Cache(planes, model="test", token_shard=layout.token_shard)
        self.tables = {place.shape.name: place.table for place in self.placements}
        self.span = self.cache.span(self.tables, layout.tokens)

    def arrays(self):
        for place, flats in self.flats.items():
            for layer, flat in flats.items():
                yield place, layer, flat

    def fill(self, request=0):
        for place, layer, flat in self.arrays():
            image = place.image(layer, request)
            flat[:] = image if isinstance(flat, np.ndarray) else _allocate(image, "cpu")
        return self

    def differences(self, request=0, only=lambda name, layer: True):
        """Where the request's cells are wrong, or another byte is no longer filler."""
        found = []
        for place, layer, flat in self.arrays():
            name = place.shape.name
            expected = place.image(layer, request) if only(name, layer) else place.blank()
            actual = flat if isinstance(flat, np.ndarray) else flat.cpu().numpy()
            if (wrong := np.flatnonzero(actual != expected)).size:
                found.append(f"{name}, layer {layer}: wrong items at {wrong}")
        return found

    def check(self, request=0, only=lambda name, layer: True):
        found = self.differences(request, only)
        assert not found, found

    def check_untouched(self):
        self.check(only=lambda name, layer: False)


HND = ("block", "head", "token", "dim0", "dim1")
