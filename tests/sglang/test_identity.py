"""Caches of other weights, settings and adapters are never used, however they came to differ."""

import base64
import json
import pickle
import shutil

import pytest
from engine_support import served_store
from sglang_servers import (
    Server,
    decode_server,
    error_of,
    hand_off,
    prefill_server,
    together,
)

TUNED = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def tuned(dense, tmp_path_factory):
    return dense.tuned(tmp_path_factory.mktemp("tuned"))


def serialized(value):
    return [base64.b64encode(pickle.dumps(value)).decode()]


def reload(server, model, **options):
    assert server.post("update_weights_from_disk", {"model_path": str(model.path)} | options).ok


def send_tensors(server, tensors, ranks=1, **options):
    body = {"serialized_named_tensors": serialized(list(tensors.items())) * ranks} | options
    server.post("begin_weight_update", {})
    server.post("update_weights_from_tensor", body)
    server.post("end_weight_update", {})


def tensor_of(model):
    return {TUNED: model.reference.get_parameter(TUNED).detach()}


def test_a_cache_is_named_by_the_contents_of_a_folder(dense, tuned, tokens, address, tmp_path):
    folder, store = tmp_path / "model", {"store": str(address)}
    shutil.copytree(dense.path, folder)
    with served_store(address):
        with together(Server(dense.path, kvferry=store), Server(folder, kvferry=store)) as both:
            assert [server.restored_tokens(dense, tokens(100)) for server in both] == [0, 96]

        shutil.copytree(tuned.path, folder, dirs_exist_ok=True)
        scaled = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
        shutil.copytree(dense.path, rescaled := tmp_path / "rescaled")
        config = json.loads((rescaled / "config.json").read_text())
        (rescaled / "config.json").write_text(json.dumps(config | scaled))
        with together(
            Server(folder, kvferry=store),
            Server(rescaled, kvferry=store),
            Server(dense.path, kvferry=store, json_model_override_args={"rms_norm_eps": 0.1}),
        ) as (new_weights, *new_settings):
            assert new_weights.restored_tokens(tuned, tokens(100)) == 0
            assert [server.generate(tokens(100), 1).cached for server in new_settings] == [0, 0]


@pytest.fixture(scope="module")
def trained(dense, tmp_path_factory):
    """Two engines of unequal layouts, with one store."""
    address = tmp_path_factory.mktemp("store") / "socket"
    store = {"store": str(address)}
    with (
        served_store(address),
        together(
            Server(dense.path, kvferry=store), Server(dense.path, kvferry=store, tp_size=2)
        ) as servers,
    ):
        yield servers


@pytest.fixture
def engines(trained, dense):
    yield trained
    for server in trained:
        reload(server, dense, weight_version="default")


@pytest.mark.parametrize("how", ["files", "tensors"])
def test_engines_share_again_after_the_same_update(engines, dense, tuned, tokens, how):
    def update(server):
        if how == "files":
            return reload(server, tuned)
        return send_tensors(server, tensor_of(tuned), server.options.get("tp_size", 1))

    one, two = engines
    assert [server.restored_tokens(dense, tokens(100)) for server in engines] == [0, 96]
    update(one)
    assert [one.restored_tokens(tuned, tokens(100)) for _ in range(2)] == [0, 96]
    assert two.restored_tokens(dense, tokens(100)) == 96
    update(two)
    assert two.restored_tokens(tuned, tokens(100)) == 96
    reload(one, dense)
    assert one.restored_tokens(dense, tokens(100)) == 96


def test_a_write_that_bypasses_the_loader_is_seen(engines, dense, tmp_path, tokens):
    name = "model.layers.0.input_layernorm.weight"
    changed, one = dense.tuned(tmp_path, parameter=name), engines[0]
    one.restored_tokens(dense, tokens(100))
    send_tensors(one, {name: changed.reference.get_parameter(name).detach()}, load_format="direct")
    assert [one.restored_tokens(changed, tokens(100)) for _ in range(2)] == [0, 96]


