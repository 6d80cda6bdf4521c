"""Prefill in one engine and decode in another, with unequal blocks."""

import pytest
from engines import FOR_DECODE, LOADED, Engine, connector
from models import TOKEN_BYTES
from support import stopped


@pytest.fixture(scope="module")
def engines(dense):
    with (
        Engine(dense.path, connector("kv_producer")) as prefill,
        Engine(dense.path, connector("kv_consumer"), block_size=64) as decode,
    ):
        yield prefill, decode


@pytest.fixture
def prefill(engines):
    yield engines[0]
    engines[0].counter_deltas()  # No test may leave a block held.


@pytest.fixture
def decode(engines):
    yield engines[1]
    engines[1].counter_deltas()


@pytest.mark.parametrize("length", [2, 32, 33, 65, 300])
def test_decode_computes_only_the_last_token(dense, prefill, decode, tokens, length):
    prompt = tokens(length)
    dense.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
    sent, received = prefill.counter_deltas(), decode.counter_deltas()
    assert received[LOADED] == length - 1
    moved = (length - 1) * TOKEN_BYTES
    assert sent["kvferry_bytes send"] == received["kvferry_bytes receive"] == moved
    assert sent["kvferry_failures send"] == received["kvferry_failures receive"] == 0


def test_a_single_token_is_not_offered(prefill, tokens):
    assert prefill.prefill(tokens(1)) is None


def test_a_consumer_offers_nothing(decode, tokens):
    assert decode.prefill(tokens(40)) is None


def test_more_requests_than_a_batch_holds(dense, prefill, decode, tokens):
    prompts = [tokens(20 + 23 * i, seed=i) for i in range(9)]
    names = [prefill.submit(prompt, 1, params=FOR_DECODE) for prompt in prompts]
    offers = [prefill.answer(name).params for name in names]
    names = [decode.submit(p, 2, params=o) for p, o in zip(prompts, offers, strict=True)]
    for prompt, name in zip(prompts, names, strict=True):
        dense.check(prompt, decode.answer(name))
    assert decode.counter_deltas()[LOADED] == sum(len(prompt) - 1 for prompt in prompts)


@pytest.mark.parametrize(("known", "moved"), [(140, 192 - 128), (193, 0)])
def test_a_prefix_that_decode_has_is_not_moved(dense, prefill, decode, tokens, known, moved):
    prompt = tokens(193)
    decode.generate(prompt[:known], 1)
    dense.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
    received = decode.counter_deltas()
    assert received[LOADED] == moved
    assert received["kvferry_bytes receive"] == moved * TOKEN_BYTES


def test_a_prefix_that_prefill_has_is_offered_too(dense, prefill, decode, tokens):
    prompt = tokens(150)
    prefill.generate(prompt, 1)
    dense.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
    assert prefill.counter_deltas()["prefix_cache_hits"] == 128
    assert decode.counter_deltas()[LOADED] == 149


def test_parallel_samples_share_one_transfer(prefill, decode, tokens):
    prompt = tokens(150)
    params = prefill.prefill(prompt)
    answer = decode.generate(prompt, 2, params=params, n=3, temperature=0.01, seed=0)
    received = decode.counter_deltas()
    assert (received["kvferry_moves receive"], received["kvferry_failures receive"]) == (1, 0)
    assert received["prefix_cache_hits"] == 2 * 128
    assert answer.samples == 3 * [prefill.generate(prompt, 2).tokens]


def test_an_abort_during_prefill_offers_nothing(prefill, tokens):
    name = prefill.submit(tokens(300), 1, params=FOR_DECODE)
    prefill.step()
    prefill.abort(name)
    assert prefill.counter_deltas()["kvferry_moves send"] == 0


def test_an_abort_before_the_transfer_frees_prefill(prefill, decode, tokens):
    prompt = tokens(100)
    params = prefill.prefill(prompt)
    assert prefill.held_blocks() == 4
    decode.abort(decode.submit(prompt, 3, params=params))
    assert decode.counter_deltas()["kvferry_moves receive"] == 0
    assert prefill.counter_deltas()["kvferry_bytes send"] == 0


