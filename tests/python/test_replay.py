"""`kvferry replay`: hit rates, trace formats and bad input."""

import json
from pathlib import Path

import pytest

PUBLISHED = Path(__file__).parents[3] / "shared" / "traces" / "conversation.jsonl"
LINES = [
    '{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 1, "input_length": 1024, "output_length": 5, "hash_ids": [3, 4]}',
    '{"timestamp": 2, "input_length": 1536, "output_length": 5, "hash_ids": [0, 1, 5]}',
]


def hit_rates(cli, trace, *options):
    out = cli("replay", trace, "--page-bytes", 256, "--json", "-", *options)
    return [round(run["hit_rate"], 4) for run in json.loads(out)["runs"]]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="Mooncake's conversation trace is not here")
@pytest.mark.parametrize(
    ("options", "expected"),
    [((), [0.0431, 0.2172, 0.2997]), (("--keep-partial",), [0.0407, 0.2091, 0.2891])],
)
def test_it_agrees_with_an_independent_replay(cli, options, expected):
    assert hit_rates(cli, PUBLISHED, "--capacity", "1000,10000,all", *options) == expected


@pytest.mark.parametrize(
    "text", ["\n".join(LINES), "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", "\r".join(LINES)]
)
def test_a_trace_reads_however_it_was_saved(cli, tmp_path, text):
    (tmp_path / "trace").write_bytes(text.encode())
    assert hit_rates(cli, tmp_path / "trace", "--capacity", "2,3,99") == [0, 0.1429, 0.2857]


def test_it_prints_a_table_and_plots(cli, tmp_path):
    trace, plot = tmp_path / "[bold] $x$.jsonl", tmp_path / "plot.svg"
    trace.write_text("\n".join(LINES))
    assert "0.2857" in cli("replay", trace, "--plot", plot)
    assert "hit rate" in plot.read_text()
    assert "overwrite" in cli("replay", trace, "--json", trace, status=2)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (LINES[0][:-9], "not JSON"),
        ("[1]", "object"),
        ('{"input_length": 5}', "hash_ids"),
        ('{"input_length": 5, "hash_ids": [true]}', "hash_ids"),
        ('{"input_length": -1, "hash_ids": []}', "input_length"),
        ('{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--page-tokens"),
        pytest.param("[" * 100000, "nested", id="deep"),
    ],
)
def test_a_broken_line_is_reported_with_its_number(cli, tmp_path, line, named):
    (tmp_path / "trace").write_text(f"{LINES[0]}\n\n{line}\n{LINES[1]}\n")
    error = cli("replay", tmp_path / "trace", status=2)
    assert "line 3" in error and named in error


def test_bad_input_is_named_in_the_error(cli, tmp_path):
    trace = tmp_path / "trace"
    assert "cannot be read" in cli("replay", trace, status=2)
    trace.write_text("")
    assert "no request" in cli("replay", trace, status=2)
    trace.write_text(LINES[0])
    for option, value in (("--capacity", "0"), ("--page-bytes", "100"), ("--page-tokens", "0")):
        assert option in cli("replay", trace, option, value, status=2)
