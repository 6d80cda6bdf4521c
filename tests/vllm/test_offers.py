"""Offers are short leases on a bounded share of prefill's cache, and cannot be forged."""

import hmac
import json

import pytest
from engines import FOR_DECODE, LOADED, Engine, connector
from support import eventually

BLOCKS = 20  # Of 32 tokens. Offers may hold half.


@pytest.fixture(scope="module")
def engines(dense):
    small = {"num_gpu_blocks_override": BLOCKS + 1}
    with (
        Engine(dense.path, connector(host_bytes="64MiB", page_tokens=32), **small) as prefill,
        Engine(dense.path, connector(ttl=6), max_num_seqs=1) as impatient,
    ):
        yield prefill, impatient


@pytest.fixture
def pair(engines):
    yield engines
    for engine in engines:
        engine.reset_prefix_cache()
        engine.counter_deltas()


@pytest.mark.parametrize("key", [b"", b"kvferry"])
def test_a_client_cannot_sign_an_offer_for_another_prompt(dense, pair, tokens, key):
    """The client combines one offer's blocks with another's prompt, and guesses the key."""
    decode, prefill = pair
    victim = tokens(100)
    params = [prefill.prefill(prompt) for prompt in (tokens(100, seed=1), victim)]
    blocks, prompt = (json.loads(each["kvferry"].partition(".")[2]) for each in params)
    body = json.dumps(blocks | {"prompt": prompt["prompt"]})
    forged = {"kvferry": f"{hmac.digest(key, body.encode(), 'sha256').hex()}.{body}"}
    dense.check(victim, decode.generate(victim, 3, params=params[0] | forged))
    counted = decode.counter_deltas()
    assert (counted["kvferry_offers_refused signature"], counted[LOADED]) == (1, 0)
    assert decode.restored_tokens(dense, victim) == 96


def test_offers_that_nobody_takes_leave_room_for_other_requests(dense, pair, tokens):
    engine, _ = pair
    hoarding = [engine.submit(tokens(310, seed), 1, params=FOR_DECODE) for seed in range(3)]
    dense.check(tokens(300, seed=3), engine.generate(tokens(300, seed=3), 3))
    for name in hoarding:  # Each request has the previous offer recalled.
        assert engine.answer(name).params is not None
        assert engine.gauge("offer_blocks") == engine.gauge("offer_blocks_limit") == BLOCKS // 2
    assert engine.counters()["kvferry_offers_expired"] == 0


def test_a_prompt_past_the_share_is_not_offered(pair, tokens):
    engine, _ = pair
    assert engine.prefill(tokens(330)) is None
    assert engine.counter_deltas()["kvferry_offers_withheld size"] == 1
    assert "offer_share allows 10" in engine.log()


def test_a_reset_ends_open_offers(dense, pair, tokens):
    prefill, decode = pair
    params = prefill.prefill(tokens(100))
    prefill.reset_prefix_cache()
    assert prefill.held_blocks() == 0
    prefill.generate(tokens(500, seed=1), 1)  # It writes over those blocks.
    dense.check(tokens(100), decode.generate(tokens(100), 3, params=params))
    assert decode.counter_deltas()["kvferry_failures receive"] == 1


def test_a_decode_that_waits_renews_the_lease(dense, pair, tokens):
    other, engine = pair
    ahead = other.submit(tokens(490, seed=2), 20)  # It leaves no room for the next request.
    eventually(lambda: other.step() or other.statuses() == ["RUNNING"])  # After its lookup.
    other.step(4)
    unclaimed, claimed = (engine.prefill(tokens(200, seed)) for seed in range(2))
    waiting = other.submit(tokens(200, seed=1), 3, params=claimed)
    for _ in range(10):
        assert sorted(other.statuses()) == ["RUNNING", "WAITING"]
        other.step()
        engine.step_for(0.7)
    assert unclaimed and engine.counters()["kvferry_offers_expired"] >= 1
    assert engine.gauge("offer_blocks") == 7
    other.abort(ahead)
    dense.check(tokens(200, seed=1), other.answer(waiting))
    counted = other.counter_deltas()
    assert (counted[LOADED], counted["kvferry_failures receive"]) == (199, 0)


def test_unclaimed_offers_are_recalled_for_a_long_prompt(dense, pair, tokens):
    engine, _ = pair
    engine.prefill(tokens(310))
    dense.check(tokens(400, seed=1), engine.generate(tokens(400, seed=1), 2))
    assert engine.counter_deltas()["kvferry_offers_expired"] == 0


def test_a_reset_during_a_long_restore_does_not_strand_the_request(dense, pair, tokens):
    engine, _ = pair
    engine.restored_tokens(dense, tokens(400))
    engine.reset_prefix_cache()
    name = engine.submit(tokens(400), 3)
    eventually(lambda: engine.step() or engine.statuses() == ["WAITING_FOR_REMOTE_KVS"])
    assert engine.call("reset_prefix_cache", reset_running_requests=True)
    dense.check(tokens(400), engine.answer(name))
