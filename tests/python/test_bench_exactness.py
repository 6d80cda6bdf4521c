"""The benchmark's check of a top-k kernel's result."""

import pytest
import torch

from kvferry._bench.topk_peers import is_exact

SCORES = torch.tensor([[1.0, 5.0, 3.0, 3.0, 0.0]])


@pytest.mark.parametrize("indices", [[1, 2], [3, 1]])
def test_any_order_and_either_of_two_ties_is_exact(indices):
    assert is_exact(SCORES, torch.tensor([indices], dtype=torch.int32))


@pytest.mark.parametrize("indices", [[1, 0], [1, 2, 2], [1, -1], [1, 5]])
def test_a_lower_repeated_or_missing_score_is_not(indices):
    assert not is_exact(SCORES, torch.tensor([indices], dtype=torch.int32))
