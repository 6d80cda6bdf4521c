"""`topk`: exact top-k selection for sparse attention."""

import sys
from typing import Any, TypeVar

from . import _checks, _core, _frameworks
from ._domains import Domains

Array = TypeVar("Array")


def topk(
    scores: Array,
    k: int,
    *,
    lengths: Any = None,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Any = None,
    ends: Any = None,
    block_table: Any = None,
    block_tokens: int | None = None,
    table_rows: Any = None,
    offsets: Any = None,
    deterministic: bool = False,
    out: Array | None = None,
    domains: Domains | None = None,
    stream: Any = None,
) -> Array:
    """The indices of each row's `k` largest scores, exactly: int32 `[rows, k]`.

    `scores` is `[rows, width]`, in float32, bfloat16 or float16. `lengths` (decode), or `starts`
    and `ends` (prefill), say which scores are valid; a row with fewer than `k` is padded with -1.
    On a GPU the call returns at once, and a graph can capture it.
    """
    if deterministic is not False:
        _checks.instance(deterministic, bool, "deterministic")
    if domains is not None:
        _checks.instance(domains, Domains, "domains")
    torch = sys.modules.get("torch")
    result: Array
    allocate: _frameworks.Allocator = _frameworks.empty_indices
    if torch is not None and isinstance(scores, torch.Tensor):
        # A lazily negated tensor needs PyTorch's dispatcher too.
        if _frameworks.is_tracing(torch) or scores.is_neg():
            from ._topk_operator import traced_topk

            rows = (lengths, next_n, compress_ratio, starts, ends)
            mapping = (block_table, block_tokens, table_rows, offsets)
            result = traced_topk(scores, k, rows + mapping, deterministic, out, domains, stream)
            return result
        allocate = _frameworks.tensor_allocator(torch)
    result = _core.topk(  # type: ignore[assignment]  # A call to `cast` would cost time.
        scores,
        k,
        lengths,
        next_n,
        compress_ratio,
        starts,
        ends,
        block_table,
        block_tokens,
        table_rows,
        offsets,
        deterministic,
        out,
        None if domains is None else domains._native,
        None if stream is None else _frameworks.stream_handle(stream, int),
        allocate,
    )
    return result
