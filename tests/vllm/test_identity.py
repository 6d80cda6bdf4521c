"""Which engines share a cache. transformers checks every answer, so a false hit fails a test."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers
from engine_support import served_store
from engines import LOADED, Engine, connector
from vllm import SamplingParams
from vllm.config import KVTransferConfig, ModelConfig, VllmConfig
from vllm.v1.request import Request

from kvferry.vllm._configuration import configuration_digest
from kvferry.vllm._context import ContextReader


def refuses_offer(oracle, prefill, decode, prompt):
    oracle.check(prompt, decode.generate(prompt, 3, params=prefill.prefill(prompt)))
    counted = decode.counter_deltas()
    return (counted["kvferry_offers_refused identity"], counted[LOADED]) == (1, 0)


def test_a_cache_is_named_by_the_contents_of_a_folder(dense, tokens, address, tmp_path):
    folder, transfer, prompt = tmp_path / "model", connector(store=str(address)), tokens(100)
    shutil.copytree(dense.path, folder)
    with served_store(address), Engine(folder, transfer) as first:
        assert first.restored_tokens(dense, prompt) == 0
        assert f"and a store at {address} with pages of 32 tokens" in first.log()
        with Engine(dense.path, transfer) as at_another_path:
            assert at_another_path.restored_tokens(dense, prompt) == 96

        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"] |= {"rope_type": "linear", "factor": 4.0}
        (folder / "config.json").write_text(json.dumps(config))
        scaled = replace(
            dense,
            reference=transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False),
        )
        with Engine(folder, transfer) as with_other_positions:
            assert with_other_positions.restored_tokens(scaled, prompt) == 0

        shutil.rmtree(folder)  # As if another container had its own model at this path.
        tuned = dense.tuned(folder)
        with Engine(folder, transfer) as with_other_weights:
            assert with_other_weights.restored_tokens(tuned, prompt) == 0
            assert refuses_offer(tuned, first, with_other_weights, tokens(100, seed=1))
            assert first.counter_deltas()["kvferry_bytes send"] == 0


def test_weights_without_files_are_shared_only_under_a_given_name(dense, tokens, address):
    def streamed(**options):
        return Engine(dense.path, connector(store=str(address), **options), load_format="streamed")

    with served_store(address):
        with streamed() as one, streamed() as other:
            assert [e.restored_tokens(dense, tokens(100)) for e in (one, other, other)] == [
                0,
                0,
                96,
            ]
            assert refuses_offer(dense, one, other, tokens(100, seed=1))
            assert 'give them a name in the option "model"' in one.log()
        with streamed(model="v1") as one, streamed(model="v1") as other:
            assert [engine.restored_tokens(dense, tokens(100)) for engine in (one, other)] == [
                0,
                96,
            ]


def configured(path, **arguments):
    return VllmConfig(model_config=ModelConfig(str(path), skip_tokenizer_init=True, **arguments))


@pytest.mark.parametrize(
    ("arguments", "same"),
    [
        ({"served_model_name": "other", "max_model_len": 64, "seed": 7}, True),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, False),
        ({"hf_overrides": lambda config: config.update({"rms_norm_eps": 0.1}) or config}, False),
        ({"hf_overrides": {"a_field_that_llama_does_not_declare": 1}}, False),
        ({"dtype": "bfloat16"}, False),
    ],
)
def test_the_configuration_counts_only_where_it_changes_the_cache(dense, arguments, same):
    plain, changed = (configured(dense.path, **{"dtype": "float16"} | a) for a in ({}, arguments))
    assert (configuration_digest(plain) == configuration_digest(changed)) == same


def test_positions_that_a_client_shifts_are_kept_apart(dense):
    config = configured(dense.path)
    config.kv_transfer_config = KVTransferConfig(**connector())

    def salt(delta):
        extra = {"kv_transfer_params": {"mrope_position_delta": delta}}
        request = Request("a", [1, 2], SamplingParams(extra_args=extra), None)
        ContextReader(config).isolate_if_positions_shifted(request)
        return request.cache_salt

    assert salt(0) is None
    assert None is not salt(3) == salt(3) != salt(4)


def test_rows_that_another_connector_loaded_are_not_stored(dense, tokens):
    """vLLM's connector for benchmarks of decode fills a prompt's blocks with constants."""
    children = [
        {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"},
        connector("kv_consumer", host_bytes="64MiB", page_tokens=32),
    ]
    transfer = connector(connectors=children) | {"kv_connector": "MultiConnector"}
    with Engine(dense.path, transfer) as engine:
        for _ in range(2):  # The second has the first one's blocks from vLLM's own cache.
            engine.generate(tokens(97), 40)
        counted = engine.counter_deltas()
        assert (counted[LOADED], counted["kvferry_moves put"]) == (96, 0)
