"""Computes where a synthetic rank keeps a request. Allocates no cache."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidArgument
from .._models import ITEM_BYTES, Model, PlaneShape
from .._sizes import round_up
from .._spec import Heads
from .layouts import ParallelLayout, RankPosition

_ALIGNMENT = 256


@dataclass(frozen=True)
class BlockSection:
    """One plane's part of each block of a slab."""

    plane: PlaneShape
    heads: Heads
    rows: int
    offset: int
    head_major: bool

    @property
    def cell_bytes(self) -> int:
        return self.plane.dim * ITEM_BYTES[self.plane.dtype]

    @property
    def head_count(self) -> int:
        return self.heads.stop - self.heads.start

    @property
    def stop(self) -> int:
        return self.offset + self.rows * self.head_count * self.cell_bytes

    @property
    def strides(self) -> tuple[int, int]:
        """The byte strides of a row and of a head."""
        cell = self.cell_bytes
        return (cell, self.rows * cell) if self.head_major else (self.head_count * cell, cell)


@dataclass(frozen=True)
class Slab:
    """The blocks of one layer: of one plane, or of several that follow each other in a block."""

    layer: int
    sections: tuple[BlockSection, ...]
    blocks: int
    block_bytes: int
    offset: int

    @property
    def size(self) -> int:
        return self.blocks * self.block_bytes


@dataclass(frozen=True)
class RankGeometry:
    """The memory layout of one rank's cache: its slabs and its block table."""

    role: str
    model: Model
    layout: ParallelLayout
    position: RankPosition
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.role} {self.layout.positions.index(self.position)}"

    @property
    def block_tokens(self) -> int:
        return self.layout.block_tokens or self.model.block_tokens

    @property
    def token_shard(self) -> tuple[int, int, int]:
        return self.position.context, self.layout.context, self.block_tokens

    @property
    def size(self) -> int:
        return self.slabs[-1].offset + self.slabs[-1].size

    @cached_property
    def shuffled_blocks(self) -> NDArray[np.int64]:
        """All block ids, shuffled. The request uses the first ones, and a fifth stay free."""
        needed = -(-self.tokens // (self.block_tokens * self.layout.context))
        return np.random.default_rng(zlib.crc32(self.name.encode())).permutation(
            needed + needed // 4 + 1
        )

    def table(self, plane: PlaneShape) -> NDArray[np.int64]:
        return np.array([1]) if plane.state else self.shuffled_blocks

    @cached_property
    def slabs(self) -> list[Slab]:
        stages, total = self.layout.pipeline, self.model.layers
        if stages > total:
            raise InvalidArgument(
                f"layout '{self.layout.text}' has more stages than the model's {total} layers"
            )
        layers = range(
            self.position.stage * total // stages, (self.position.stage + 1) * total // stages
        )
        slabs, offset = [], 0
        for sections in self._blocks():
            plane = sections[0].plane
            for layer in filter(plane.layers.__contains__, layers):
                blocks = 2 if plane.state else len(self.shuffled_blocks)
                slabs.append(Slab(layer, sections, blocks, round_up(sections[-1].stop, 16), offset))
                offset += round_up(slabs[-1].size, _ALIGNMENT)
        if not slabs:
            raise InvalidArgument(
                f"layout '{self.layout.text}' gives stage {self.position.stage} only layers "
                "that keep no cache; use fewer stages"
            )
        return slabs

    def _blocks(self) -> list[tuple[BlockSection, ...]]:
        blocks: dict[str, list[BlockSection]] = {}
        for plane in self.model.planes:
            if self.block_tokens % plane.tokens_per_row:
                raise InvalidArgument(
                    f"layout '{self.layout.text}' has blocks of {self.block_tokens} tokens; plane "
                    f"'{plane.name}' needs a multiple of {plane.tokens_per_row}"
                )
            heads = Heads(0, 1, 1)
            if plane.heads is not None:
                if self.layout.tensor < plane.heads and plane.heads % self.layout.tensor:
                    raise InvalidArgument(
                        f"layout '{self.layout.text}' cannot divide the {plane.heads} heads "
                        f"of plane '{plane.name}'"
                    )
                heads = Heads.shard(
                    total=plane.heads, size=self.layout.tensor, rank=self.position.tensor
                )
            sections = blocks.setdefault(plane.follows or plane.name, [])
            rows = 1 if plane.state else self.block_tokens // plane.tokens_per_row
            offset = round_up(sections[-1].stop, 4) if sections else 0
            sections.append(BlockSection(plane, heads, rows, offset, self.layout.head_major))
        return [tuple(sections) for sections in blocks.values()]


def ranks_of(role: str, model: Model, layout: ParallelLayout, tokens: int) -> list[RankGeometry]:
    return [RankGeometry(role, model, layout, position, tokens) for position in layout.positions]
