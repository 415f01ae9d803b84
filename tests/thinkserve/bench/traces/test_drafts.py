import json
import math

import pytest

from thinkserve.bench.traces import calibrated
from thinkserve.cli import main

SURE, UNSURE = 0.999999, 0.1


def call(**arguments):
    return json.dumps([{"arguments": arguments, "name": "f"}], sort_keys=True)


def reply(position, tokens, answer, unsure_at=None):
    odds = [UNSURE if at == unsure_at else SURE for at in range(len(tokens))]
    return {
        "position": position,
        "cost": len(tokens),
        "tokens": tokens,
        "answer": answer,
        "logprobs": list(map(math.log, odds)),
        "closed_thinking": True,
    }


def called(position, unsure_at=None, **arguments):
    """A call in 6 tokens. The fourth has the arguments."""
    tokens = ["\n", "<tool_call>", '{"name": "f", "arguments": ', json.dumps(arguments)]
    return reply(position, [*tokens, "}</tool_call>", "<eos>"], call(**arguments), unsure_at)


def tool_run(id, draft, **fields):
    """A run of 400 tokens. Like a published fixture, it has no prompt, gold answer or thinking."""
    return {
        "id": id,
        "model": "any",
        "kind": "tool_call",
        "final_answer": call(x=1),
        "tokens": 400,
        "answer_tokens": 8,
        "truncated": False,
        "probes": [],
        "thinking_start": 1,
        "closing_tokens": 2,
        "suffix_tokens": 2,
        "draft": draft,
        "prompt": "\n**Final Answer**\n\\boxed",
    } | fields


def short_run(guess="7", unsure_at=None, drafted="7"):
    """The guess has 3 tokens, and the draft 10."""
    draft = reply(1, [*["So "] * 8, f"\\boxed{{{drafted}}}", "<eos>"], drafted)
    guessed = reply(1, ["{", guess, "}"], guess, unsure_at)
    return tool_run("s", draft, kind="short", final_answer="7", guess=guessed, suffix_tokens=9)


UNTHINKING = tool_run("direct", None, tokens=8, thinking_start=None)


