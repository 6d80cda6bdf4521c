"""Which releases of vLLM kvferry fits."""

import vllm

_SUPPORTED = "0.36"


class UnsupportedRelease(ImportError):
    def __init__(self, detail: str = "") -> None:
        super().__init__(
            f"kvferry supports vLLM {_SUPPORTED}, and this is {vllm.__version__}"
            f"{f', where {detail}' if detail else ''}; "
            f"run `pip install 'vllm=={_SUPPORTED}.*'`, or find a kvferry release for this one"
        )


def is_supported() -> bool:
    return bool(vllm.__version__.startswith(f"{_SUPPORTED}."))
