"""Describes recurrent state: by head for Mamba 2 and Gated DeltaNet, and otherwise whole."""

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from .._engine.planes import STATE_AXES, PlaneView, join_words
from ._layers import LayerCache

# By vLLM's Mamba type: the plane format, and the convolution input that has the state's heads.
_KINDS = {"MAMBA2": ("mamba2", "x"), "GDN_ATTN": ("gated_deltanet", "v")}


def state_views(layer: LayerCache) -> list[PlaneView]:
    spec = layer.spec
    # Split by head only if the layer declares exactly these two sharded components.
    if spec.mamba_type.name not in _KINDS or list(spec.components) != ["conv", "temporal"]:
        return [_whole(layer)]
    kind, values = _KINDS[spec.mamba_type.name]
    if not current_platform.is_cuda():  # Other devices' kernels may reorder a head's state.
        kind = f"vllm {current_platform.device_name} {kind}"

    conv, ssm = spec.split_states(layer.tensor)
    _, heads, head_width, state_width = ssm.shape
    views = [PlaneView("ssm", ssm, STATE_AXES, layer.shard(heads), kind)]
    # Each of the convolution's inputs is sharded on its own.
    declared = spec.components["conv"]
    inputs = declared.components
    by_channel = conv if declared.dim_first else conv.mT
    sections = by_channel.split([part.num_heads for part in inputs.values()], dim=1)
    for (name, part), channels in zip(inputs.items(), sections, strict=True):
        array = channels.unflatten(1, (-1, head_width if name == values else state_width))
        held = layer.shard(array.shape[1], part.max_tp_shards)
        views.append(PlaneView(f"conv_{name.lower()}", array, STATE_AXES, held, kind))
    return views


def _whole(layer: LayerCache) -> PlaneView:
    spec = layer.spec
    description = join_words(
        current_platform.device_name,
        spec.mamba_type.name,
        "DS" if is_conv_state_dim_first() else "SD",
        str(spec.shapes),
        str(spec.dtypes),
    )
    pages = layer.tensor.view(len(layer.tensor), 1, -1)
    heads = None if spec.tp_replicated else layer.shard(1)
    return PlaneView("state", pages, "block head dim", heads, description, neutral=False)
