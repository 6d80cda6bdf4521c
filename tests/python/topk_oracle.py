"""The deterministic top-k, by a full stable sort."""

import torch


def random_scores(rows, width, device, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(device)


def expected(scores, k, counts=None):
    rows, width = scores.shape
    at = torch.arange(width, device=scores.device)
    counts = torch.as_tensor([width] * rows if counts is None else counts, device=scores.device)
    # float64 has room below every score for NaN, and below NaN for positions past the count.
    values = scores.detach().double().nan_to_num(nan=-1e200, neginf=-1e100) + 0.0
    values = values.masked_fill(at >= counts[:, None], -1e300)
    best = values.sort(descending=True, stable=True).indices[:, :k].sort().values
    result = torch.full((rows, k), -1, dtype=torch.int32, device=scores.device)
    result[:, : best.shape[1]] = best.masked_fill(best >= counts[:, None], -1)
    return result
