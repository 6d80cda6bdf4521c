"""Fills the gaps in SGLang's kernels for the CPU, which show with no connector too.

Pools, trees and schedulers stay as they are.
"""

from itertools import pairwise

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models import lfm2
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod


def _reading_windows_where_they_are(attend):
    """Plain attention writes a window's rows to their own slots, but reads those of all tokens."""

    def translated(backend, query, output, keys, values, slots, *arguments, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
            slots = backend.token_to_kv_pool.full_to_swa_index_mapping[slots]
        return attend(backend, query, output, keys, values, slots, *arguments, **options)

    return translated


def _convolve(inputs, weight, bias, state):
    """A causal convolution of [channel, token] that continues from `state`, and updates it."""
    joined = torch.cat([state.to(inputs.dtype), inputs], dim=1)
    state.copy_(joined[:, -state.shape[1] :])
    return torch.conv1d(joined[None], weight[:, None], bias, groups=len(weight))[0]


def _convolve_prompts(inputs, weight, bias, *, conv_states, cache_indices, **batch):
    outputs = []
    for number, (start, stop) in enumerate(pairwise(batch["query_start_loc"].tolist())):
        state = conv_states[int(cache_indices[number])]
        if not batch["has_initial_state"][number]:
            state.zero_()
        outputs.append(_convolve(inputs[:, start:stop], weight, bias, state))
    return torch.cat(outputs, dim=1)


def _convolve_tokens(inputs, states, weight, bias, *, conv_state_indices, **_):
    pairs = zip(inputs, conv_state_indices.tolist(), strict=True)
    return torch.cat([_convolve(x[:, None], weight, bias, states[slot]).T for x, slot in pairs])


def _without_pinning(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def fill():
    lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = _convolve_prompts, _convolve_tokens
    # Adapters pin memory, which needs a GPU.
    torch.tensor, torch.zeros = _without_pinning(torch.tensor), _without_pinning(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        attend = getattr(TorchNativeAttnBackend, name)
        setattr(TorchNativeAttnBackend, name, _reading_windows_where_they_are(attend))
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # For data parallelism.
    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
