"""The tiny models, at the precision of vLLM's engines."""

from dataclasses import dataclass

import torch
from engines import DTYPE, TOLERANCE
from tiny_models import TinyModel

# Of the dense model: layers, K and V, heads, dims.
TOKEN_BYTES = 2 * 2 * 2 * 32 * getattr(torch, DTYPE).itemsize


@dataclass
class Model(TinyModel):
    tolerance: float = TOLERANCE

    def embed(self, prompt):
        return self.reference.get_input_embeddings().weight.detach().numpy()[prompt].astype(DTYPE)
