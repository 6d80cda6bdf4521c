"""Prompts with an image, whose placeholder tokens are the same for every image."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from engine_support import served_store
from engines import LOADED, TRAINED, Engine, EngineError, connector
from models import Model
from PIL import Image
from safetensors.torch import load, load_file, save_file
from tiny_models import COMMON, VOCABULARY

PLACEHOLDER, PATCHES = 2, 64
WITH_IMAGES = {"skip_tokenizer_init": False}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    words = {"<image>" if n == PLACEHOLDER else f"w{n}": n for n in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, extra_special_tokens={"image_token": "<image>"}
        ),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    sizes = {name: COMMON[name] for name in ("hidden_size", "intermediate_size")}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=2, num_attention_heads=4, image_size=32, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**COMMON),
        image_token_index=PLACEHOLDER,
    )
    torch.manual_seed(0)
    reference = transformers.LlavaForConditionalGeneration(config).eval()
    reference.save_pretrained(folder)
    # vLLM expects the names of published checkpoints.
    file, tower = folder / "model.safetensors", re.compile(r"vision_tower\.(?!vision_model)")
    weights = {
        tower.sub("vision_tower.vision_model.", k): v for k, v in load(file.read_bytes()).items()
    }
    save_file(weights, file)
    return Model(folder, reference)


@pytest.fixture(scope="module")
def prefill(llava):
    with Engine(llava.path, connector(), **WITH_IMAGES) as engine:
        yield engine


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype="u1"))


def shown(llava, image):
    processor = transformers.CLIPImageProcessor.from_pretrained(llava.path)
    pixels = processor(image, return_tensors="pt").pixel_values
    return replace(llava, reference=partial(llava.reference, pixel_values=pixels))


def test_an_offer_for_another_image_is_declined(llava, prefill, tokens):
    text = tokens(20)
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    with Engine(llava.path, connector(), **WITH_IMAGES) as decode:
        for seed, loaded in [(1, 0), (0, len(expanded) - 1)]:
            params = prefill.prefill(prompt, image=picture(0))
            answer = decode.generate(prompt, 2, params=params, image=picture(seed))
            shown(llava, picture(seed)).check(expanded, answer)
            assert decode.counter_deltas()[LOADED] == loaded


@pytest.fixture(scope="module")
def text_only(llava):
    """A decode engine that cannot see images, with room for little more than one request."""
    small = {"num_gpu_blocks_override": 8, "max_model_len": 160}
    own_store = connector(host_bytes="64MiB", page_tokens=128)
    with Engine(llava.path, own_store, language_model_only=True, **small) as engine:
        yield engine


def test_decode_needs_no_images_and_mixes_none_up(llava, prefill, text_only, tokens):
    text = tokens(20)
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    for image in map(picture, range(2)):
        params = prefill.prefill(prompt, image=image)
        shown(llava, image).check(expanded, text_only.generate(expanded, 2, params=params))
        assert text_only.counter_deltas()[LOADED] == len(expanded) - 1


def test_decode_computes_no_part_of_an_image_that_it_lacks(llava, prefill, text_only, tokens):
    text = tokens(10)
    prompt, expanded = [*text, PLACEHOLDER, *text], text + PATCHES * [PLACEHOLDER] + text

    def offer(seed=0):
        return prefill.prefill(prompt, image=picture(seed))

    retried = offer()
    assert [text_only.generate(expanded, 1, params=retried).failed for _ in range(2)] == [
        False,
        True,
    ]
    assert text_only.generate(expanded, 1, params=offer(), n=2, temperature=1).failed
    forged = offer()
    assert text_only.generate(
        expanded, 1, params=forged | {"kvferry": "0" + forged["kvferry"]}
    ).failed
    assert text_only.generate(expanded, 1, params=offer(), prompt_logprobs=0).failed
    lost = offer()
    prefill.reset_prefix_cache()
    assert text_only.generate(expanded, 1, params=lost).failed

    names = [text_only.submit(expanded, 60, params=offer(seed)) for seed in range(2)]
    survivor, preempted = (text_only.answer(name) for name in names)
    shown(llava, picture(0)).check(expanded, survivor)
    assert preempted.failed and text_only.counter_deltas()["num_preemptions"] == 1


def test_images_that_vllm_only_numbers_are_told_apart(llava, tokens, address):
    text = tokens(20)
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    uncached = {"mm_processor_cache_gb": 0, "enable_prefix_caching": False, **WITH_IMAGES}
    with (
        served_store(address),
        Engine(llava.path, connector(store=str(address)), **uncached) as one,
        Engine(llava.path, connector(store=str(address)), **uncached) as other,
    ):
        for engine, seed, found in [(one, 0, 0), (other, 1, 0), (other, 0, 64)]:
            oracle, image = shown(llava, picture(seed)), picture(seed)
            oracle.check(expanded, engine.generate(prompt, 2, image=image))
            assert engine.counter_deltas()[LOADED] == found


def test_a_clients_id_for_an_image_and_old_embeddings_reach_no_other_engine(
    llava, tokens, address, tmp_path
):
    text, transfer = tokens(20), connector(store=str(address))
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    with (
        served_store(address),
        Engine(llava.path, transfer, **WITH_IMAGES, **TRAINED) as one,
        Engine(llava.path, transfer, **WITH_IMAGES, **TRAINED) as other,
    ):
        for seed, engine in enumerate((one, other)):
            answer = engine.generate(prompt, 2, image=picture(seed), image_id="cat")
            shown(llava, picture(seed)).check(expanded, answer)

        weights = load_file(llava.path / "model.safetensors")
        weights["multi_modal_projector.linear_2.weight"] *= -1
        save_file(weights, tmp_path / "model.safetensors")
        one.generate(prompt, 1, image=picture(2))
        for engine in (one, other):  # vLLM's encoder cache outlasts this.
            engine.train(tmp_path, "1")
            engine.reset_prefix_cache()
        one.generate(prompt, 1, image=picture(2))
        one.counter_deltas()
        other.generate(prompt, 1, image=picture(2))
        assert other.counter_deltas()[LOADED] == 0


def test_early_offers_are_refused_since_decode_would_learn_of_an_image_too_late(llava):
    with (
        Engine(llava.path, connector(offer_early=True), **WITH_IMAGES) as engine,
        pytest.raises(EngineError, match="offer_early is for prompts of text"),
    ):
        engine.started()
