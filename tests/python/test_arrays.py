"""What may be given as an array or a table."""

import pickle

import numpy as np
import pytest
import torch
from oracle import Layout, Rank

import kvferry as kv


def cache_of(array):
    return kv.Cache([kv.Plane("k", [array], axes="block token dim", replicated=True)])


def copy_reversed(source, destination):
    kv.copy(cache_of(source).span([2, 1, 0], 12), cache_of(destination).span([0, 1, 2], 12))


def numbers():
    return np.arange(3 * 4 * 16, dtype=np.uint8).reshape(3, 4, 16)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float16", "float32", "int64", "complex128"])
def test_numpy_and_pytorch_name_a_dtype_alike(dtype):
    source = numbers().view(dtype)
    destination = torch.zeros(source.shape, dtype=getattr(torch, dtype))
    copy_reversed(source, destination)
    assert destination.numpy().tobytes() == source[::-1].tobytes()
    assert cache_of(source).spec.planes[0].dtype == dtype


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_dtypes_that_numpy_lacks(name):
    if not hasattr(torch, name):
        pytest.skip(f"this PyTorch has no {name}")
    destination = np.zeros_like(numbers())
    views = [torch.from_numpy(a).view(getattr(torch, name)) for a in (numbers(), destination)]
    copy_reversed(*views)
    np.testing.assert_array_equal(destination, numbers()[::-1])
    assert cache_of(views[0]).spec.planes[0].dtype == name


def test_dtypes_of_one_size_are_not_mixed():
    source, destination = torch.ones(3, 4, 8).bfloat16(), torch.zeros(3, 4, 8).half()
    with pytest.raises(kv.Mismatch, match=r"'k'.*bfloat16.* float16"):
        copy_reversed(source, destination)
    assert not destination.any()


def test_strided_tensors_are_used_in_place():
    order = ("head", "dim0", "block", "token")
    source = Rank(Layout(order=order, padded=("token",), offset=1), "cpu").fill()
    destination = Rank(Layout(padded=("dim0", "head"), offset=5, block_rows=3), "cpu")
    kv.copy(source.span, destination.span)
    destination.check()


def test_tensors_that_require_grad_or_come_from_inference_mode():
    source = torch.nn.Parameter(torch.rand(3, 4, 8))
    with torch.inference_mode():
        destination = torch.zeros(3, 4, 8)
    copy_reversed(source, destination)
    assert torch.equal(destination, source.flip(0))


def test_a_read_only_array_is_a_source_but_no_destination():
    frozen, writable = numbers(), np.zeros_like(numbers())
    frozen.flags.writeable = False
    copy_reversed(frozen, writable)
    np.testing.assert_array_equal(writable, frozen[::-1])
    with pytest.raises(kv.InvalidArgument, match="read-only"):
        copy_reversed(np.zeros_like(frozen), frozen)
    np.testing.assert_array_equal(frozen, numbers())


def test_a_broadcast_tensor_is_a_source_but_no_destination():
    broadcast, dense = torch.rand(3, 1, 8).expand(3, 4, 8), torch.zeros(3, 4, 8)
    copy_reversed(broadcast, dense)
    assert torch.equal(dense, broadcast.flip(0))
    with pytest.raises(kv.InvalidArgument, match="overlap"):
        copy_reversed(dense, broadcast)


@pytest.mark.parametrize(
    "table",
    [
        [2, 1, 0],
        (2, 1, 0),
        range(2, -1, -1),
        [2, 1, 0, -1, 99],
        [np.int32(2), np.int64(1), 0],
        np.array([2, 1, 0], np.uint8),
        np.array([2, 1, 0], ">i4"),
        np.arange(3)[::-1],
        torch.tensor([2, 1, 0], dtype=torch.int32),
        torch.tensor([[2, 9], [1, 9], [0, 9]])[:, 0],
        {"default": [2, 1, 0], "unused": [7]},
    ],
    ids=repr,
)
def test_kinds_of_table(table):
    destination = np.zeros_like(numbers())
    kv.copy(cache_of(numbers()).span(table, 12), cache_of(destination).span([0, 1, 2], 12))
    np.testing.assert_array_equal(destination, numbers()[::-1])


def test_a_span_has_its_own_copy_of_the_table():
    table, destination = np.arange(3), np.zeros_like(numbers())
    span = cache_of(numbers()).span(table, 12)
    table[:] = 0
    kv.copy(span, cache_of(destination).span([0, 1, 2], 12))
    np.testing.assert_array_equal(destination, numbers())


def test_a_spec_pickles_and_omits_the_memory():
    spec = Rank(Layout(tensor=(1, 2), token_shard=(1, 2, 8))).cache.spec
    clone = pickle.loads(pickle.dumps(spec))
    assert clone == spec and hash(clone) == hash(spec)
    assert spec == Rank(Layout(tensor=(1, 2), token_shard=(1, 2, 8), offset=3)).cache.spec
    assert (spec.model, spec.token_shard) == ("test", (1, 2, 8))
    plane = spec.planes[0]
    assert (plane.name, plane.heads, plane.row_shape) == ("k", kv.Heads(2, 4, 4), (16,))
