"""A rank with a synthetic cache, and a byte-for-byte check that does not rely on kvferry."""

import zlib
from collections.abc import Iterator
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from .. import _baselines, _core
from .._cache import Cache, Plane, Span
from .._errors import Error
from .._models import ITEM_BYTES
from .geometry import BlockSection, RankGeometry, Slab

_FILLER = 0xA5
# Ranks without memory get fake addresses this far apart, so that their arrays never overlap.
_FAKE_BASE_ADDRESSES = cycle(range(1 << 48, 1 << 63, 1 << 48))


class SyntheticRank:
    """One rank's cache. With `device` None it has no memory, and serves only for planning."""

    def __init__(self, geometry: RankGeometry, device: str | None) -> None:
        self.geometry = geometry
        self.buffer = _baselines.Buffer(geometry.size if device else 1, device == "cuda")
        self._base_address = 0 if device else next(_FAKE_BASE_ADDRESSES)
        arrays: dict[BlockSection, dict[int, _core.Array]] = {}
        for slab in geometry.slabs:
            for section in slab.sections:
                arrays.setdefault(section, {})[slab.layer] = self._array(slab, section)
        planes = [_plane(section, layers) for section, layers in arrays.items()]
        self._cache = Cache(planes, model=geometry.model.name, token_shard=geometry.token_shard)
        self._tables = {_group(section): geometry.table(section.plane) for section in arrays}
        self.span = self.part(range(geometry.tokens))

    def part(self, tokens: range) -> Span:
        return self._cache.span(self._tables, tokens)

    def fill(self) -> None:
        """Writes the request, as prefill would."""
        for slab, expected in self._expected_slabs():
            self.buffer.write(slab.offset, expected)

    def clear(self) -> None:
        filler = np.full(max(slab.size for slab in self.geometry.slabs), _FILLER, np.uint8)
        for slab in self.geometry.slabs:
            self.buffer.write(slab.offset, filler[: slab.size])

    def check(self) -> None:
        """Raises unless the request's bytes are right and all others are untouched."""
        for slab, expected in self._expected_slabs():
            actual = np.empty_like(expected)
            self.buffer.read(slab.offset, actual)
            if not np.array_equal(actual.view(np.uint64), expected.view(np.uint64)):
                raise Error(
                    f"{self.geometry.name} has {np.count_nonzero(actual != expected)} wrong bytes "
                    f"in plane '{slab.sections[0].plane.name}', layer {slab.layer}"
                )

    def _array(self, slab: Slab, section: BlockSection) -> _core.Array:
        plane = section.plane
        item = ITEM_BYTES[plane.dtype]
        shape = (slab.blocks, section.rows, section.head_count, plane.dim)
        strides = [stride // item for stride in (slab.block_bytes, *section.strides, item)]
        offset = self._base_address + slab.offset + section.offset
        return self.buffer.array(offset, plane.dtype, item, shape, strides)

    def _expected_slabs(self) -> Iterator[tuple[Slab, NDArray[np.uint8]]]:
        """Each slab's right bytes: filler, with noise by plane, layer, row and head in cells."""
        sections = None
        for slab in self.geometry.slabs:
            if slab.sections != sections:
                sections = slab.sections
                noise, held = np.zeros((2, slab.size), np.uint8)
                for section in sections:
                    self._place_noise(slab, section, noise, held)
                noise[held == 0] = _FILLER
            expected = held & np.uint8(slab.layer % 255 + 1)
            expected ^= noise
            yield slab, expected

    def _place_noise(
        self, slab: Slab, section: BlockSection, noise: NDArray[np.uint8], held: NDArray[np.uint8]
    ) -> None:
        plane, geometry = section.plane, self.geometry
        stop = 1 if plane.state else geometry.tokens // plane.tokens_per_row
        start = (
            max(0, geometry.tokens - plane.window) // plane.tokens_per_row if plane.window else 0
        )
        rank, size = (0, 1) if plane.state else geometry.token_shard[:2]
        rows = np.arange(start, stop)
        rows = rows[rows // section.rows % size == rank]
        blocks = geometry.table(plane)[rows // section.rows // size]
        shape = (slab.blocks, section.rows, section.head_count, section.cell_bytes)
        strides = (slab.block_bytes, *section.strides, 1)
        noise_cells, held_cells = (
            np.ndarray(shape, np.uint8, data, section.offset, strides) for data in (noise, held)
        )
        held_cells[blocks, rows % section.rows] = 0xFF
        for index, head in enumerate(range(section.heads.start, section.heads.stop)):
            random = np.random.default_rng([zlib.crc32(plane.name.encode()), head])
            values = np.frombuffer(random.bytes(stop * section.cell_bytes), np.uint8)
            noise_cells[blocks, rows % section.rows, index] = values.reshape(
                stop, section.cell_bytes
            )[rows]


def _group(section: BlockSection) -> str:
    return "state" if section.plane.state else "tokens"


def _plane(section: BlockSection, layers: dict[int, _core.Array]) -> Plane:
    shape = section.plane
    return Plane(
        shape.name,
        layers,
        heads=None if shape.heads is None else section.heads,
        replicated=shape.heads is None,
        tokens_per_row=shape.tokens_per_row,
        window=shape.window,
        state=shape.state,
        group=_group(section),
    )