@pytest.fixture
def bench(tmp_path, capsys):
    def run(runs, *flags, status=0):
        (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
        assert main(["bench", "replay", str(tmp_path / "runs.jsonl"), *flags]) == status
        printed = capsys.readouterr()
        return (
            printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out
        )

    return run


BLOCK, HANDOVER = 3, 2


@pytest.mark.parametrize(
    ("run", "tokens", "kept"),
    [
        (tool_run("sure", called(1, x=1)), BLOCK + HANDOVER + 6, 1),
        (tool_run("unsure", called(1, 3, x=1)), 400 + HANDOVER + 4 + HANDOVER, 0),
        (tool_run("unended", called(1, x=1) | {"closed_thinking": False}), 400 + HANDOVER + 6, 0),
        (
            tool_run("prose", reply(1, ["\n", "No", " need", "<eos>"], "")),
            400 + 2 * HANDOVER + 2,
            0,
        ),
        (short_run(), BLOCK + 3 + 3 + HANDOVER + 10, 1),
        (short_run(unsure_at=1), 400 + 3, 0),
        (short_run(drafted="8"), 400 + 3 + 3 + HANDOVER + 10, 0),
    ],
)
def test_all_that_a_server_would_generate_for_a_draft_is_charged(bench, run, tokens, kept):
    result = bench([run], "--draft-first", "--json")
    assert result["tokens_saved"] == pytest.approx(1 - tokens / 400)
    figures = result["by_kind"][run["kind"]]
    assert (figures["drafts_kept"], figures["drafts_discarded"]) == (kept, 1 - kept)


def test_drafts_are_scored_only_on_request_and_at_the_threshold_given(bench):
    runs = [tool_run("a", called(1, 3, x=1))]
    assert bench(runs, "--json")["tokens_saved"] == 0
    assert "Give --draft-first" in bench(runs)
    assert bench(runs, "--draft-threshold", "0.05", "--json")["exit_rate"] == 1


def test_a_draft_that_does_not_fit_the_token_limit_is_not_kept(bench):
    def exits_under(limit):
        flags = ("--draft-first", "--answer-reserve", "0", "--json", "--max-tokens", str(limit))
        return bench([tool_run("a", called(1, x=1))], *flags)["exit_rate"]

    assert (exits_under(BLOCK + 6), exits_under(BLOCK + 5)) == (1, 0)


def test_a_whole_answer_that_settles_is_charged_once(bench):
    run = tool_run("a", called(1, 3, x=1), probes=[called(70, x=1), called(140, x=1)])
    first_probe, ran_on, closing, answer = 6, 6 + 8, 2, 6
    tokens = 140 + first_probe + ran_on + closing + answer
    assert bench([run], "--json")["tokens_saved"] == pytest.approx(1 - tokens / 400)
    after_draft = bench([run], "--draft-first", "--json")
    assert after_draft["tokens_saved"] == pytest.approx(1 - (tokens + 2 * HANDOVER + 4) / 400)
    assert bench([run], "--draft-first", "--no-probes", "--json")["exit_rate"] == 0


@pytest.mark.parametrize(
    ("drafted", "flags", "keeps"),
    [(1, (), True), (2, (), False), (1, ("--no-draft-first",), False)],
)
def test_under_a_limit_the_audit_turns_on_only_safe_drafts(
    bench, monkeypatch, drafted, flags, keeps
):
    monkeypatch.setattr(calibrated, "STREAMS", 1)
    monkeypatch.setattr(calibrated, "REQUESTS", 400)
    runs = [tool_run("a", called(1, x=drafted))]
    figures = bench(runs, "--max-changed", "0.05", "--json", *flags)["calibrated"]
    audited, kept = figures["audited"], figures["drafts_kept"]
    assert (kept, figures["changed"]) == (400 - audited if keeps else 0, 0)
    assert (kept > 0) == keeps
    in_audits = 0 if flags else audited * (6 + HANDOVER)
    tokens = (400 - kept) * 400 + in_audits + kept * (BLOCK + HANDOVER + 6)
    assert figures["tokens_saved"] == pytest.approx(1 - tokens / (400 * 400))


def test_an_argument_at_its_default_changes_no_answer(bench):
    run = tool_run("a", called(1, x=1, unit="m"))
    assert bench([run], "--draft-first", "--json")["changed"] == 1
    assert (
        bench([run | {"defaults": {"f": {"unit": "m"}}}], "--draft-first", "--json")["changed"] == 0
    )


def test_each_kind_is_reported_again_for_only_the_runs_that_think(bench):
    runs = [tool_run(str(id), called(1, x=1)) for id in range(9)] + [UNTHINKING, short_run()]
    calls = bench(runs, "--draft-first", "--json")["by_kind"]["tool_call"]
    assert (calls["runs"], calls["thinking"]["runs"], calls["changed_runs"]) == (10, 9, 0)
    assert calls["tokens_saved"] == pytest.approx(1 - (9 * 11 + 8) / (9 * 400 + 8))
    assert calls["thinking"]["tokens_saved"] == pytest.approx(1 - 11 / 400)
    # With no change in n runs, the bound is the p at which (1 - p)^n is 2.5%.
    assert calls["changed_95"] == pytest.approx([0, 1 - 0.025 ** (1 / 10)])
    assert "tool_call, thinking" in bench(runs, "--draft-first")


def test_a_call_that_only_the_draft_made_is_counted(bench):
    runs = [
        tool_run("pushed", called(1, x=1), final_answer="[]"),
        tool_run("held", called(1, 3, x=1), final_answer="[]"),
        tool_run("needed", called(1, x=1)),
    ]
    printed = bench(runs, "--draft-first")
    assert "made a call in 1 of the 2 runs that made none" in printed
    assert "(no call)" in printed


def test_a_changed_answer_is_listed_beside_the_full_one_with_their_grades(bench):
    run = short_run("8", drafted="8") | {"gold": "7", "problem": "What is 3 + 4?", "seed": 5}
    (change,) = bench([run], "--draft-first", "--json")["changes"]
    assert change == {
        "id": "s",
        "seed": 5,
        "problem": "What is 3 + 4?",
        "kind": "short",
        "reason": "draft",
        "position": 1,
        "thinking_tokens": 392,
        "confidence": pytest.approx(SURE),
        "early": "8",
        "full": "7",
        "gold": "7",
        "early_correct": False,
        "full_correct": True,
    }
    assert "early, wrong  8\n  full, right   7" in bench([run], "--draft-first")


def test_the_first_few_changes_are_printed_and_all_are_saved(bench, tmp_path):
    probes = [called(70, x=2), called(140, x=2)]
    runs = [tool_run(str(id), None, probes=probes) for id in range(7)]
    runs.append(tool_run("cut off", None, probes=probes, truncated=True))
    assert bench(runs, "--output", str(tmp_path)).count("settled at token 140") == 5
    assert len(json.loads((tmp_path / "replay.json").read_text())["changes"]) == 7
    assert bench(runs, "--show-changed", "all").count("settled at token 140") == 7
    assert "settled at" not in bench(runs, "--show-changed", "0")


def test_a_users_text_is_shown_as_text_and_long_answers_where_they_part(bench, tmp_path):
    hostile = "\x1b[2J[bold]\u202e\r$\\x$"
    run = tool_run(hostile, called(1, a="z" * 5000, x="early"), problem=hostile * 99, model=hostile)
    run["final_answer"] = call(a="z" * 5000, x="late")
    printed = bench([run], "--draft-first", "--output", str(tmp_path))
    assert printed.replace("\n", "").isprintable()
    assert all(part in printed for part in ("\\x1b[2J[bold]\\u202e", '"x": "early"', '"x": "late"'))
    assert max(map(len, printed.splitlines())) < 120


@pytest.mark.parametrize(
    ("runs", "flags", "message"),
    [
        ([UNTHINKING], "--draft-first", "has no drafts"),
        ([short_run()], "--draft-threshold 90", "between 0 and 1"),
        ([short_run()], "--draft-threshold 0.9 --no-draft-first", "cannot be combined"),
        ([short_run()], "--draft-first --method logprob", "needs the method answer"),
        ([short_run()], "--no-probes", "needs --draft-first"),
        ([tool_run("a", called(1) | {"cost": 9})], "", "draft needs 9 tokens"),
    ],
)
def test_bad_input_is_refused_with_its_cause(bench, runs, flags, message):
    assert message in bench(runs, *flags.split(), status=1)
