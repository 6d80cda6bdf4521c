"""Checks that a folder of the C++ sources includes only itself and the folders before it.

python scripts/check_includes.py SRC
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# As in docs/architecture.md.
ORDER = (
    "runtime",
    "layout",
    "copy",
    "staging",
    "transport",
    "transport/tcp",
    "transport/ipc",
    "transport/ucx",
    "transport/nixl",
    "transfer/protocol",
    "transfer/agent",
    "store/schema",
    "store/index",
    "store/tier",
    "store/disk",
    "store/cluster",
    "store/service",
    "store/rpc",
    "store/client",
    "topk",
    "sparse",
)
_COUNTED_AS_PARENT = ("os", "cpu", "cuda", "sender", "receiver")
_INCLUDE = re.compile(r'^\s*#\s*include "(?!kvferry/)([^"]+)"', re.MULTILINE)
_VENDOR_INCLUDE = re.compile(r"^\s*#\s*include [<\"](cuda|nvtx|[a-z]+/cuda/)", re.MULTILINE)


def folder_of(path: Path) -> str:
    return "/".join(part for part in path.parent.parts if part not in _COUNTED_AS_PARENT)


def problems_of(path: Path, text: str) -> Iterator[str]:
    own = folder_of(path)
    if own not in ORDER:
        yield f"{path} is in none of the folders that {Path(__file__).name} lists"
        return
    allowed = ORDER[: ORDER.index(own) + 1]
    for included in _INCLUDE.findall(text):
        if folder_of(Path(included)) not in allowed:
            yield f"{path} includes {included}, which is not in {own}/ or a folder before it"
    if "cuda" not in path.parts and _VENDOR_INCLUDE.search(text):
        yield f"{path} includes a CUDA header, and is not in a cuda/ folder"


def main(root: Path) -> int:
    problems = [
        problem
        for path in sorted(root.rglob("*"))
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh")
        for problem in problems_of(path.relative_to(root), path.read_text(encoding="utf-8"))
    ]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
