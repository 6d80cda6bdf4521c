"""kv.page_keys, against docs/store-format.md and hashlib."""

import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvferry as kv


def documented_keys(tokens, page, salt, extra):
    prefix = b"kvf1" + struct.pack("<I", page)
    digest = hashlib.sha256(prefix + salt).digest()
    for start in range(0, len(tokens) - page + 1, page):
        data = digest + struct.pack(f"<{page}i", *tokens[start : start + page])
        for position in sorted(extra.keys() & range(start, start + page)):
            data += struct.pack("<qI", position, len(extra[position])) + extra[position]
        digest = hashlib.sha256(data).digest()
        yield prefix + digest


@given(
    st.lists(st.integers(-(2**31), 2**31 - 1), min_size=8, max_size=80),
    st.integers(1, 20),
    st.binary(max_size=130),
    st.dictionaries(st.integers(0, 40), st.binary(max_size=70)),
)
def test_keys_are_as_documented(tokens, page, salt, extra):
    keys = list(documented_keys(tokens, page, salt, extra))
    for known in range(len(keys) + 1):
        assert kv.page_keys(tokens, page, salt=salt, extra=extra, known=keys[:known]) == keys


def test_known_keys_must_fit():
    keys = kv.page_keys(range(8), 4)
    with pytest.raises(kv.InvalidArgument, match="known has 2 keys, but the tokens fill 1"):
        kv.page_keys(range(7), 4, known=keys)
    with pytest.raises(kv.InvalidArgument, match="did not make for pages of 2 tokens"):
        kv.page_keys(range(8), 2, known=keys)


def test_any_integer_array_gives_the_same_keys():
    torch = pytest.importorskip("torch")
    keys = kv.page_keys(list(range(40)), page_tokens=16, salt="é", extra="x")
    assert len(keys) == 2
    for tokens in (range(40), np.arange(40, dtype=np.uint16), torch.arange(40, dtype=torch.int32)):
        assert kv.page_keys(tokens, 16, salt="é".encode(), extra={0: b"x"}) == keys


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"token_ids": [1.5]}, "token_ids"),
        ({"token_ids": [[1]]}, "token_ids"),
        ({"token_ids": [0, 2**31]}, "token 1"),
        ({"page_tokens": 0}, "page_tokens"),
        ({"salt": 3}, "salt"),
        ({"extra": {-1: b""}}, "position -1"),
        ({"extra": [b"x"]}, "extra"),
    ],
)
def test_bad_input_is_named_in_the_error(arguments, named):
    with pytest.raises(kv.InvalidArgument, match=named):
        kv.page_keys(**{"token_ids": [1, 2], "page_tokens": 1} | arguments)
