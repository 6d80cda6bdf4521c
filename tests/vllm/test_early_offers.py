"""Decode reads while prefill computes, and a later turn's prefill reads from decode."""

import time
import uuid

import pytest
from engines import FOR_DECODE, LOADED, Engine, connector
from models import TOKEN_BYTES
from support import eventually

# A step of this many tokens sends them layer by layer.
SIZES = {"max_model_len": 1400, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 96}
LONGER = {"hf_overrides": {"max_position_embeddings": 1400}}


@pytest.fixture(scope="module")
def engines(dense):
    with (
        Engine(dense.path, connector("kv_producer", offer_early=True), **SIZES, **LONGER) as first,
        Engine(
            dense.path, connector("kv_consumer", keep_turn_seconds=60), **SIZES, **LONGER
        ) as second,
    ):
        yield first, second


@pytest.fixture
def prefill(engines):
    yield engines[0]
    engines[0].counter_deltas()  # No test may leave a block held.


@pytest.fixture
def decode(engines):
    yield engines[1]
    engines[1].reset_prefix_cache()  # That ends the offers of its turns.
    engines[1].counter_deltas()


@pytest.fixture(scope="module")
def ticket(engines):
    """What vllm-router keeps of an earlier answer."""
    params = engines[0].prefill([5])
    assert params["transfer_mode"] == "push"
    return {name: params[name] for name in ("remote_engine_id", "remote_host", "remote_port")}


@pytest.fixture
def route(prefill, decode, ticket):
    """Gives a request to decode and then to prefill, under one id, and returns that id."""

    def add_to_both(prompt, decodes_prompt=None, **changed):
        name = uuid.uuid4().hex
        params = {"do_remote_prefill": True, "remote_request_id": name, **ticket, **changed}
        decode.add(name, decodes_prompt or prompt, 3, params=params)
        decode.step(2)
        prefill.add(name, prompt, 1, params=FOR_DECODE)
        return name

    return add_to_both


def await_loading(decode):
    eventually(lambda: decode.step() or decode.statuses() == ["WAITING_FOR_REMOTE_KVS"])


@pytest.mark.parametrize("length", [40, 513, 1300])
def test_decode_reads_while_prefill_computes(dense, prefill, decode, route, tokens, length):
    name = route(tokens(length))
    assert (decode.statuses(), decode.held_blocks()) == (["WAITING"], 0)
    prefill.step()
    if length > 513:
        await_loading(decode)
        assert prefill.statuses() == ["RUNNING"]
        prefill.step(3)
    dense.check(tokens(length), decode.answer(name))
    prefill.answer(name)
    sent = prefill.counter_deltas()
    assert (sent["kvferry_offers_made"], sent["kvferry_failures send"]) == (1, 0)
    assert sent["kvferry_bytes send"] == (length - 1) * TOKEN_BYTES


def test_a_proxy_that_waits_for_prefill_still_works(dense, prefill, decode, tokens):
    dense.check(tokens(700), decode.generate(tokens(700), 3, params=prefill.prefill(tokens(700))))
    assert prefill.counter_deltas()["kvferry_bytes send"] == 699 * TOKEN_BYTES


@pytest.mark.parametrize("fault", ["aborted while queued", "aborted", "preempted"])
def test_decode_computes_a_prompt_that_prefill_drops(dense, prefill, decode, route, tokens, fault):
    name = route(tokens(1300))
    if fault != "aborted while queued":
        prefill.step()
        await_loading(decode)
    if fault == "preempted":
        prefill.call("reset_prefix_cache", reset_running_requests=True)
        prefill.answer(name)
    else:
        prefill.abort(name)
        prefill.step(2)
    dense.check(tokens(1300), decode.answer(name))
    prefill.reset_prefix_cache()


def test_another_prompt_under_the_same_id_is_refused(dense, prefill, decode, route, tokens):
    name = route(tokens(100), decodes_prompt=tokens(100, seed=1))
    prefill.answer(name)
    dense.check(tokens(100, seed=1), decode.answer(name))
    assert "prefill had another prompt" in decode.log()


