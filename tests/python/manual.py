"""The Python examples in the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def examples(page):
    """Each example's code, and the output that the page shows for it."""
    return _EXAMPLE.findall(page.read_text(encoding="utf-8"))
