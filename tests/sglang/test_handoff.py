"""Prefill to decode. Every answer is checked against transformers."""

import time

import pytest
import requests
from engine_support import served_store
from sglang_servers import (
    STATE_FLAGS,
    TOKEN_BYTES,
    decode_server,
    error_of,
    hand_off,
    in_background,
    new_room,
    prefill_server,
    together,
)
from support import eventually

LENGTHS = (1, 16, 17, 128, 129, 300)


@pytest.fixture(scope="module")
def pair(dense):
    prefill, decode = prefill_server(dense.path), decode_server(dense.path, page_size=64)
    with together(prefill, decode):
        yield prefill, decode


def check_hand_offs(model, prefill, decode, tokens, **request):
    prompts = [tokens(length, length) for length in LENGTHS]
    answers = [in_background(hand_off, prefill, decode, p, 4, **request) for p in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        model.check(prompt, answer.result())
    assert decode.count("bytes", move="receive") > 0
    prefill.flush()
    if "pp_size" not in decode.options:  # SGLang's stages then never answer a flush.
        decode.flush()


def test_unequal_page_sizes(pair, dense, tokens):
    check_hand_offs(dense, *pair, tokens)
    for server, move in zip(pair, ("send", "receive"), strict=True):
        assert server.count("moves", move=move) == len(LENGTHS)
        assert server.count("failures") == 0
        beside_rows = server.count("bytes", move=move) - sum(LENGTHS) * TOKEN_BYTES
        assert 0 < beside_rows < 4096 * len(LENGTHS)


def begin_hand_off(prefill, decode, prompt, **request):
    """Returns both calls once some of the cache has arrived. Prefill must be held."""
    before, request = decode.count("lane_bytes"), new_room(prefill) | request
    calls = [in_background(server.generate, prompt, 3, **request) for server in (prefill, decode)]
    eventually(lambda: decode.count("lane_bytes") >= before + 128 * TOKEN_BYTES)
    assert not any(call.done() for call in calls)
    return calls


def test_segments_arrive_while_prefill_runs(pair, dense, tokens):
    with pair[0].holding_prefill():
        calls = begin_hand_off(*pair, tokens(480))
    dense.check(tokens(480), calls[1].result())


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_an_abort_in_mid_transfer_ends_both_sides(pair, dense, tokens, side):
    with pair[0].holding_prefill():
        calls = begin_hand_off(*pair, tokens(480), rid=f"midway-{side}")
        pair[side].post("abort_request", {"rid": f"midway-{side}"})
        time.sleep(0.2)
    for call in calls:
        assert call.exception(timeout=60) or call.result().reason == "abort"
    check_hand_offs(dense, *pair, tokens)


def test_a_prefix_that_prefill_has_cached(pair, dense, tokens):
    answers = [hand_off(*pair, tokens(200), 3) for _ in range(2)]
    assert [answer.cached for answer in answers] == [0, 192]
    dense.check(tokens(200), answers[1])


def test_another_prompt_in_the_same_room_is_refused(pair, tokens):
    (prefill, decode), room = pair, new_room(pair[0])
    first = in_background(prefill.generate, tokens(100), 1, **room)
    assert "prefill has a prompt of 100 tokens" in error_of(
        decode.generate, tokens(100, 1), 3, **room
    )
    assert decode.count("offers_refused", reason="prompt") == 1
    first.exception()
    assert "new bootstrap_room" in error_of(prefill.generate, tokens(100), 1, **room)
    for server in pair:
        server.flush()


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_an_abort_ends_the_other_side_too(pair, dense, tokens, side):
    """The first side has given up before the other hears of the request."""
    request = new_room(pair[0]) | {"rid": f"aborted-{side}"}
    aborted = in_background(pair[side].generate, tokens(300), 3, **request)
    hand_off(*pair, tokens(10), 1)  # By now the scheduler has the earlier request.
    pair[side].post("abort_request", {"rid": request["rid"]})
    assert aborted.exception(timeout=60)
    late = in_background(pair[1 - side].generate, tokens(300), 3, **request)
    assert "failed for request" in late.exception(timeout=60).response.text
    check_hand_offs(dense, *pair, tokens)


def test_aborts_at_any_moment_leak_and_corrupt_nothing(pair, dense, tokens):
    prefill, decode = pair
    for number in range(16):
        request = new_room(prefill) | {"rid": f"moment-{number}"}
        calls = [in_background(s.generate, tokens(480, number), 3, **request) for s in pair]
        other = in_background(hand_off, prefill, decode, tokens(150, number), 3)
        time.sleep(0.02 + 0.01 * (number // 2))
        pair[number % 2].post("abort_request", {"rid": request["rid"]})
        dense.check(tokens(150, number), other.result())
        # A request that never reached one scheduler is left to the router to end on the other.
        pair[1 - number % 2].post("abort_request", {"rid": request["rid"]})
        for call in calls:
            call.exception(timeout=60)
        if calls[1].exception() is None and calls[1].result().reason == "length":
            dense.check(tokens(480, number), calls[1].result())
    for server in pair:
        server.flush()


def test_a_retracted_request_is_computed_again(pair, dense, tokens):
    prefill, decode = pair
    before = decode.count("moves", move="receive")
    answer = in_background(hand_off, prefill, decode, tokens(100), 400)
    for attempt in (1, 2):
        eventually(lambda: decode.count("moves", move="receive") >= before + attempt)  # noqa: B023
        decode.post("pause_generation", {"mode": "retract"})
        decode.post("continue_generation", {})
    dense.check(tokens(100), answer.result())
    assert decode.count("moves", move="receive") == before + 3


def test_only_the_cache_must_take_the_direct_path(pair, dense, tokens):
    """No cache in host memory can take it. On a GPU, the messages around a cache still cannot."""
    with together(decode := decode_server(dense.path, kvferry={"path": "direct"})):
        error = error_of(hand_off, pair[0], decode, tokens(40), 2)
    assert "/rows/0'" in error and "cannot be mapped" in error


def test_no_prefill_engine_at_the_address(pair, tokens):
    prefill, decode = pair
    elsewhere = new_room(prefill) | {"bootstrap_port": prefill.port}
    assert "no prefill engine" in error_of(decode.generate, tokens(20), 3, **elsewhere)


def test_the_directory_takes_only_signed_entries(pair, dense, tokens):
    url = f"http://127.0.0.1:{pair[0].options['disaggregation_bootstrap_port']}/kvferry"
    [entry] = requests.get(url, timeout=60).json()
    assert requests.put(url, entry.replace("127.0.0.1", "127.0.0.2"), timeout=60).status_code == 403
    assert requests.get(url, timeout=60).json() == [entry]


def test_peers_may_die_and_restart(dense, tokens):
    with together(prefill_server(dense.path), decode_server(dense.path)) as (prefill, decode):
        hand_off(prefill, decode, tokens(100), 3)
        with prefill.holding_prefill():
            calls = begin_hand_off(prefill, decode, tokens(480))
            prefill.kill()
        assert "transfer failed" in calls[1].exception(timeout=60).response.text
        decode.flush()

        port = {"disaggregation_bootstrap_port": new_room(prefill)["bootstrap_port"]}
        with prefill_server(dense.path, **port) as second:
            dense.check(tokens(100), hand_off(second, decode, tokens(100), 3))
        with prefill_server(dense.path, **port) as third:  # Decode has noticed nothing.
            dense.check(tokens(100), hand_off(third, decode, tokens(100), 3))

            with third.holding_prefill():
                calls = begin_hand_off(third, decode, tokens(480, 1))
                decode.kill()
            assert "transfer failed" in calls[0].exception(timeout=60).response.text
            third.flush()


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("dense", {"tp_size": 2}, {"pp_size": 2, "page_size": 1, "sleep_on_idle": None}),
        ("dense", {"pp_size": 2, "page_size": 32}, {"tp_size": 2}),
        ("gemma2-window", {"tp_size": 2, "page_size": 1}, {"page_size": 32}),
        ("convolution", STATE_FLAGS, STATE_FLAGS),
        ("yarn-latent", {"page_size": 1}, {"tp_size": 2}),
    ],
)
def test_unequal_parallelism(models, tokens, kind, first, second):
    model = models(kind)
    with together(prefill_server(model.path, **first), decode_server(model.path, **second)) as pair:
        check_hand_offs(model, *pair, tokens)
        assert [server.count("failures") for server in pair] == [0, 0]


@pytest.mark.parametrize("balancing", ["follow_bootstrap_room", "round_robin"])
def test_data_parallel_attention(models, tokens, balancing):
    model = models("yarn-latent")
    ranks = {"tp_size": 2, "attn_dp_size": 2}
    second = ranks | {"no_enable_tp_lm_head_all_to_all": True} if balancing == "round_robin" else {}
    with together(
        prefill_server(model.path, **ranks, load_balance_method=balancing),
        decode_server(model.path, **second),
    ) as (prefill, decode):
        check_hand_offs(model, prefill, decode, tokens)
        for rank in (0, 1):
            before = prefill.count("moves", move="send", dp_rank=str(rank))
            named = {"disagg_prefill_dp_rank": rank} | new_room(prefill)
            first = in_background(prefill.generate, tokens(99), 3, routed_dp_rank=rank, **named)
            model.check(tokens(99), decode.generate(tokens(99), 3, **named))
            first.result()
            eventually(lambda: prefill.count("moves", move="send", dp_rank=str(rank)) > before)  # noqa: B023


def test_with_a_store_and_a_radix_cache_on_decode(dense, tokens, address):
    """Decode reads only what it lacks, and stores its reply for prefill's next turn."""
    store, radix = {"store": str(address)}, {"disaggregation_decode_enable_radix_cache": True}
    with (
        served_store(address),
        together(
            prefill_server(dense.path, kvferry=store),
            decode_server(dense.path, kvferry=store, **radix),
        ) as (prefill, decode),
    ):
        first = tokens(200)
        second = first + hand_off(prefill, decode, first, 70).tokens + tokens(30, 1)
        eventually(lambda: decode.count("bytes", move="put") == 64 * TOKEN_BYTES)
        before = decode.count("bytes", move="receive")
        dense.check(second, answer := hand_off(prefill, decode, second, 3))
        assert answer.cached == 256
        assert (decode.count("bytes", move="receive") - before) // TOKEN_BYTES in range(44, 48)