@pytest.mark.parametrize("field", ["remote_engine_id", "remote_request_id"])
def test_a_changed_ticket_or_id_is_refused(dense, prefill, decode, route, ticket, tokens, field):
    before = decode.counters()
    name = route(tokens(100), **{field: ticket["remote_engine_id"] + "0"})
    dense.check(tokens(100), decode.answer(name))
    counter = f"kvferry_offers_refused {'signature' if 'engine' in field else 'announcement'}"
    assert decode.counters()[counter] == before[counter] + 1
    prefill.abort(name)


@pytest.mark.parametrize(("repeated", "loaded"), [(210, 192), (180, 128), (50, 0)])
def test_the_next_turn_reads_what_it_repeats_from_decode(
    dense, prefill, decode, tokens, repeated, loaded
):
    first = tokens(150)
    answer = decode.generate(first, 60, params=prefill.prefill(first))
    prefill.reset_prefix_cache()
    prefill.counter_deltas()
    second = (first + answer.tokens)[:repeated] + tokens(30, seed=1)
    name = prefill.submit(second, 1, params=answer.params)
    decode.step(2)
    params = prefill.answer(name).params
    eventually(lambda: decode.step() or decode.held_blocks() == 0)
    decode.reset_prefix_cache()
    dense.check(second, decode.generate(second, 3, params=params))
    assert prefill.counter_deltas()[LOADED] == loaded


def test_a_turn_is_not_for_another_tenant(prefill, decode, tokens):
    answer = decode.generate(
        tokens(150), 2, params=prefill.prefill(tokens(150), salt="a"), salt="a"
    )
    decode.step(2)
    prefill.generate(tokens(150), 1, params=answer.params, salt="b")
    assert "the earlier turn had another prompt or cache salt" in prefill.log()
    prefill.reset_prefix_cache()
    assert prefill.counter_deltas()[LOADED] == 0


def test_decode_computes_a_prompt_that_went_to_another_prefill(dense, decode, ticket, tokens):
    name, before = uuid.uuid4().hex, time.monotonic()
    params = {"do_remote_prefill": True, "remote_request_id": name, **ticket}
    decode.add(name, tokens(100), 3, params=params)
    dense.check(tokens(100), decode.answer(name))
    assert time.monotonic() - before < 30, "decode has waited for the option `timeout`"


def keep_turn(prefill, decode, prompt):
    answer = decode.generate(prompt, 4, params=prefill.prefill(prompt))
    decode.step(2)
    prefill.counter_deltas()
    assert decode.held_blocks() > 0
    return answer


def test_a_running_request_takes_a_turns_blocks_and_is_not_preempted(
    dense, prefill, decode, tokens
):
    keep_turn(prefill, decode, tokens(1300))
    before = decode.counters()["num_preemptions"]
    prompts = [tokens(850, seed) for seed in (1, 2)]  # They fill all but one of the other blocks.
    names = [decode.submit(prompt, 60) for prompt in prompts]
    for prompt, name in zip(prompts, names, strict=True):
        dense.check(prompt, decode.answer(name))
    assert (decode.counters()["num_preemptions"], decode.held_blocks()) == (before, 0)


def test_engines_that_each_wait_for_the_others_blocks_go_on(dense, prefill, decode, tokens):
    turn = keep_turn(prefill, decode, tokens(1300))
    prompts = [tokens(1300, seed) for seed in (1, 2)]
    offers = [prefill.prefill(prompt) for prompt in prompts]
    next_turn = prefill.submit(tokens(1300) + turn.tokens, 1, params=turn.params)
    prefill.step(3)
    assert prefill.statuses() == ["WAITING"]
    names = [
        decode.submit(prompt, 90, params=offer)
        for prompt, offer in zip(prompts, offers, strict=True)
    ]
    eventually(lambda: decode.step() or decode.statuses() == ["RUNNING"] * 2)
    for prompt, name in zip(prompts, names, strict=True):
        dense.check(prompt, decode.answer(name))
    assert not prefill.answer(next_turn).failed
    prefill.reset_prefix_cache()
