"""The manual's Python examples print the output that it shows, and its links resolve."""

import re

import pytest
from manual import PAGES, examples


@pytest.mark.parametrize(
    ("code", "printed"),
    [pytest.param(*example, id=page.name) for page in PAGES for example in examples(page)],
)
def test_example_runs(code, printed, capsys):
    exec(code, {})
    assert capsys.readouterr().out == printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
