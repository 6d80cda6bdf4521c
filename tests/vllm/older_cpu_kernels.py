"""Lets this vLLM's state layers call the CPU kernels of the earlier release that the tests have.

Those kernels lack the arguments for keeping a state in the middle of a step. An engine names
`Adapter` as its `worker_extension_cls`, so that every worker process imports this module.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops


class Adapter:
    pass


def _mamba_scan(out, states, x, dt, a, b, c, d, z, starts, chunk_states=None, chunk_starts=None):
    scan = torch.ops._C.mamba_chunk_scan_fwd_cpu
    if chunk_states is None:
        scan(out, states, x, dt, a, b, c, d, z, starts)
        return
    for chunk, (start, stop) in enumerate(pairwise(chunk_starts.tolist())):
        request = int((starts <= start).sum()) - 1
        state, rows = states[request : request + 1], slice(start, stop)
        gate = None if z is None else z[rows]
        bounds = torch.tensor([0, stop - start], dtype=torch.int32)
        scan(out[rows], state, x[rows], dt[rows], a, b[rows], c[rows], d, gate, bounds)
        chunk_states[chunk] = state[0]


def _delta_rule(checkpoint_offsets=None, checkpoint_slots=None, **arguments):
    assert checkpoint_offsets is None, "these kernels need an engine without prefix caching"
    return torch.ops._C.chunk_gated_delta_rule_cpu(**arguments)


_cpu_ops.mamba_chunk_scan_fwd_cpu = _mamba_scan
_cpu_ops.chunk_gated_delta_rule_cpu = _delta_rule
