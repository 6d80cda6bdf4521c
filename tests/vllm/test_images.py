"""Prompts with an image, whose placeholder tokens are the same for every image."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from engines import LOADED, Engine, connector
from models import COMMON, VOCABULARY, Model
from PIL import Image
from safetensors.torch import load, save_file

pytestmark = pytest.mark.slow

PLACEHOLDER, PATCHES = 2, 64
SEEING = {"skip_tokenizer_init": False}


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
    with Engine(llava.path, connector(), **SEEING) as engine:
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
    with Engine(llava.path, connector(), **SEEING) as decode:
        for seed, loaded in [(1, 0), (0, len(expanded) - 1)]:
            params = prefill.prefill(prompt, image=picture(0))
            answer = decode.generate(prompt, 2, params=params, image=picture(seed))
            shown(llava, picture(seed)).check(expanded, answer)
            assert decode.counted()[LOADED] == loaded


def test_decode_needs_no_images_and_mixes_none_up(llava, prefill, tokens):
    text = tokens(20)
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    own_store = connector(host_bytes="64MiB", page_tokens=32)
    with Engine(llava.path, own_store, language_model_only=True) as decode:
        for image in map(picture, range(2)):
            params = prefill.prefill(prompt, image=image)
            shown(llava, image).check(expanded, decode.generate(expanded, 2, params=params))
            assert decode.counted()[LOADED] == len(expanded) - 1


def test_computing_a_prompt_without_its_images_is_logged(llava, prefill, tokens, tmp_path):
    text, log = tokens(20), tmp_path / "log"
    prompt, expanded = [PLACEHOLDER, *text], PATCHES * [PLACEHOLDER] + text
    with Engine(llava.path, connector(), language_model_only=True) as decode:
        decode.log_to(log)
        params = prefill.prefill(prompt, image=picture(0))
        for spent in (False, True):
            decode.forget()
            decode.generate(expanded, 1, params=params)
            assert ("without its images" in log.read_text()) == spent
