"""A bad argument raises a kv.Error that is also a ValueError, and names the value."""

import pickle
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvferry as kv

ARRAY = np.zeros((4, 8, 2, 16), np.float16)
HUGE = 1 << 70


def plane(name="k", layers=(ARRAY,), **options):
    return kv.Plane(name, layers, **{"heads": kv.Heads(0, 2, 2), **options})


def span(blocks=(0, 1), tokens=16, **options):
    return kv.Cache([plane()]).span(blocks, tokens, **options)


@cache
def agent():
    return kv.Agent()


def send(key="key", **options):
    return agent().send(key, span(), **options)


def receive(sources=None, **options):
    return agent().receive(
        "key", span(), agent().address if sources is None else sources, **options
    )


def shard(token_shard):
    return kv.Cache([plane()], token_shard=token_shard)


def ready(**options):
    with kv.Agent() as own:
        own.send("key", span(), ready=False).ready(**options)


CASES = [
    (lambda: send(meta="text"), "'text'"),
    (lambda: send(meta=bytes(65537)), "65537"),
    (lambda: send(ready=0), "ready"),
    (lambda: ready(layers=-1), "-1"),
    (lambda: ready(layers=1.5), "1.5"),
    (lambda: ready(layers=range(1 << 40)), "layer"),
    (lambda: ready(tokens=-1), "-1"),
    (lambda: ready(tokens=range(0, 8, 2)), "step 1"),
    (lambda: kv.Agent(checksum="yes"), "'yes'"),
    (lambda: kv.Completions().add("handle"), "'handle'"),
    (lambda: kv.Completions().collect("soon"), "'soon'"),
    (lambda: kv.Heads(3, 2, 4), "[3, 2)"),
    (lambda: kv.Heads(0, 2.0, 4), "2.0"),
    (lambda: kv.Heads(0, True, 4), "True"),
    (lambda: kv.Heads(0, 1, HUGE), str(HUGE)),
    (lambda: kv.Heads(0, 1, 10**5000), "total"),
    (lambda: kv.Heads.shard(total=8, size=3, rank=0), "8 heads"),
    (lambda: kv.Heads.shard(total=8, size=0, rank=0), "is 0"),
    (lambda: kv.Heads.shard(total=8, size=2, rank=7), "is 7"),
    (lambda: plane(b"k"), "b'k'"),
    (lambda: plane(""), "name"),
    (lambda: plane("a\0b"), r"a\x00b"),
    (lambda: plane("\ud800"), r"\ud800"),
    (lambda: plane("k" * 5000), "5000"),
    (lambda: plane(layers=ARRAY), "ndarray"),
    (lambda: plane(layers=[]), "no layers"),
    (lambda: plane(layers={"0": ARRAY}), "'0'"),
    (lambda: plane(layers={-3: ARRAY}), "-3"),
    (lambda: plane(layers={1 << 31: ARRAY}), str(1 << 31)),
    (lambda: plane(layers=[[1, 2]]), "[1, 2]"),
    (lambda: plane(layers=[ARRAY[0]]), "[8, 2, 16]"),
    (lambda: plane(layers=[ARRAY[:0]]), "[0, 8, 2, 16]"),
    (lambda: plane(layers=[ARRAY, ARRAY[:, :5]]), "[4, 5, 2, 16]"),
    (lambda: plane(layers=[ARRAY, ARRAY.view(np.int16)]), "int16"),
    (lambda: plane(layers=[ARRAY.astype(">f2")]), "layer 0"),
    (lambda: plane(layers=[ARRAY.astype(object)]), "layer 0"),
    (lambda: plane(layers=[torch.zeros(ARRAY.shape, device="meta")]), "layer 0"),
    (lambda: plane(layers=[torch.zeros(ARRAY.shape).to_sparse()]), "layer 0"),
    (lambda: plane(axes="block tokens head dim"), "'tokens'"),
    (lambda: plane(axes="block head head dim"), "'head' twice"),
    (lambda: plane(axes=["block"]), "['block']"),
    (lambda: plane(heads=None), "replicated"),
    (lambda: plane(replicated=True), "replicated"),
    (lambda: plane(heads=(0, 2)), "(0, 2)"),
    (lambda: plane(heads=kv.Heads(0, 3, 4)), "[0, 3)"),
    (lambda: plane(state="no"), "'no'"),
    (lambda: plane(window=-7), "-7"),
    (lambda: plane(tokens_per_row=0), "is 0"),
    (lambda: plane(block_tokens=12), "12"),
    (lambda: plane(group=1.5), "1.5"),
    (lambda: kv.Cache([]), "planes is 0"),
    (lambda: kv.Cache(None), "None"),
    (lambda: kv.Cache(["k"]), "'k'"),
    (lambda: kv.Cache([plane(), plane()]), "'k'"),
    (lambda: kv.Cache([plane()], model=7), "7"),
    (lambda: shard((0, 2)), "(0, 2)"),
    (lambda: shard((5, 2, 1)), "is 5"),
    (lambda: span([0, 4]), "block 4"),
    (lambda: span([0, -1]), "block -1"),
    (lambda: span([0]), "1 entries"),
    (lambda: span([0, 1.5]), "1.5"),
    (lambda: span([0, HUGE]), str(HUGE)),
    (lambda: span(np.array([0, (1 << 64) - 2], np.uint64)), "entry 1"),
    (lambda: span(range(HUGE)), "range"),
    (lambda: span(range(1 << 60)), "range"),
    (lambda: span([[0], [1, 2]]), "[[0], [1, 2]]"),
    (lambda: span("01"), "'01'"),
    (lambda: span(torch.zeros(2, dtype=torch.int64, device="meta")), "tensor"),
    (lambda: span({"other": [0, 1]}), "'default'"),
    (lambda: span(tokens=-5), "-5"),
    (lambda: span(tokens=16.0), "16.0"),
    (lambda: span(tokens=range(0, 16, 2)), "range(0, 16, 2)"),
    (lambda: span(tokens=range(9, 3)), "[9, 3)"),
    (lambda: span(tokens=range(HUGE)), str(HUGE)),
    (lambda: span(planes=["q"]), "'q'"),
    (lambda: span(layers=3), "3"),
    (lambda: span(layers=np.array(3)), "3"),
    (lambda: span(layers=range(1 << 60)), "65536"),
    (lambda: kv.copy([], span()), "no sources"),
    (lambda: kv.copy(span(), "there"), "'there'"),
    (lambda: kv.copy(np.array(3), span()), "3"),
    (lambda: kv.copy(span(), span([3, 3])), "block 3 twice"),
    (lambda: kv.copy(span(), span([1, 2])), "block 1"),
    (lambda: kv.copy(span(), span([2, 3]), stream="main"), "'main'"),
    (lambda: kv.copy(span(), span([2, 3]), stream=-1), "-1"),
    (lambda: kv.Agent(path="fast"), "'fast'"),
    (lambda: kv.Agent(transport="pigeon"), "'pigeon'"),
    (lambda: kv.Agent(listen="127.0.0.1:99999"), "99999"),
    (lambda: kv.Agent(listen=8080), "8080"),
    (lambda: kv.Agent(arena_bytes=0), "is 0"),
    (lambda: kv.Agent(arena_bytes=17), "17"),
    (lambda: kv.Agent(timeout=-2), "-2"),
    (lambda: kv.Agent(timeout=float("nan")), "nan"),
    (lambda: kv.Agent(timeout=10**400), "1000"),
    (lambda: kv.Agent(timeout=True), "True"),
    (lambda: kv.Agent(ucx_library=0), "is 0"),
    (lambda: send(7), "7"),
    (lambda: send(""), "key"),
    (lambda: send(ttl=-4), "-4"),
    (lambda: send(ttl="1"), "'1'"),
    (lambda: send("waited for").wait("1"), "'1'"),
    (lambda: agent().send("key", None), "None"),
    (lambda: receive([]), "sources is 0"),
    (lambda: receive([8080]), "8080"),
    (lambda: receive("127.0.0.1"), "'127.0.0.1'"),
    (lambda: receive([agent().address] * 2), "twice"),
    (lambda: receive(receivers=0), "is 0"),
    (lambda: receive(receivers=1 << 40), str(1 << 40)),
    (lambda: agent().decline("key", None), "None"),
]


