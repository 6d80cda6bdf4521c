"""Routes vLLM's sparse indexers to `kv.topk`, by replacing methods of `SparseIndexerTopk`.

A subclass would not do: models make that class by its name, and vLLM has no registry for it.
"""

from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

from .._engine.topk_mode import ANNOUNCEMENT, TopkMode
from .._engine.wrapping import has_function
from .._topk import topk
from ._release import UnsupportedRelease

_logger = init_logger("vllm.kvferry")


def install(mode: TopkMode) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        mode = "deterministic"

    def select(selector: Any, scores: torch.Tensor, k: int, out: torch.Tensor, **rows: Any) -> None:
        _logger.info_once(ANNOUNCEMENT, mode)
        # Models that ask for DeepSelect rely on the fixed order of its results.
        deterministic = mode == "deterministic" or selector._backend == "deep_select"
        topk(scores, k, deterministic=deterministic, out=out[: len(scores), :k], **rows)

    def forward(
        self: Any,
        logits: torch.Tensor,
        seq_lens: torch.Tensor,
        next_n: int,
        topk_indices: torch.Tensor,
        topk_tokens: int,
        max_seq_len: int,
    ) -> None:
        # There is a length either for each row, or for each request's last row.
        next_n = 1 if seq_lens.numel() == len(logits) else next_n
        lengths = seq_lens.reshape(-1)[: len(logits) // next_n]
        select(self, logits, topk_tokens, topk_indices, lengths=lengths, next_n=next_n)

    def forward_prefill(
        self: Any,
        logits: torch.Tensor,
        row_starts: torch.Tensor | None,
        row_ends: torch.Tensor,
        topk_indices: torch.Tensor,
        topk_tokens: int,
    ) -> None:
        if row_starts is None:
            select(self, logits, topk_tokens, topk_indices, lengths=row_ends)
        else:
            select(self, logits, topk_tokens, topk_indices, starts=row_starts, ends=row_ends)

    def never_bypassed(*_: Any, **__: Any) -> bool:
        """With True, a prefill on Blackwell would call DeepSelect in place of `forward_prefill`."""
        return False

    replacements = {
        "forward(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len)": forward,
        "forward_prefill(self, logits, row_starts, row_ends, topk_indices, topk_tokens)": (
            forward_prefill
        ),
        "prefill_takes_bf16_logits()": never_bypassed,
    }
    for signature, replacement in replacements.items():
        if not has_function(SparseIndexerTopk, signature):
            raise UnsupportedRelease(f"there is no SparseIndexerTopk.{signature}")
        setattr(SparseIndexerTopk, signature.partition("(")[0], replacement)
