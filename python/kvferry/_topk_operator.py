"""`kv.topk` as a PyTorch operator. The first traced call imports this module to register it."""

from typing import Any

import torch

from . import _core
from ._domains import DOMAINS_BY_NUMBER, Domains
from ._errors import InvalidArgument
from ._frameworks import lists_as_tensors, tensor_allocator

_SCHEMA = (
    "(Tensor scores, SymInt k, Tensor? lengths, SymInt next_n, SymInt compress_ratio, "
    "Tensor? starts, Tensor? ends, Tensor? block_table, SymInt? block_tokens, bool deterministic, "
    "SymInt domains, Tensor? table_rows=None, Tensor? offsets=None) -> Tensor"
)


def _run(
    scores: Any,
    k: int,
    lengths: Any,
    next_n: int,
    compress_ratio: int,
    starts: Any,
    ends: Any,
    block_table: Any,
    block_tokens: int | None,
    deterministic: bool,
    number: int,
    table_rows: Any = None,
    offsets: Any = None,
) -> Any:
    domains = DOMAINS_BY_NUMBER.get(number)
    if number and domains is None:
        raise InvalidArgument("the domains that this graph was compiled with are gone")
    native = None if domains is None else domains._native
    rows = (lengths, next_n, compress_ratio, starts, ends)
    mapping = (block_table, block_tokens, table_rows, offsets)
    allocate = tensor_allocator(torch)
    return _core.topk(scores, k, *rows, *mapping, deterministic, None, native, None, allocate)


def _shape_only(scores: Any, k: int, *_: Any) -> Any:
    return scores.new_empty((scores.shape[0], k), dtype=torch.int32)


torch.library.define("kvferry::topk", _SCHEMA, tags=(torch.Tag.needs_fixed_stride_order,))
torch.library.impl("kvferry::topk", "default", _run)
torch.library.register_fake("kvferry::topk", _shape_only)


def traced_topk(
    scores: Any,
    k: int,
    rows: tuple[Any, ...],
    deterministic: bool,
    out: Any,
    domains: Domains | None,
    stream: Any,
) -> Any:
    if stream is not None:
        raise InvalidArgument("stream cannot be named under torch.compile")
    expected = (torch.int32, (scores.shape[0], k), scores.device)
    if out is not None and (out.dtype, tuple(out.shape), out.device) != expected:
        raise InvalidArgument("out must be int32 [rows, k], on the device of scores")
    *first, table_rows, offsets = lists_as_tensors(torch, *rows)
    number = 0 if domains is None else domains._number
    arguments = (*first, deterministic, number, table_rows, offsets)
    result = torch.ops.kvferry.topk(scores.detach(), k, *arguments)
    return result if out is None else out.copy_(result)