def test_a_version_names_the_weights_too(engines, dense, tokens):
    engines[0].restored_tokens(dense, tokens(100))
    for server in engines:
        server.post("update_weight_version", {"new_version": "7"})
    assert [server.restored_tokens(dense, tokens(100)) for server in engines] == [0, 96]


def test_an_update_that_fails_changes_nothing(engines, dense, tokens, tmp_path):
    engines[0].restored_tokens(dense, tokens(100))
    error_of(engines[0].post, "update_weights_from_disk", {"model_path": str(tmp_path)})
    assert engines[0].restored_tokens(dense, tokens(100)) == 96


def test_what_extends_an_old_entry_is_not_stored(engines, tuned, tokens):
    """Without a flush, SGLang goes on using rows of the old weights."""
    (one, two), old, new = engines, tokens(40), tokens(100, 1)
    one.generate(old, 1)
    for server in engines:
        reload(server, tuned, flush_cache=False)
    assert one.generate(old + tokens(60, 2), 1).cached == 32
    one.generate(new, 1)
    one.flush()
    assert two.restored_tokens(tuned, old + tokens(60, 2)) == 0
    assert two.restored_tokens(tuned, new) == 96


def test_an_adapter_is_named_by_the_files_that_were_loaded(dense, tokens, tmp_path):
    options = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": "v_proj"}
    options |= {
        "lora_backend": "torch_native",
        "kvferry": {"host_bytes": "64MiB", "page_tokens": 32},
    }

    def hits(oracle, name):
        server.post("load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path)})
        return [server.restored_tokens(oracle, tokens(100), lora_path=name) for _ in range(2)]

    with Server(dense.path, **options) as server:
        server.restored_tokens(dense, tokens(100))
        first = dense.adapted(tmp_path)
        assert hits(first, "one") == [0, 96]
        assert hits(first, "same files") == [96, 96]
        second = dense.adapted(tmp_path)
        assert server.restored_tokens(first, tokens(100), lora_path="one") == 96
        server.post("unload_lora_adapter", {"lora_name": "one"})
        assert hits(second, "one") == [0, 96]
        assert server.restored_tokens(dense, tokens(100)) == 96


def test_decode_refuses_the_cache_of_other_weights(dense, tuned, tokens, address):
    store, radix = {"store": str(address)}, {"disaggregation_decode_enable_radix_cache": True}
    with (
        served_store(address),
        together(
            prefill_server(dense.path), decode_server(dense.path, kvferry=store, **radix)
        ) as pair,
    ):
        prefill, decode = pair
        hand_off(*pair, tokens(40), 1)
        reload(prefill, tuned, flush_cache=False)
        assert "prefill has model identity" in error_of(hand_off, *pair, tokens(100, 1), 3)
        assert decode.count("offers_refused", reason="identity") == 1
        decode.flush()
        reload(decode, tuned)

        # Prefill still has rows of the old weights, so decode stores nothing that it gets.
        before = decode.count("bytes", move="put")
        hand_off(*pair, tokens(40) + tokens(60, 2), 3)
        for server in pair:
            server.flush()
        assert decode.count("bytes", move="put") == before
        tuned.check(tokens(100, 1), hand_off(*pair, tokens(100, 1), 3))
        decode.flush()
        assert decode.count("bytes", move="put") > before

        prefill.post("update_weight_version", {"new_version": "2"})
        assert "prefill has model identity" in error_of(hand_off, *pair, tokens(100, 3), 3)


def test_engines_with_different_secrets_do_not_meet(dense, tokens):
    with together(
        prefill_server(dense.path, environment={"KVFERRY_SECRET": "a secret of prefill's own"}),
        decode_server(dense.path),
    ) as pair:
        assert "has another secret" in error_of(hand_off, *pair, tokens(20), 1)
