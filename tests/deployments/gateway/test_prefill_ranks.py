"""A Gateway's operator routes, with prefill ranks beside those that decode."""

from dataclasses import dataclass, field

import pytest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from vllm.config import KVEventsConfig

from tests.deployments.gateway.rig import ADMIN_KEY, LetterEngine, gateway

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@dataclass
class RecordingRank(LetterEngine):
    calls: list = field(default_factory=list)
    holds_blocks: bool = False

    async def metrics(self):
        return [GaugeMetricFamily("thinkserve_scheduler_max_num_seqs", "", 8)]

    async def reset_prefix_cache(self, *_):
        self.calls.append("reset")
        return not self.holds_blocks

    async def profile(self, call):
        self.calls.append("profile")

    async def kv_event_source(self):
        return KVEventsConfig(topic=self.name)


def with_prefill(rank, **options):
    return gateway(engine_class=RecordingRank, prefill={rank.name: rank}, **options)


@pytest.fixture
def prefill():
    return RecordingRank("p", b"")


async def labels_of(rig, name):
    families = text_string_to_metric_families((await rig.http.get("/metrics")).text)
    return [sample.labels for each in families for sample in each.samples if sample.name == name]


@pytest.mark.parametrize("name", ["thinkserve_engine_up", "thinkserve_scheduler_max_num_seqs"])
async def test_a_ranks_series_have_a_role_only_where_there_are_prefill_groups(prefill, name):
    async with with_prefill(prefill) as rig:
        assert await labels_of(rig, name) == [
            {"group": "e0", "rank": "0", "role": "decode"},
            {"group": "p", "rank": "0", "role": "prefill"},
        ]
    async with gateway(engine_class=RecordingRank) as rig:
        assert await labels_of(rig, name) == [{"group": "e0", "rank": "0"}]


async def test_a_reset_names_the_prefill_rank_that_still_holds_blocks(prefill):
    prefill.holds_blocks = True
    async with with_prefill(prefill) as rig:
        reply = await rig.http.post("/admin/prefix-cache/reset", headers=ADMIN)
    rows = [(row["role"], row["reset"]) for row in reply.json()["replicas"]]
    assert (reply.status_code, rows) == (409, [("decode", True), ("prefill", False)])


async def test_vllms_calls_to_every_rank_reach_both_roles(prefill, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "ignore_frontend": True}
    async with with_prefill(prefill, profiler_config=profiler) as rig:
        for path in ("/reset_prefix_cache", "/start_profile"):
            (await rig.http.post(path)).raise_for_status()
        assert rig.engines[0].calls == prefill.calls == ["reset", "profile"]


async def test_event_sources_are_listed_by_role(prefill):
    async def topic(rig, **query):
        return (await rig.http.get("/kv_event_sources", params=query)).json()["0"]["topic"]

    async with with_prefill(prefill) as rig:
        assert (await topic(rig), await topic(rig, role="prefill")) == ("e0", "p")
    async with gateway(engine_class=RecordingRank) as rig:
        assert (await rig.http.get("/kv_event_sources?role=prefill")).status_code == 404


async def test_health_goes_by_the_ranks_that_decode(prefill):
    async with with_prefill(prefill) as rig:
        rig.prefill.kill("p")
        for path in ("/health", "/metrics"):
            assert (await rig.http.get(path)).status_code == 200
    async with with_prefill(prefill) as rig:
        rig.replicas.kill("e0")
        assert (await rig.http.get("/health")).status_code == 503
