"""kv.topk with NumPy and PyTorch arrays, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import needs_gpu
from topk_oracle import expected, random_scores
from torch.fx.experimental.proxy_tensor import make_fx

import kvferry as kv


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@given(
    st.sampled_from([np.float32, np.float16]).flatmap(
        lambda dtype: arrays(dtype, array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=40))
    ),
    st.integers(1, 50),
)
def test_any_numpy_scores(scores, k):
    result = kv.topk(scores, k, deterministic=True)
    assert isinstance(result, np.ndarray) and result.dtype == np.int32
    assert result.tolist() == expected(torch.from_numpy(scores), k).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_slice_of_a_tensor_that_needs_gradients(device, dtype):
    whole = random_scores(6, 30_011, device).to(dtype).requires_grad_()
    before, scores = whole.detach().clone(), whole[::2, 3:-5]
    result = kv.topk(scores, 2048, deterministic=True)
    assert (result.dtype, result.device) == (torch.int32, scores.device)
    assert torch.equal(result, expected(scores, 2048))
    picked = scores.gather(1, kv.topk(scores, 2048).long()).sort(descending=True).values
    assert torch.equal(picked, scores.topk(2048).values)
    assert torch.equal(whole, before)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_decode_through_a_block_table(device, integers):
    scores = random_scores(4, 640, device)
    lengths = torch.tensor([2000, 0, 23, 0], dtype=integers, device=device)[::2]
    table = torch.randperm(24, device=device).to(integers).view(2, 12)[:, :10]
    options = {"next_n": 2, "compress_ratio": 4, "block_table": table, "block_tokens": 64}
    result = kv.topk(scores, 8, lengths=lengths, deterministic=True, **options)
    indices = expected(scores, 8, [499, 500, 5, 5]).long()
    slots = table.repeat_interleave(2, 0).gather(1, indices.clamp(min=0) // 64) * 64 + indices % 64
    assert torch.equal(result.long(), torch.where(indices < 0, -1, slots))


def test_what_a_block_table_does_not_cover_is_minus_one(device):
    scores = torch.arange(8.0, device=device)[None]
    table = torch.tensor([[5, -1, 2**40]], device=device)
    result = kv.topk(scores, 7, block_table=table, block_tokens=2, deterministic=True)
    assert result.tolist() == [[11, -1, -1, -1, -1, -1, -1]]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("width", [6, 300, 40_000])
def test_table_rows_and_offsets(device, deterministic, width):
    scores, table = random_scores(6, width, device), torch.randperm(2 * width).view(2, -1)
    indices = expected(scores, 8).cpu().long()

    def check(wanted, **options):
        options = {name: torch.as_tensor(each, device=device) for name, each in options.items()}
        tokens = 1 if "block_table" in options else None
        got = kv.topk(
            scores, 8, next_n=2, block_tokens=tokens, deterministic=deterministic, **options
        )
        wanted = wanted.where((indices >= 0) & (wanted >= 0) & (wanted < 2**31), -1)
        assert got.sort().values.tolist() == wanted.sort().values.tolist()

    slots = table[[1, 1, 0, 0, 1, 1]].gather(1, indices.clamp(min=0))
    check(slots, block_table=table, table_rows=[1, 0, 1])
    slots[2:] = -1
    check(slots, block_table=table, table_rows=[1, 2, -1])
    for offsets in ([7, 0, -3], [2**31 - 3, 2**62, -(2**62)]):
        check(indices + torch.tensor(offsets).repeat_interleave(2)[:, None], offsets=offsets)


def test_table_rows_and_offsets_under_torch_compile():
    def step(scores):
        paged = kv.topk(scores, 1, block_table=[[0], [5]], block_tokens=4, table_rows=[1])
        return paged, kv.topk(scores, 1, offsets=[100])

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert [each.item() for each in compiled(torch.arange(4.0)[None])] == [23, 103]


def test_prefill_counts_from_the_start(device):
    scores = torch.arange(10.0, device=device).expand(3, 10)
    starts, ends = torch.tensor([[2, 7, 5], [8, 8, 4]], device=device)
    result = kv.topk(scores, 2, starts=starts, ends=ends, deterministic=True)
    assert result.tolist() == [[4, 5], [0, -1], [-1, -1]]


def test_out_may_be_part_of_a_larger_array(device):
    scores, buffer = random_scores(3, 100, device), torch.full((4, 9), 7, device=device).int()
    out = buffer[:3, 1:6]
    assert kv.topk(scores, 5, out=out, deterministic=True) is out
    assert torch.equal(out, expected(scores, 5))
    out.fill_(7)
    assert (buffer == 7).all()


def test_no_rows_and_no_columns(device):
    assert kv.topk(torch.zeros(0, 9, device=device), 3).shape == (0, 3)
    assert kv.topk(torch.zeros(2, 0, device=device), 2).tolist() == [[-1, -1]] * 2


def test_reversed_read_only_rows_and_a_list_of_lengths():
    scores = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1]
    scores.flags.writeable = False
    assert kv.topk(scores, np.int64(1), lengths=[4, 2, 0]).tolist() == [[3], [1], [-1]]


def test_denormals_count_where_the_processor_flushes_them():
    scores = torch.tensor([[0, 3, 1, 2] * 4], dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        assert kv.topk(scores, 4, deterministic=True).tolist() == [[1, 5, 9, 13]]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(device, dynamic):
    def step(scores, lengths, out):
        kv.topk(-scores, 16, deterministic=True, out=out)
        return kv.topk(scores * 2, 16, lengths=lengths, deterministic=True) + 1

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows, width in ((3, 100), (5, 300)):
        scores, lengths = random_scores(rows, width, device), [width - 7 * i for i in range(rows)]
        out = torch.empty(rows, 16, dtype=torch.int32, device=device)
        result = compiled(scores, torch.tensor(lengths, device=device), out)
        assert torch.equal(result - 1, expected(scores, 16, lengths))
        assert torch.equal(out, expected(-scores, 16))


def test_a_compiled_call_checks_out_and_takes_a_list():
    def step(scores, out):
        return kv.topk(scores, 1, lengths=[200], out=out) + kv.topk(torch.tensor([[1.0, 2.0]]), 1)

    compiled, scores = torch.compile(step, backend="aot_eager"), torch.arange(300.0)[None]
    assert compiled(scores, torch.zeros(1, 1, dtype=torch.int32)).item() == 200
    with pytest.raises(kv.InvalidArgument, match="out"):
        compiled(scores, torch.zeros(1, 4, dtype=torch.int8))


def test_numpy_scores_in_a_compiled_function():
    compiled = torch.compile(lambda each: kv.topk(each, 1), backend="eager")
    assert compiled(np.arange(5, dtype=np.float32)[None]).tolist() == [[4]]


def test_an_exported_program_keeps_the_call():
    class Step(torch.nn.Module):
        def forward(self, scores):
            return kv.topk(scores, 1)

    scores = torch.arange(5.0)[None]
    assert torch.export.export(Step(), (-scores,)).module()(scores).item() == 4


def test_a_tracer_records_it_and_a_lazy_negation_counts():
    scores = torch.arange(5.0)[None]
    assert make_fx(lambda each: kv.topk(each, 1))(-scores)(scores).item() == 4
    assert kv.topk(torch._neg_view(scores), 1).item() == 0


SCORES = np.zeros((4, 8), np.float32)
FOUR = np.zeros(4, np.int32)
TABLE = np.zeros((4, 2), np.int32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scores": [[1.0]]}, "scores is .*__dlpack__"),
        ({"scores": SCORES.astype(np.float64)}, "scores is float64"),
        ({"scores": torch.zeros(4, 8, dtype=torch.int32)}, "scores is int32"),
        ({"scores": torch.zeros(4, 8, device="meta")}, "scores"),
        ({"scores": torch.zeros(4, 8).to_sparse()}, "scores"),
        ({"scores": SCORES[0]}, "scores has 1 axis; expected 2"),
        ({"scores": SCORES.T}, "columns of scores are 8 elements apart"),
        ({"k": 0}, "k is 0; expected 1 to 4096"),
        ({"k": 4097}, "k is 4097"),
        ({"k": 2.0}, "k is 2.0"),
        ({"k": True}, "k is True"),
        ({"k": 2**70}, "k is .*64 bits"),
        ({"lengths": FOUR[:3]}, "length of lengths is 3; expected 4"),
        ({"lengths": FOUR, "next_n": 2}, "length of lengths is 4; expected 2"),
        ({"lengths": FOUR.astype(np.float32)}, "lengths is float32"),
        ({"lengths": TABLE}, "lengths has 2 axes"),
        ({"lengths": [[1], [1, 2]]}, "lengths"),
        ({"next_n": 3}, "4 rows; expected a multiple of next_n"),
        ({"next_n": 0}, "next_n is 0"),
        ({"compress_ratio": 4}, "no lengths"),
        ({"lengths": FOUR, "compress_ratio": 0}, "compress_ratio is 0"),
        ({"starts": FOUR}, "starts and ends go together"),
        ({"lengths": FOUR, "starts": FOUR, "ends": FOUR}, "not both"),
        ({"block_table": TABLE}, "needs block_tokens"),
        ({"block_tokens": 4}, "no block_table"),
        ({"block_table": TABLE[:2], "block_tokens": 4}, "length of block_table is 2"),
        ({"table_rows": FOUR}, "table_rows, but no block_table"),
        ({"block_table": TABLE, "block_tokens": 4, "table_rows": [0]}, "length of table_rows is 1"),
        ({"block_table": TABLE, "block_tokens": 4, "offsets": FOUR}, "or offsets; not both"),
        ({"offsets": FOUR[:3]}, "length of offsets is 3; expected 4"),
        ({"deterministic": "yes"}, "deterministic is 'yes'"),
        ({"out": TABLE.astype(np.int64)}, "out is int64"),
        ({"out": TABLE[:3]}, r"out has shape \[3, 2\]; expected \[4, 2\]"),
        ({"out": np.broadcast_to(TABLE, (4, 2))}, "out is read-only"),
        ({"out": torch.zeros(2, dtype=torch.int32).expand(4, 2)}, "rows of out overlap"),
        ({"out": SCORES.view(np.int32)[:, :2]}, "out overlaps scores"),
        ({"out": TABLE, "lengths": TABLE[:, 0]}, "out overlaps lengths"),
        ({"domains": 2}, "domains is 2"),
        ({"stream": "main"}, "stream is 'main'"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises(kv.InvalidArgument, match=words):
        kv.topk(**{"scores": SCORES, "k": 2} | arguments)


def test_domains_fail_closed_without_their_gpu():
    with pytest.raises(kv.InvalidArgument, match="gpu is 99"):
        kv.Domains(gpu=99)
    with pytest.raises(kv.InvalidArgument, match="count of domains is 1"):
        kv.Domains(1)
