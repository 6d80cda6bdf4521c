"""Reads the element types of a cache from a config."""

from .._checks import invalid_value
from .config import Config
from .shapes import ITEM_BYTES

FP8 = "float8_e4m3fn"


def model_dtype(config: Config) -> str:
    stated = config.choice("dtype", ITEM_BYTES) or config.choice("torch_dtype", ITEM_BYTES)
    return stated or "bfloat16"


def ssm_dtype(config: Config) -> str:
    """The dtype of recurrent state."""
    floats = ("float32", "bfloat16", "float16")
    stated = [config.choice(name, floats) for name in ("mamba_ssm_cache_dtype", "mamba_ssm_dtype")]
    return stated[0] or stated[1] or "float32"


def kv_quantization(config: Config) -> str | None:
    """The field by which a quantized checkpoint asks for an fp8 cache, if it does."""
    outer = config.get("quantization_config") or {}
    # ModelOpt nests its settings one level deeper than compressed-tensors does.
    settings = outer.get("quantization", outer) if isinstance(outer, dict) else None
    if not isinstance(settings, dict):
        raise invalid_value("quantization_config", outer, "a JSON object")
    for name in ("kv_cache_scheme", "kv_cache_quant_algo"):
        if scheme := settings.get(name) or outer.get(name):
            if not _is_fp8(scheme):
                raise invalid_value(
                    name, scheme, "fp8, the only quantized cache that kvferry can size"
                )
            return name
    return None


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, dict):
        # Dynamic scales would be stored beside every token.
        static = not scheme.get("dynamic")
        return static and scheme.get("type") == "float" and scheme.get("num_bits") == 8
    return scheme in ("FP8", "fp8")


def kv_dtype(config: Config) -> str:
    """The dtype of keys, values and latents."""
    dtype = model_dtype(config)
    return FP8 if kv_quantization(config) else dtype
