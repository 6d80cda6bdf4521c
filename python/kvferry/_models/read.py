"""Derives a model's cache from the fields of its config, or raises an error that says why not."""

from typing import Any

from .._checks import invalid_value, text
from .._errors import InvalidArgument
from .config import MAX_COUNT, Config
from .layer_patterns import OLDER_NAMES
from .model_types import MODEL_TYPES, ModelType, by_standard_fields
from .planes import merge
from .shapes import Model, PlaneShape
from .unknown_fields import unknown_fields

Fields = dict[str, Any]

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_INHERITED = ("model_type", "dtype", "torch_dtype", "quantization_config")
_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")
_LAYER_COUNT = ("num_hidden_layers", "n_layer", "num_layers")
_LLAMA_FIELDS = (*_LAYER_COUNT, "num_key_value_heads", "head_dim")
_MAX_FIELDS_SHOWN = 12


def read_model(name: str, fields: Fields) -> Model:
    _require_causal_decoder(fields)
    fields = _language_model(fields)
    _require_causal_decoder(fields)
    type_name = text(fields.get("model_type") or "", "model_type")
    model_type = _model_type(type_name, fields)
    config = Config({**model_type.defaults, **fields})
    for field in model_type.required:
        if field not in fields:
            raise config.missing(field)
    model = _read_layers(name, config, model_type)
    if unknown := unknown_fields(config, model_type.ignored):
        where = f"for model_type '{type_name}'" if type_name else "without a model_type"
        raise InvalidArgument(
            f"kvferry does not understand {_list(unknown)} {where}. Such a field may change the "
            "cache's size; if you know that it does not, remove it from a copy of the file"
        )
    return model


def _language_model(fields: Fields) -> Fields:
    """A multimodal model has the config of its language model in a section."""
    for name in _TEXT_SECTIONS:
        nested = fields.get(name)
        if isinstance(nested, dict):
            return nested | {field: nested.get(field) or fields.get(field) for field in _INHERITED}
    return fields


def _require_causal_decoder(fields: Fields) -> None:
    for name in _CROSS_ATTENTION:
        if fields.get(name):
            raise InvalidArgument(
                f"it has {name}, and kvferry cannot size a cross-attention cache, "
                "which grows with the encoder's input"
            )
    # With "vision", only an image's tokens see each other, and the cache is as usual.
    for name, causal in (
        ("use_bidirectional_attention", (False, "vision")),
        ("is_causal", (True,)),
    ):
        if fields.get(name) not in (None, *causal):
            raise invalid_value(name, fields[name], "a model with causal attention")


def _model_type(name: str, fields: Fields) -> ModelType:
    if not name:
        return by_standard_fields(Config(fields))
    if known := MODEL_TYPES.get(name.removesuffix("_text")):
        return known
    unknown = unknown_fields(Config(fields), _LLAMA_FIELDS)
    raise InvalidArgument(
        f"kvferry does not know model_type '{name}'"
        + (f", nor what {_list(unknown)} may mean for its cache" if unknown else "")
        + ". In a copy of the file, set model_type to a known type with the same cache ('llama' "
        "if every layer has full attention), or remove it and describe the layers in layer_types"
    )


def _read_layers(name: str, config: Config, model_type: ModelType) -> Model:
    kinds = _layer_types(config, model_type)
    cached = len(kinds)
    if model_type.shares_layers:
        cached -= config.optional_count("num_kv_shared_layers", minimum=0, maximum=cached - 1) or 0
    planes: list[PlaneShape] = []
    for kind, read in model_type.readers.items():
        if layers := [layer for layer in range(cached) if kinds[layer] == kind]:
            planes += read(config, layers)
    if not planes:
        raise InvalidArgument("none of its layers keeps a cache")
    return Model(name, merge(planes), model_type.block_tokens, min_layers=len(kinds))


def _layer_types(config: Config, model_type: ModelType) -> list[str]:
    field = "layers_block_type" if "layer_types" not in config else "layer_types"
    if field not in config:
        return model_type.pattern(config, config.count(*_LAYER_COUNT))
    stated = config.items(field, config.optional_count(*_LAYER_COUNT))
    if len(stated) > MAX_COUNT:
        raise invalid_value(field, stated, f"a list of up to {MAX_COUNT}")
    names = {kind: kind for kind in model_type.readers}
    names |= {old: kind for old, kind in OLDER_NAMES.items() if kind in names}
    return config.decode(field, stated, names)


def _list(names: list[str]) -> str:
    more = len(names) - _MAX_FIELDS_SHOWN
    return ", ".join(names[:_MAX_FIELDS_SHOWN]) + (f" and {more} more" if more > 0 else "")
