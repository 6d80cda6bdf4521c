"""Top-k for sparse attention."""

import sys
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from . import _checks, _core, _frameworks

Array = TypeVar("Array")

# A compiled graph can hold only numbers, so it names its Domains by one.
DOMAINS_BY_NUMBER: "WeakValueDictionary[int, Domains]" = WeakValueDictionary()


class Domains:
    """Partitions of one GPU's SMs, among which `topk` shares out requests.

    Make it beforehand, and keep it for as long as any graph that uses it.
    """

    _made = 0

    def __init__(
        self,
        count: int = 2,
        *,
        balanced: bool = False,
        gpu: int | None = None,
        min_scores: int = _core.MIN_SHARDED_SCORES,
    ) -> None:
        current, stream = _frameworks.current_gpu_and_stream()
        index = current if gpu is None else _checks.integer(gpu, "gpu", bits=32)
        self._native = _core.Domains(
            index,
            _checks.integer(count, "count", bits=32),
            _checks.instance(balanced, bool, "balanced"),
            _checks.integer(min_scores, "min_scores"),
            stream,
        )
        self._number = Domains._made = Domains._made + 1
        DOMAINS_BY_NUMBER[self._number] = self

    @property
    def sm_counts(self) -> tuple[int, ...]:
        return tuple(self._native.sm_counts())

    def __repr__(self) -> str:
        return f"<kvferry.Domains of {' + '.join(map(str, self.sm_counts))} SMs>"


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
    deterministic: bool = False,
    out: Array | None = None,
    domains: Domains | None = None,
    stream: Any = None,
) -> Array:
    """The indices of each row's `k` largest scores, exactly: int32 `[rows, k]`.

    `scores` is `[rows, width]`, in float32, bfloat16 or float16. `lengths` (decode), or `starts`
    and `ends` (prefill), say which of them count; a row with fewer than `k` is filled up with -1.
    On a GPU it returns at once, and a graph can capture it.
    """
    if deterministic is not False:
        _checks.instance(deterministic, bool, "deterministic")
    if domains is not None:
        _checks.instance(domains, Domains, "domains")
    torch = sys.modules.get("torch")
    result: Array
    allocate: _frameworks.Allocator = _frameworks.empty_indices
    if torch is not None and isinstance(scores, torch.Tensor):
        # A compiler, a tracer and a lazily negated tensor all need PyTorch's dispatcher.
        if (
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()
            or scores.is_neg()
        ):
            from ._torch_operator import traced_topk

            rows = (lengths, next_n, compress_ratio, starts, ends, block_table, block_tokens)
            result = traced_topk(scores, k, rows, deterministic, out, domains, stream)
            return result
        allocate = _frameworks.tensor_allocator(torch)
    result = _core.topk(
        scores,
        k,
        lengths,
        next_n,
        compress_ratio,
        starts,
        ends,
        block_table,
        block_tokens,
        deterministic,
        out,
        None if domains is None else domains._native,
        None if stream is None else _frameworks.stream_handle(stream, int),
        allocate,
    )
    return result
