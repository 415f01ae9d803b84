"""The figures that docs/results.md gives for the recorded runs are those of today's rules."""

import json
from pathlib import Path

import pytest

from thinkserve.cli import main

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "row", "flags"),
    [
        ("bfcl", "BFCL", ["--no-probes"]),
        ("json", "JSON extraction", ["--no-probes"]),
        ("bbh", "BIG-Bench Hard", []),
        ("cruxeval", "CRUXEval", []),
    ],
)
def test_a_replay_gives_the_published_figures(capsys, name, row, flags):
    traces = str(HERE / f"{name}.jsonl.gz")
    assert main(["bench", "replay", traces, "--draft-first", "--json", *flags]) == 0
    (figures,) = json.loads(capsys.readouterr().out)["by_kind"].values()
    results = (HERE.parents[1] / "docs/results.md").read_text("utf-8").splitlines()
    (published,) = (line for line in results if line.startswith(f"| {row}"))
    assert f"**{figures['tokens_saved']:.1%} (" in published
    changed = f"{figures['changed_runs']} of {figures['compared']}"
    assert f"| {figures['drafts_kept']} | {changed} (" in published
