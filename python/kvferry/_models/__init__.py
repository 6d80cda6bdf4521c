"""The shapes of models' caches, from presets or from a Hugging Face config.json."""

from .load import load_model
from .planes import attention
from .presets import PRESETS
from .shapes import ITEM_BYTES, Model, PlaneShape

__all__ = ["ITEM_BYTES", "PRESETS", "Model", "PlaneShape", "attention", "load_model"]
