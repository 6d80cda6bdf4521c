"""Fails if a test was skipped for a reason that is not listed, or if a report has no test that ran.

python scripts/check_skips.py LIST JUNIT_REPORT...
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def skipped_tests(report: ElementTree.Element) -> Iterator[tuple[str, str]]:
    """Each one's name, and text that holds its reason. CTest has that in the test's output."""
    for case in report.iter("testcase"):
        skipped = case.find("skipped")
        if skipped is not None or case.get("status") == "disabled":
            message = "" if skipped is None else skipped.get("message", "")
            yield case.attrib["name"], " ".join([message, *case.itertext()]).strip()


def main(listing: Path, reports: list[Path]) -> int:
    lines = listing.read_text(encoding="utf-8").splitlines()
    reasons = [line for line in lines if line and not line.startswith("#")]
    problems, allowed = [], Counter[str]()
    for path in reports:
        report = ElementTree.parse(path).getroot()
        skipped = list(skipped_tests(report))
        if len(skipped) == len(list(report.iter("testcase"))):
            problems.append(f"{path.name}: no test ran")
        for name, text in skipped:
            if reason := next((each for each in reasons if each in text), None):
                allowed[reason] += 1
            else:
                problems.append(f"{path.name}: {name} was skipped, and {listing} lacks why: {text}")
    for reason, count in allowed.items():
        print(f"{count} skipped: {reason}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