def test_an_abort_during_the_transfer_frees_both(dense, prefill, decode, tokens):
    prompt = tokens(100)
    params = prefill.prefill(prompt)
    with stopped(prefill.process.pid):
        name = decode.submit(prompt, 3, params=params)
        decode.step(3)
        assert decode.statuses() == ["WAITING_FOR_REMOTE_KVS"]
        decode.abort(name)
        assert decode.counter_deltas()["kvferry_failures receive"] == 1
        other = tokens(100, seed=1)  # It takes blocks while the old transfer could still arrive.
        name = decode.submit(other, 6)
        decode.step()
    dense.check(other, decode.answer(name))
    dense.check(prompt, decode.generate(prompt, 3))
    assert prefill.counter_deltas()["kvferry_moves send"] == 1


def test_a_retry_of_a_taken_offer_is_computed(dense, prefill, decode, tokens):
    prompt = tokens(50)
    params = prefill.prefill(prompt)
    for _ in range(2):
        dense.check(prompt, decode.generate(prompt, 2, params=params))
    assert decode.counter_deltas()["kvferry_moves receive"] == 1


@pytest.mark.parametrize("difference", ["token", "shorter", "salt"])
def test_an_offer_for_another_prompt_is_declined(dense, prefill, decode, tokens, difference):
    prompt = tokens(100)
    params = prefill.prefill(prompt)
    prompt = {"token": [1, *prompt[1:]], "shorter": prompt[:99], "salt": prompt}[difference]
    salt = "tenant" if difference == "salt" else None
    dense.check(prompt, decode.generate(prompt, 2, params=params, salt=salt))
    counted = decode.counter_deltas()
    assert (counted[LOADED], counted["kvferry_offers_refused prompt"]) == (0, 1)


def test_a_forged_offer_is_ignored(dense, prefill, decode, tokens):
    prompt = tokens(50)
    params = prefill.prefill(prompt)
    offer = params["kvferry"]
    for forged in (offer.replace('"tokens":49', '"tokens":48'), offer[1:], "", None, 7, {}):
        dense.check(prompt, decode.generate(prompt, 1, params={**params, "kvferry": forged}))
    counted = decode.counter_deltas()
    assert (counted["kvferry_moves receive"], counted["kvferry_offers_refused signature"]) == (0, 6)
    assert "lack the field kvferry" in decode.log()
    decode.generate(prompt, 1, params=params)
    assert decode.counter_deltas()[LOADED] == 49


def test_an_offer_that_is_gone_is_recomputed(dense, decode, tokens):
    with Engine(dense.path, connector(ttl=1)) as prefill:
        expired = tokens(100)
        params = prefill.prefill(expired)
        assert prefill.counter_deltas()["kvferry_offers_expired"] == 1
        dense.check(expired, decode.generate(expired, 3, params=params))

        lost = tokens(100, seed=1)
        params = prefill.prefill(lost)
        prefill.kill()
        dense.check(lost, decode.generate(lost, 3, params=params))
    assert decode.counter_deltas()["kvferry_failures receive"] == 2


def test_a_lost_offer_fails_the_request_if_the_user_asks(dense, prefill, tokens):
    with Engine(dense.path, connector(on_load_failure="fail")) as decode:
        prompt = tokens(100)
        params = prefill.prefill(prompt)
        prefill.reset_prefix_cache()
        assert decode.generate(prompt, 3, params=params).reason == "error"
        assert decode.counter_deltas()["kvferry_failures receive"] == 1
        dense.check(prompt, decode.generate(prompt, 3))


def test_a_preempted_request_is_recomputed(dense, prefill, tokens):
    with Engine(dense.path, connector(), num_gpu_blocks_override=5, max_model_len=128) as decode:
        decode.started()  # Or the first offer's lease would run while it starts.
        prompts = [tokens(60, seed) for seed in range(2)]
        names = [decode.submit(p, 10, params=prefill.prefill(p)) for p in prompts]
        for prompt, name in zip(prompts, names, strict=True):
            dense.check(prompt, decode.answer(name))
        counted = decode.counter_deltas()
        assert counted["num_preemptions"] > 0
        assert (counted["kvferry_moves receive"], counted["kvferry_failures receive"]) == (2, 0)


def test_an_offer_for_other_embeddings_is_declined(dense, tokens):
    with Engine(dense.path, connector(), enable_prompt_embeds=True) as engine:
        for seed, received in [(1, 0), (0, 1)]:
            params = engine.prefill(dense.embed(tokens(100)))
            prompt = tokens(100, seed)
            dense.check(prompt, engine.generate(dense.embed(prompt), 2, params=params))
            assert engine.counter_deltas()["kvferry_moves receive"] == received
