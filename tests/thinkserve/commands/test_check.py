import json
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.server import free_port
from thinkserve.cli import main
from thinkserve.client.openai_client import Client
from thinkserve.commands import agreement, findings
from thinkserve.commands.agreement import Differences, GreedyReply
from thinkserve.commands.findings import Status, Steps


def test_the_check_passes_on_a_sound_deployment(server, tmp_path, capsys, monkeypatch):
    salts, greedy = [], Client.greedy

    def spy(*args, **fields):
        salts.append(fields["cache_salt"])
        return greedy(*args, **fields)

    monkeypatch.setattr(Client, "greedy", spy)
    before = server.admin.get_scheduler()
    exit_code = main(["check", "--json", f"--output={tmp_path}"])

    result, after = json.loads(capsys.readouterr().out), server.admin.get_scheduler()
    assert {found["status"] for found in result["findings"].values()} == {"pass"}, result
    assert (exit_code, result["verdict"], result["dtype"]) == (0, "pass", "float32")
    assert result["steps"]["together"]["3"] > 0
    assert len(set(salts)) == len(salts)
    assert after["config"] == before["config"]
    assert after["version"] >= before["version"] + 2
    assert (tmp_path / "check.png").exists()


def test_a_wrong_admin_key_leaves_the_check_inconclusive(server, capsys, monkeypatch):
    monkeypatch.setenv("THINKSERVE_ADMIN_KEY", "wrong")
    monkeypatch.setattr("thinkserve.commands.check.ANSWER_TOKENS", 2)
    assert main(["check", "--requests-per-rank=1"]) == 3
    printed = capsys.readouterr().out
    assert "Not tried" in printed
    assert "INCONCLUSIVE" in printed


def test_no_server_is_an_error_of_one_line(capsys):
    assert main(["check", f"--url=127.0.0.1:{free_port()}"]) == 1
    assert capsys.readouterr().err.startswith("thinkserve: Cannot reach")


def steps(split=0, group="a", **reasons):
    by_group = Counter({(group, 3): split, (group, 1): sum(reasons.values())})
    return Steps(+by_group, Counter(reasons))


@pytest.mark.parametrize(
    ("alone", "together", "status"),
    [
        (steps(idle_rank=9), steps(5, idle_rank=1), Status.PASS),
        (steps(disabled=9), steps(disabled=5), Status.SKIP),
        (steps(idle_rank=9), steps(below_decode_threshold=5), Status.INCONCLUSIVE),
        (steps(9, idle_rank=1), steps(5), Status.INCONCLUSIVE),
        (steps(), steps(), Status.INCONCLUSIVE),
    ],
)
def test_splitting_passes_only_if_the_two_passes_ran_differently(alone, together, status):
    assert findings.splitting(alone, together).status == status


def test_a_group_that_never_split_is_named():
    together = Steps(Counter({("a", 3): 5, ("b", 1): 5}), Counter(idle_rank=5))
    found = findings.splitting(steps(idle_rank=9), together)
    assert found.status == Status.INCONCLUSIVE
    assert "group b (5 idle_rank)" in found.detail


def test_a_silent_rank_fails():
    up = [({"group": "a", "rank": "0"}, 1), ({"group": "a", "rank": "1"}, 0)]
    assert findings.ranks(up) == (Status.FAIL, "No answer from rank 1 of group a.")


def test_ranks_that_only_decode_fail_until_a_prefill_group_is_up():
    decode, prefill = (({"role": role}, 1) for role in ("decode", "prefill"))
    assert findings.ranks([decode]).status == Status.FAIL
    assert findings.ranks([decode, prefill]).status == Status.PASS


def test_steps_of_prefill_groups_are_not_judged():
    def metric(name):
        labels = {"ubatches": "1", "reason": "disabled"}
        return [(labels | {"group": role, "role": role}, 5) for role in ("decode", "prefill")]

    assert Steps.read(SimpleNamespace(metric=metric)) == steps(group="decode", disabled=5)


def test_answers_that_part_at_a_near_tie_agree_and_are_compared_no_further():
    one = GreedyReply([-1], ["a", "x"], [{"a": -0.70, "b": -0.71}, {"x": -0.1, "y": -9}])
    other = GreedyReply([-1.5], ["b", "y"], [{"a": -0.71, "b": -0.70}, {"x": -9, "y": -0.1}])
    differences = Differences.between(one, other)
    assert (differences.prompt, differences.generated) == ([0.5], [pytest.approx(0.01)])


def test_answers_that_are_equally_sure_of_different_tokens_disagree():
    one = GreedyReply([-1], ["a"], [{"a": -0.1, "c": -5.1}])
    other = GreedyReply([-1], ["b"], [{"b": -0.1, "c": -5.1}])
    assert Differences.between(one, other).generated == [pytest.approx(5)]


def test_a_logprob_that_is_not_a_number_fails_even_if_both_passes_have_it():
    broken = GreedyReply([math.nan], ["a"], [{"a": -0.1}])
    means = agreement.summarise([Differences.between(broken, broken)])
    assert findings.logprobs(means, "bfloat16", 0.2).status == Status.FAIL


@pytest.mark.parametrize("dtype", list(agreement.TOLERANCES))
def test_the_dtype_is_inferred_from_logprobs(dtype):
    import torch

    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (144, 1000)))
    tops = logits.to(getattr(torch, dtype)).float().log_softmax(1).topk(5).values.tolist()
    answer = GreedyReply([], [], [dict(zip("abcde", top, strict=True)) for top in tops])
    if dtype == "float16":  # From 8 up, its grid is as coarse as bfloat16's near 1.
        assert agreement.infer_dtype([answer]) in ("float16", "bfloat16")
    else:
        assert agreement.infer_dtype([answer]) == dtype
