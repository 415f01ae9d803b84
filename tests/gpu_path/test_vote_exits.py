"""Votes whose samples exit early, on pretended GPUs."""

import pytest

from tests.gpu_path.test_votes import vote
from tests.rehearsal import script
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving
from tests.rehearsal.settings import Rehearsal


@pytest.mark.wide
def test_each_sample_exits_early_under_the_servers_settings(tmp_path):
    words = [R1_7B, "--enable-adaptive-compute"]
    with serving(Rehearsal(speed=3), words, tmp_path) as server:
        choice, usage = vote(server, "What is six times seven?", {"votes": 3}, seed=1)
    report = choice["adaptive_compute"]
    assert (report["reason"], report["probes"]) == ("settled", 2 * 2)
    assert report["vote"] == {"started": 2, "finished": 2, "agreeing": 2, "answers": {"42": 2}}
    assert 2 * script.SETTLES_AT < usage["completion_tokens"] < 2 * (script.SETTLES_AT + 40)
