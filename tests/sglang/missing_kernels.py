"""Stands in for SGLang's GPU kernel package, which has no build for the CPU.

SGLang imports many kernels that an engine on the CPU never calls. Each of them raises if called.
"""

import sys

import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} does not exist on the CPU")

    return missing


torch.ops.sgl_kernel = sys.modules[f"{__name__}.mamba"] = sys.modules[__name__]
