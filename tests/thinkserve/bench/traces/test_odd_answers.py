import argparse
import json

import pytest

from thinkserve.bench.traces import replay
from thinkserve.bench.traces.format import read_traces
from thinkserve.errors import UserError

DIGITS = "1234567890" * 550
AS_JSON = {
    "text": f'"{DIGITS}"',
    "integer": DIGITS,
    "decimal": f"0.{DIGITS}",
    "fraction": f'"1/{DIGITS}"',
    "exponent": "1E999999999",
    "null byte": '"1\\u0000"',
    "surrogate": '"1\\ud800"',
}


def trace_file(folder, value, gold="7", final_answer="7", probe="7", cut="7"):
    """One run that exits at its last probe. `value` is the JSON in the place of "?"."""
    probes = [
        {"position": at, "cost": 3, "answer": answer, "logprobs": [0, logprob, 0]}
        for at, answer, logprob in [(200, "8", -1), (400, probe, 0)]
    ]
    run = {"id": "a", "model": "any", "gold": gold, "final_answer": final_answer, "tokens": 1000}
    run |= {"answer_tokens": 100, "probes": probes, "cuts": [[100, cut], [800, cut]]}
    path = folder / "runs.jsonl"
    path.write_text(json.dumps(run).replace('"?"', value))
    return path


@pytest.mark.parametrize("value", AS_JSON.values(), ids=AS_JSON)
@pytest.mark.parametrize(
    ("fields", "changed", "accuracy", "cut_accuracy"),
    [
        (["gold"], 0, 0, 0),
        (["final_answer"], 1, 1, 1),
        (["probe"], 1, 0, 1),
        (["cut"], 0, 1, 0),
        (["gold", "final_answer", "probe", "cut"], 0, 1, 1),
    ],
)
def test_replay_scores_an_odd_answer_in_any_field(
    tmp_path, capsys, value, fields, changed, accuracy, cut_accuracy
):
    path = trace_file(tmp_path, value, **dict.fromkeys(fields, "?"))
    parser = argparse.ArgumentParser()
    replay.add_arguments(parser)
    assert replay.run(parser.parse_args([str(path), "--json"])) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["exit_rate"], result["changed"], result["accuracy"]) == (1, changed, accuracy)
    assert result["fixed_budget"]["accuracy"] == cut_accuracy


@pytest.mark.parametrize("number", [DIGITS, f"0.{DIGITS}", "1e999", "0.5"], ids=len)
def test_an_answer_that_is_a_bare_number_keeps_its_digits(tmp_path, number):
    assert read_traces(trace_file(tmp_path, number, gold="?"))[0].gold == number


def test_a_line_that_is_nested_too_deeply_is_named(tmp_path):
    with pytest.raises(UserError, match="line 1: the JSON is nested too deeply"):
        read_traces(trace_file(tmp_path, "[" * 100_000, gold="?"))
