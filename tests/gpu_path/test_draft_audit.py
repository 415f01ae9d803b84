"""Under `max_changed`, a live server finds out by itself where drafts pay."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.adaptive.audit.calibration import fewest_audits
from deployments.adaptive.audit.ledger import FIRST_AUDITS
from tests.gpu_path.test_live import ask
from tests.rehearsal import script
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving
from tests.rehearsal.settings import Rehearsal
from tests.support.server import wait_until
from tests.support.tokenizer import EOS
from thinkserve.bench.traces.format import RecordedProbe, Trace
from thinkserve.commands.audit_output import as_text

pytestmark = pytest.mark.slow


def sure_of(*tokens):
    logprobs = [-1e-6] * (len(tokens) + 1)
    return RecordedProbe(
        position=0, cost=len(logprobs), tokens=[*tokens, EOS], logprobs=logprobs, answer=""
    )


def made_up(kind, answer, **fields):
    fields = {"probes": [], "tokens": 120, "answer_tokens": 12} | fields
    return Trace(id=kind, model="none", kind=kind, final_answer=answer, **fields)


RUNS = {
    "json": made_up("json", '{"a": 1}', draft=sure_of('{"a"', ": 1", "}")),
    "tool_call": made_up("tool_call", '{"name": "f"}', draft=sure_of('{"name"', ': "g"', "}")),
    # Its probe has the right box, but the answer that follows a cut there is another.
    "short": made_up(
        "short",
        "42",
        tokens=1200,
        probes=[script.made_up_probe(70, "42", -1e-6)],
        cuts=[(70, "43")],
    ),
}


def test_drafts_come_on_where_they_pay_and_no_exit_does_where_answers_change(tmp_path):
    traces = tmp_path / "runs.jsonl"
    traces.write_text("".join(run.model_dump_json() + "\n" for run in RUNS.values()))

    def serve(kind, count):
        def one(_):
            return ask(server, script.prompt_for(RUNS[kind]), adaptive_compute={"kind": kind})

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(one, range(count)))

    def reasons(replies):
        return [each["adaptive_compute"].get("reason") for each in replies]

    words = [R1_7B, "--enable-adaptive-compute", "--adaptive-compute-max-changed", "0.05"]
    with serving(Rehearsal(traces=str(traces), speed=100), words, tmp_path) as server:
        for kind, count in (("json", FIRST_AUDITS), ("tool_call", 60), ("short", 60)):
            assert reasons(serve(kind, count)) == [None] * count
        server.admin.set("adaptive-compute", {"audit_share": 0})

        def kinds():
            return server.admin.get("adaptive-compute")["audit"]["kinds"]

        def every_cut_was_written():
            short = kinds()["short"]
            return short.get("written", {}).get("changed") == short["could_exit"]

        wait_until(every_cut_was_written, 30)
        assert kinds()["short"]["could_exit"] >= fewest_audits(0.05)
        wait_until(lambda: reasons(serve("json", 1)) == ["draft"], 60)
        drafted = serve("json", 20)
        assert reasons(drafted) == ["draft"] * 20
        assert {each["message"]["content"].strip() for each in drafted} == {'{"a": 1}'}
        assert reasons(serve("tool_call", 5) + serve("short", 5)) == [None] * 10

        state = server.admin.get("adaptive-compute")
        print(as_text(state))
        assert state["audit"]["reasons"]["draft"] == {"exits": 21, "changed": 0}
        assert kinds()["tool_call"]["drafts"]["off_because"] == "changes_answers"
        assert server.metric("thinkserve_adaptive_drafts_total", kind="json", result="kept") == 21
