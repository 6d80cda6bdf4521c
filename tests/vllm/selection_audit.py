"""A worker extension that compares each of the sparse indexer's selections with PyTorch's.

It counts on the GPU, so that it also works in the replays of a CUDA graph.
"""

from functools import cache, wraps

import torch
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk


@cache
def _counts():
    """Wrong rows; then the rows with more than k scores, in decode and in prefill."""
    with torch.inference_mode(False):
        return torch.zeros(3, dtype=torch.int64, device="cuda")


def _audit(logits, starts, ends, selected, counter):
    k, columns = selected.shape[1], torch.arange(logits.shape[1], device=logits.device)
    valid = (columns >= starts[:, None]) & (columns < ends[:, None])
    padded = torch.nn.functional.pad(
        logits.masked_fill(~valid, -torch.inf), (0, k), value=-torch.inf
    )
    ordered = selected.long().sort().values
    picked = padded.gather(1, torch.where(ordered < 0, logits.shape[1], ordered + starts[:, None]))
    repeats = (ordered.diff() == 0) & (ordered[:, 1:] >= 0)
    differs = picked.sort(descending=True).values != padded.topk(k).values
    _counts()[0] += (repeats.any(1) | differs.any(1)).sum()
    _counts()[counter] += (ends - starts > k).sum()


def _audit_selections():
    decode, prefill = SparseIndexerTopk.forward, SparseIndexerTopk.forward_prefill

    @wraps(decode)
    def audited_decode(self, logits, seq_lens, next_n, out, k, max_seq_len):
        decode(self, logits, seq_lens, next_n, out, k, max_seq_len)
        ends = self._row_ends(seq_lens, next_n, len(logits))
        _audit(logits, torch.zeros_like(ends), ends, out[: len(logits), :k], 1)

    def audited_prefill(self, logits, starts, ends, out, k):
        prefill(self, logits, starts, ends, out, k)
        starts = torch.zeros_like(ends) if starts is None else starts
        _audit(logits, starts, ends, out[: len(logits), :k], 2)

    SparseIndexerTopk.forward, SparseIndexerTopk.forward_prefill = audited_decode, audited_prefill


class SelectionAudit:
    def init_worker_extension(self):
        """kvferry's hook is installed after this call, and before the model loads."""
        load_model = self.load_model

        def audit_and_load(*arguments, **options):
            _audit_selections()
            return load_model(*arguments, **options)

        self.load_model = audit_and_load

    def take_audit(self):
        counts = dict(zip(("wrong", "decode", "prefill"), _counts().tolist(), strict=True))
        _counts().zero_()
        return counts | {"by": SparseIndexerTopk.forward.__module__}
