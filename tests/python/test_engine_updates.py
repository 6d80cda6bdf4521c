"""Fingerprints of tensors, and the identity of weights that change in place."""

import random

import pytest
import torch

from kvferry._engine.file_digests import FileSet
from kvferry._engine.fingerprint import Fingerprint
from kvferry._engine.identity import WeightUpdates
from kvferry._engine.weight_log import WeightLog

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CPU = torch.device("cpu")


def digest(tensor, device=CPU):
    return Fingerprint(tensor, torch.device(device)).digest()


def noise(size, seed=0):
    return torch.randint(256, (size,), generator=torch.manual_seed(seed), dtype=torch.uint8)


@pytest.mark.parametrize("size", [1, 7, 1 << 18, (5 << 18) + 3])
def test_any_flipped_bits_or_swapped_words_change_a_fingerprint(size):
    data, choose = noise(size), random.Random(size)
    variants = {
        data.numpy().tobytes(),
        data.flip(0).numpy().tobytes(),
        data.roll(4).numpy().tobytes(),
    }
    for flips in [1, 2] * 10:
        changed = data.clone()
        for position in choose.choices(range(size), k=flips):
            changed[position] ^= choose.choice([1, 128])
        variants.add(changed.numpy().tobytes())
    digests = {digest(torch.frombuffer(bytearray(each), dtype=torch.uint8)) for each in variants}
    assert len(digests) == len(variants)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_fingerprint_follows_values_and_not_their_place(device):
    data = noise((1 << 19) + 2).view(torch.bfloat16)[1:].view(512, 512)
    assert digest(data) == digest(data.T.contiguous().T) == digest(data.clone().to(device), device)
    assert (
        len({digest(each) for each in (data, data.T, data.view(-1), data.view(torch.int16))}) == 4
    )


class Rank:
    """Rank `number` of `ranks`, with its share of the rows of two tensors."""

    def __init__(self, number=0, ranks=1, files=()):
        self._rows = slice(number, None, ranks)
        self.parameters = {name: torch.zeros(4, 4)[self._rows].clone() for name in "ab"}
        self.log = WeightLog(self.parameters.items, CPU, files)

    def load(self, **values):
        tensors = [(name, torch.full((4, 4), float(value))) for name, value in values.items()]
        for name, tensor in self.log.record_tensors("", tensors):
            self.parameters[name].copy_(tensor[self._rows])
        return self


def test_one_update_has_one_name_in_any_layout_and_in_any_pieces():
    whole, half = Rank().load(a=1, b=2), Rank(1, 2).load(b=2)
    assert (
        half.log.inspect(only_loads=True) != whole.log.inspect(only_loads=True) != WeightUpdates()
    )
    assert half.load(a=1, b=2).log.inspect(only_loads=True) == whole.log.inspect(only_loads=True)
    assert Rank().load(a=2, b=1).log.inspect(only_loads=True) != whole.log.inspect(only_loads=True)


def test_a_write_that_bypasses_the_loader_changes_the_identity():
    names = set()
    for value in (3, 4, 4):
        rank = Rank().load(a=1)
        rank.parameters["b"][0, 0] = value
        names.add(rank.log.inspect(only_loads=False))
    assert len(names) == 2


def test_weights_that_did_not_change_keep_their_name():
    rank = Rank()
    assert rank.log.inspect(only_loads=False) == WeightUpdates()
    rank.parameters["a"] += 1
    assert (
        rank.log.inspect(only_loads=True) == rank.log.inspect(only_loads=False) != WeightUpdates()
    )
    rank.parameters["a"] -= 1
    assert rank.log.inspect(only_loads=False) == WeightUpdates()


def test_checkpoints_are_named_by_their_files_and_their_order(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, content in [("first", "0"), ("new", "1"), ("copy", "1")]:
        (tmp_path / name).write_text(content)

    def after(*steps):
        rank = Rank(files=[FileSet([tmp_path / "first"])])
        for step in steps:
            if step == "tensors":
                rank.load(a=1)
            else:
                rank.log.record_files([FileSet([tmp_path / step])])
        return rank.log.inspect(only_loads=True)

    assert after("new") == after("copy") == after("new", "copy") != WeightUpdates()
    assert after("new", "tensors") != after("tensors", "new") != after("new")
    assert after("tensors", "new", "first") == WeightUpdates()
