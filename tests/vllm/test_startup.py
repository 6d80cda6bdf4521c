"""How vLLM finds the connector, and what is refused before an engine serves."""

import json
import shutil
import tempfile

import pytest
import vllm
from engine_support import served_store
from engines import ON_GPU, Engine, EngineError, connector
from pydantic import TypeAdapter
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.plugins import load_general_plugins

LONG_FORM = {
    "kv_connector": "KVFerryConnector",
    "kv_connector_module_path": "kvferry.vllm",
    "kv_role": "kv_both",
}


def refusal(*arguments, **options):
    with Engine(*arguments, **options) as engine, pytest.raises(EngineError) as error:
        engine.started()
    return str(error.value)


def test_an_engine_starts_before_its_store(dense, address, tokens):
    with Engine(dense.path, connector(store=str(address))) as engine:
        assert engine.restored_tokens(dense, tokens(100)) == 0
        assert f"could not connect to a store at '{address}'" in engine.log()
        with served_store(address):
            assert [engine.restored_tokens(dense, tokens(100)) for _ in range(2)] == [0, 96]


def test_a_mistyped_option_is_refused_before_the_weights_load(dense, tmp_path):
    shutil.copy(dense.path / "config.json", tmp_path)  # Loading would fail for lack of weights.
    assert "no option 'host_byte'" in refusal(tmp_path, connector(host_byte="1GiB"))


@pytest.mark.skipif(ON_GPU, reason="only the CPU's kernels pack this model's blocks")
def test_pages_that_would_split_packed_blocks(models, address):
    with served_store(address):
        message = refusal(models("packed").path, connector(store=str(address)), block_size=64)
    assert "the store's pages have 32 tokens" in message


def test_a_store_for_state_that_vllm_does_not_keep(models):
    transfer = connector(host_bytes="64MiB")
    message = refusal(models("mamba2").path, transfer, enable_prefix_caching=False)
    assert "needs --enable-prefix-caching" in message


@pytest.mark.parametrize("form", [connector(), LONG_FORM])
def test_an_unsupported_release_is_named(form, monkeypatch):
    load_general_plugins()
    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    with pytest.raises(ImportError, match=r"supports vLLM 0\.36, and this is 0\.35\.0"):
        KVConnectorFactory.get_connector_class(KVTransferConfig(**form))


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        (connector(), "recompute"),
        (LONG_FORM, "recompute"),
        (connector() | {"kv_load_failure_policy": "fail"}, "fail"),
        (connector(on_load_failure="fail"), "fail"),
        ({"kv_connector": "NixlConnector", "kv_role": "kv_both"}, "fail"),
        (connector(connectors=[connector()]) | {"kv_connector": "MultiConnector"}, "recompute"),
    ],
)
def test_a_lost_cache_fails_a_request_only_if_the_user_asks(config, policy):
    load_general_plugins()
    from_the_flag = TypeAdapter(KVTransferConfig).validate_json(json.dumps(config))
    assert from_the_flag.kv_load_failure_policy == policy
    assert KVTransferConfig(**config).kv_load_failure_policy == policy


def test_the_long_form_works_without_the_plugin_and_with_a_long_tmpdir(dense, tokens):
    transfer = LONG_FORM | {"kv_connector_extra_config": {"host_bytes": "64MiB"}}
    with tempfile.TemporaryDirectory(prefix="x" * 80) as long:
        environment = {"VLLM_PLUGINS": "", "TMPDIR": long}
        with Engine(dense.path, transfer, environment) as engine:
            assert [engine.restored_tokens(dense, tokens(300)) for _ in range(2)] == [0, 256]
            assert "cannot name" not in engine.log()
