"""kv.copy between random layouts, against the oracle."""

from dataclasses import replace
from itertools import pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import Layout, LogicalPlane, Rank
from support import needs_gpu

import kvferry as kv

LAYERS = 3
AXES = Layout().order


@st.composite
def shapes(draw, name):
    kinds = [{}, {}, {"tokens_per_row": 2}, {"tokens_per_row": 4}, {"state": True}]
    kinds += [{"window": 5}, {"window": 16, "tokens_per_row": 2}]
    return LogicalPlane(
        name,
        heads=draw(st.sampled_from([4, 2, 1, None])),
        dims=draw(st.sampled_from([(16,), (64,), (1,), (7,), (), (2, 8), (3, 5)])),
        dtype=draw(st.sampled_from(["int16", "uint8", "int32", "int64"])),
        **draw(st.sampled_from(kinds)),
    )


@st.composite
def sides(draw, planes, tokens, backwards):
    """All ranks of one parallel layout."""
    some_axes = st.lists(st.sampled_from(AXES), max_size=2).map(tuple)
    common = Layout(
        planes,
        tokens,
        block_rows=draw(st.sampled_from([1, 2, 3, 8, 33])),
        blocks_per_entry=draw(st.sampled_from([1, 1, 2, 3])),
        order=tuple(draw(st.just(AXES) | st.permutations(AXES))),
        padded=draw(some_axes),
        backwards=draw(some_axes) if backwards else (),
        offset=draw(st.sampled_from([0, 1, 16])),
    )
    tensor = draw(st.sampled_from([1, 2, 4]))
    context = draw(st.sampled_from([1, 1, 2, 3]))
    run = draw(st.integers(1, 5)) * max(plane.tokens_per_row for plane in planes)
    stages = pairwise(draw(st.sampled_from([(0, LAYERS), (0, 1, LAYERS)])))
    return [
        replace(
            common, layers=range(*stage), tensor=(t, tensor), token_shard=(c, context, run), seed=i
        )
        for i, (stage, t, c) in enumerate(product(stages, range(tensor), range(context)))
    ]


@st.composite
def moves(draw, backwards=True):
    planes = tuple(draw(shapes(name)) for name in "abc"[: draw(st.integers(1, 3))])
    stop = draw(st.integers(1, 90))
    start = draw(st.just(0) | st.integers(0, stop - 1))
    anchored = any(plane.state or plane.window for plane in planes)
    held = range(draw(st.integers(0, start)), stop + (0 if anchored else draw(st.integers(0, 9))))
    sources = draw(st.permutations(draw(sides(planes, held, backwards))))
    return sources, draw(st.sampled_from(draw(sides(planes, range(start, stop), backwards))))


def check_move(move, memory):
    sources = [Rank(layout, memory).fill() for layout in move[0]]
    destination = Rank(move[1], memory)
    spans = [source.span for source in sources]
    stats = kv.copy(spans, destination.span)
    destination.check()
    sources[0].check()
    held = sum(
        len(place.rows()[0]) * place.view(place.blank())[0, 0].nbytes
        for place, _, _ in destination.arrays()
    )
    assert stats.bytes == destination.span.bytes == kv.plan(spans, destination.span).bytes == held


@given(moves())
def test_copy_fills_the_span_and_nothing_else(move):
    check_move(move, "numpy")


@needs_gpu
@given(moves(backwards=False))  # PyTorch has no negative strides.
def test_copy_on_the_gpu_fills_the_span_and_nothing_else(move):
    check_move(move, "cuda")


@given(st.sets(st.sampled_from(["k", "v", "index"])), st.sets(st.integers(0, LAYERS + 1)))
def test_a_narrowed_span_moves_only_its_planes_and_layers(planes, layers):
    source, destination = Rank(Layout(tokens=range(9))).fill(), Rank(Layout(tokens=range(9)))
    span = destination.cache.span(destination.tables, 9, planes=planes, layers=layers)
    kv.copy(source.span, span)
    destination.check(only=lambda name, layer: name in planes and layer in layers)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Layout(tensor=(0, 2)), "plane 'k', layer 0, head 2"),
        (Layout(layers=range(2)), "plane 'k', layer 2"),
        (Layout(tokens=range(99)), "99"),
        (Layout(token_shard=(0, 2, 8)), "token 8"),
        (Layout((LogicalPlane("k"), LogicalPlane("v"))), "plane 'index'"),
        (Layout((LogicalPlane("k", dims=(17,)),)), "'k'.* 34 B .* 32 B"),
    ],
)
def test_a_cell_without_a_source_fails_before_a_byte_moves(source, message):
    destination = Rank()
    with pytest.raises(kv.Mismatch, match=message):
        kv.copy(Rank(source).fill().span, destination.span)
    destination.check_untouched()
