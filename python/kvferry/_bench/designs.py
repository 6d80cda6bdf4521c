"""The `designs` suite: four ways to move one request from a prefill rank to a decode rank."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from .._cli import console
from .._cli.cluster import Cluster
from .._cli.geometry import BlockSection, RankGeometry, Slab
from .._libraries import packaged_ucx
from .local import elected_sources
from .peers import BaselineWorker, UcxPair
from .results import BenchSetup, Result, ShowProgress
from .timing import PlainCopy, medians, wall_seconds
from .transfers import timed


def _torch_seconds(source: RankGeometry, destination: RankGeometry, device: str) -> float | None:
    """Times PyTorch indexing of whole blocks, layer by layer, in one process with no transport.

    Returns None if PyTorch is missing or cannot express the move.
    """
    simple = all(plane.window is None for plane in source.model.planes)
    if not simple or source.token_shard != destination.token_shard or find_spec("torch") is None:
        return None
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None

    def cells(slab: Slab, section: BlockSection) -> Any:
        word = 2 if section.cell_bytes % 2 == 0 else 1  # As a bf16 tensor would be indexed.
        shape = (slab.blocks, section.rows, section.head_count, section.cell_bytes // word)
        strides = [stride // word for stride in (slab.block_bytes, *section.strides, word)]
        dtype = torch.bfloat16 if word == 2 else torch.uint8
        return torch.ones(slab.size // word, dtype=dtype, device=device).as_strided(shape, strides)

    used = -(-destination.tokens // (destination.block_tokens * destination.layout.context))
    held = {(slab.layer, s.plane): (slab, s) for slab in source.slabs for s in slab.sections}
    copies = []
    for slab in destination.slabs:
        for section in slab.sections:
            source_slab, source_section = held[slab.layer, section.plane]
            heads = cells(source_slab, source_section).narrow(
                2, section.heads.start - source_section.heads.start, section.head_count
            )
            tables = [
                torch.tensor(rank.table(section.plane)[:used], device=device)
                for rank in (source, destination)
            ]
            copies.append((heads, cells(slab, section), *tables))

    def work() -> None:
        for origin, target, origin_blocks, target_blocks in copies:
            target[target_blocks] = origin[origin_blocks]

    return medians(wall_seconds, [work], device)[0]


def designs_suite(setup: BenchSetup, progress: ShowProgress) -> Iterator[Result]:
    sources, destination = elected_sources(setup.scenario), setup.scenario.destinations[0]
    if len(sources) != 1:
        console.note("designs: left out, since they need a decode rank that has just one source")
        return
    size = setup.scenario.bytes
    plain = PlainCopy(size, setup.device).seconds()

    def result(name: str, seconds: float, operations: int) -> Result:
        return Result(
            name, size, seconds, "plain copy", plain, {"transport operations": operations}
        )

    with Cluster(sources, [destination], setup.device, BaselineWorker) as cluster:
        cluster.fill()
        padded = size + 64 * len(setup.scenario.model.planes) * destination.layout.context
        if packaged_ucx():
            pair = UcxPair(cluster, sources[0], destination, padded, setup.device)
            progress("designs: staging from a pointer list")
            cluster.clear()
            listed = pair.seconds("listed")
            cluster.check()
            progress("designs: a transport operation for each fragment")
            cluster.clear()
            yield result("an operation for each fragment", *pair.once("fragments"))
            cluster.check()
            yield result("staging from a pointer list", listed, 1)
        else:
            console.note("designs: those on UCX are left out; they need kvferry[bench]")
        progress("designs: staging from a plan")
        seconds, stats = timed(cluster, setup, "staged")
        yield result("staging from a plan (kvferry)", seconds, stats.chunks)
    progress("designs: PyTorch indexing")
    indexed = _torch_seconds(sources[0], destination, setup.device)
    if indexed is None:
        progress(
            "designs: PyTorch is left out; it needs torch, equal blocks on both sides and no window"
        )
    else:
        yield result("PyTorch indexing, in one process", indexed, 0)
