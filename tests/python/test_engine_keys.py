"""A request's keys. Users' disks hold them, so they must stay as docs/store-format.md says."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from test_keys import documented_keys

from kvferry._engine.keys import KeyContext, MediaItem, RequestKeys, prompt_digest
from kvferry._engine.windows import reachable_rows


def compact_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def keys(context, tokens, page, lookahead=0):
    """The keys of a request that grows one token at a time."""
    made, found = RequestKeys(context, page, lookahead), []
    for length in range(lookahead, len(tokens) + 1):
        found = made.up_to(length - lookahead, lambda: np.array(tokens[:length]))  # noqa: B023
    return found


def test_golden_keys():
    salt = b'["kvferry-request-1","llama-00","ad","caf\\u00e9"]'
    extra = {0: b'[[[2,3,"id","px"]],"",[3]]', 2: b'[[[2,3,"id","px"]],"",[5]]'}
    found = keys(
        KeyContext("llama-00", "ad", "café", (MediaItem(2, 3, "id", "px"),)), [1, 2, 3, 4, 5], 2, 1
    )
    assert found == list(documented_keys([1, 2, 3, 4], 2, salt, extra))
    assert found[-1][8:].hex() == "e9e9b6b6c4f45050db0d0495470ab0ced9dd6689dbb0d578747685fc944e19ef"


@given(
    st.lists(st.integers(0, 9), min_size=3, max_size=30),
    st.integers(1, 6),
    st.integers(0, 3),
    st.sets(st.integers(0, 29), max_size=4),
    st.booleans(),
    st.text(max_size=4),
)
def test_keys_follow_the_recipe(tokens, page, lookahead, starts, has_embeddings, salt):
    media = tuple(MediaItem(start, 2, f"image {start}", "") for start in sorted(starts))
    embeddings = (lambda start, stop: f"{start} to {stop}") if has_embeddings else None
    extra = {}
    for start in range(0, len(tokens), page):
        stop = start + page + lookahead
        record = [
            [list(item) for item in media if start <= item.start < stop],
            embeddings(start, stop) if embeddings else "",
            tokens[start + page : stop],
        ]
        if record != [[], "", []]:
            extra[start] = compact_json(record)
    expected = documented_keys(
        tokens[: len(tokens) - lookahead],
        page,
        compact_json(["kvferry-request-1", "m", "", salt]),
        extra,
    )
    assert keys(KeyContext("m", "", salt, media, embeddings), tokens, page, lookahead) == list(
        expected
    )


def test_a_prompts_digest_covers_its_last_token_its_length_and_its_salt():
    prompts = [("", []), ("", [0]), ("", [0] * 256), ("", [0] * 255 + [1]), ("a", [0])]
    digests = {
        prompt_digest(KeyContext(salt=salt), np.array(ids, np.int64)) for salt, ids in prompts
    }
    assert len(digests) == len(prompts)


@given(
    st.integers(0, 40),
    st.integers(1, 40),
    st.integers(1, 12),
    st.lists(st.integers(0, 90), max_size=3),
    st.integers(0, 20),
)
def test_just_the_rows_that_a_hit_reads_are_reachable(start, length, window, ends, period):
    tokens = range(start, start + length)
    all_ends = [*ends, *(range(0, 200, period) if period else ())]
    expected = [row for row in tokens if any(end - window <= row < end for end in all_ends)]
    assert [
        row for rows in reachable_rows(tokens, window, ends, period) for row in rows
    ] == expected