@pytest.mark.parametrize(("call", "named"), CASES, ids=[ascii(named) for _, named in CASES])
def test_a_bad_argument_is_named_in_the_error(call, named):
    with pytest.raises(kv.Error) as caught:
        call()
    assert isinstance(caught.value, ValueError)
    assert named in str(caught.value)


@pytest.mark.parametrize("secret", [b"sesame", "sesame\0", "sesame\ud800"], ids=ascii)
def test_a_bad_secret_is_not_shown(secret):
    with pytest.raises(kv.InvalidArgument, match="secret") as caught:
        kv.Agent(secret=secret)
    assert "sesame" not in str(caught.value)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(SCALARS, SCALARS, max_size=2)
PLANE_OPTIONS = "name layers axes heads format tokens_per_row window state group block_tokens"


@given(st.sampled_from(PLANE_OPTIONS.split()), VALUES)
def test_any_value_makes_a_plane_or_a_kvferry_error(option, value):
    try:
        assert kv.Cache(plane(**{option: value})).spec.planes[0].dtype == "float16"
    except kv.Error as error:
        assert isinstance(error, ValueError)


@given(st.sampled_from(["blocks", "tokens", "planes", "layers"]), VALUES)
def test_any_value_makes_a_span_or_a_kvferry_error(option, value):
    try:
        assert span(**{option: value}).bytes <= ARRAY.nbytes
    except kv.Error as error:
        assert isinstance(error, ValueError)


@pytest.mark.parametrize(
    "kind", [kv.Error, kv.InvalidArgument, kv.Mismatch, kv.Timeout, kv.PeerLost, kv.Cancelled]
)
def test_errors_pickle(kind):
    clone = pickle.loads(pickle.dumps(kind("what happened")))
    assert type(clone) is kind and isinstance(clone, kv.Error) and str(clone) == "what happened"
