"""Routes SGLang's sparse indexers to `kv.topk`, by replacing the entry points of their kernels."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend

from .._engine import logger
from .._engine.topk_mode import ANNOUNCEMENT, TopkMode
from .._errors import InvalidArgument
from .._topk import topk
from ._hooks import UnsupportedRelease, wrap

_SMALLEST_INDEX_WINS = 2  # A value of SGLANG_TOPK_V2_MODE.

Original = Callable[..., Any]


class _Kernels:
    """Each method has the arguments of the function that it replaces, after that function."""

    def __init__(self, mode: TopkMode) -> None:
        self._deterministic = mode == "deterministic"

    def unfused(
        self,
        _: Original,
        backend: Any,
        score: torch.Tensor,
        lengths: torch.Tensor,
        topk: int,
        row_starts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._select(score, topk, lengths, row_starts, deterministic=False)

    def paged(
        self,
        _: Original,
        scores: torch.Tensor,
        seq_lens: torch.Tensor,
        page_tables: torch.Tensor | None,
        out_page_indices: torch.Tensor,
        page_size: int,
        metadata: torch.Tensor,
        out_raw_indices: torch.Tensor | None = None,
        *,
        deterministic: bool = False,
        trigger_at_entry: bool = False,
    ) -> None:
        select = partial(self._select, scores, out_page_indices.shape[1], seq_lens, None)
        table = {} if page_tables is None else _table(page_tables, page_size)
        # Two results name the same tokens, place by place, only in the deterministic mode.
        deterministic = deterministic or out_raw_indices is not None
        select(deterministic, out=out_page_indices, **table)
        if out_raw_indices is not None:
            select(deterministic, out=out_raw_indices)

    def ragged(
        self,
        _: Original,
        scores: torch.Tensor,
        seq_lens: torch.Tensor,
        *,
        out_offsets: torch.Tensor,
        out_indices: torch.Tensor,
        row_starts: torch.Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        k, result = out_indices.shape[1], {"offsets": out_offsets, "out": out_indices}
        self._select(scores, k, seq_lens, row_starts, deterministic, **result)

    def packed(
        self,
        _: Original,
        scores: torch.Tensor,
        seq_lens: torch.Tensor,
        page_tables: torch.Tensor,
        out_page_indices: torch.Tensor,
        page_size: int,
        *,
        row_starts: torch.Tensor,
        row_to_batch: torch.Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        k, result = out_page_indices.shape[1], {"table_rows": row_to_batch, "out": out_page_indices}
        table = _table(page_tables, page_size)
        self._select(scores, k, seq_lens, row_starts, deterministic, **table, **result)

    def _select(
        self,
        scores: torch.Tensor,
        k: int,
        lengths: torch.Tensor,
        starts: torch.Tensor | None,
        deterministic: bool,
        **result: Any,
    ) -> torch.Tensor:
        rows: dict[str, Any] = {"lengths": lengths}
        if starts is not None:
            rows = {"starts": starts, "ends": starts + lengths}
        return topk(scores, k, deterministic=deterministic or self._deterministic, **rows, **result)


def _table(page_tables: torch.Tensor, page_size: int) -> dict[str, Any]:
    return {"block_table": page_tables, "block_tokens": page_size}


@cache
def _replace_kernels(mode: TopkMode) -> None:
    if envs.SGLANG_TOPK_V2_MODE.get() == _SMALLEST_INDEX_WINS:
        mode = "deterministic"
    try:
        module = import_module("sglang.kernels.ops.attention.dsv4.topk")
    except ImportError as error:
        raise UnsupportedRelease(str(error)) from error
    kernels, paged = _Kernels(mode), "scores, seq_lens, page_tables, out_page_indices, page_size"
    wrap(DSATopKBackend, "topk_func(self, score, lengths, topk, row_starts)", kernels.unfused)
    wrap(module, f"topk_transform_paged_v2({paged}, metadata, out_raw_indices)", kernels.paged)
    wrap(module, f"topk_transform_packed_v2({paged}, row_starts, row_to_batch)", kernels.packed)
    ragged = "scores, seq_lens, out_offsets, out_indices, row_starts"
    wrap(module, f"topk_transform_ragged_v2({ragged})", kernels.ragged)
    logger.info(ANNOUNCEMENT, mode)


def _resolve_backend(mode: TopkMode, resolve: Original, model_runner: Any) -> Any:
    """Only the ranks of a sparse model call this, so no other process imports the kernels."""
    backend = resolve(model_runner)
    if not backend.should_use_topk_v2():
        raise InvalidArgument(
            "KVFERRY_TOPK replaces SGLang's default top-k, which this engine would not call; "
            "leave out --dsa-topk-backend and --speculative-dsa-topk-backend, and set "
            "SGLANG_OPT_USE_TOPK_V2=1"
        )
    _replace_kernels(mode)
    return backend


def install(mode: TopkMode) -> None:
    wrap(DSATopKBackend, "resolve(model_runner)", partial(_resolve_backend, mode))
