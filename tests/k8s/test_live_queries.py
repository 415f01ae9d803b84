"""A real Prometheus scrapes the live application and evaluates every query that we ship.

That application has no tenants. Their series come from a Gateway in this process, which has.
Nor has it prefill groups, whose series are made up here.
"""

import asyncio
import math
import re
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml

from tests.deployments.gateway.tenants.rig import complete, deployed
from tests.k8s import monitoring
from tests.k8s.prefill_series import PrefillSeries
from tests.k8s.tools import in_background
from tests.support.server import EXIT_AT_FIRST_PROBE, free_port, wait_until
from tests.thinkserve.scripted_openai import scripted_openai

NAMESPACE = "prod"
RAISED_BY_THE_REQUEST = (
    "thinkserve_adaptive_probe_tokens_total",
    "thinkserve_ubatch_unsplit_steps_total",
    "vllm:request_success_total",
)
SELECTOR = re.compile(r"[\w:]+\{[^}]*\}")


class Prometheus:
    def __init__(self, http, check_alive):
        self._http = http
        self._check_alive = check_alive
        self._moment = {}

    def get(self, path, **parameters):
        reply = self._http.get(f"/api/v1/{path}", params=parameters).json()
        assert reply["status"] == "success", (parameters, reply)
        return reply["data"]

    def rows(self, query):
        return self.get("query", query=query, **self._moment)["result"]

    def values(self, query):
        return [float(row["value"][1]) for row in self.rows(query)]

    def hold_at_a_whole_scrape(self):
        """Answer as of one good scrape: on a busy machine the next may time out, and blank all."""
        (seconds,) = self.wait_for(
            "max(timestamp(up)) and min(up) == 1 and min(thinkserve_engine_up) == 1"
        )
        self._moment = {"time": seconds + 0.01}

    def wait_for(self, query):
        def has_data():
            self._check_alive()
            with suppress(httpx.TransportError):
                return self._http.get("/-/ready").is_success and self.values(query)
            return False

        return wait_until(has_data, what=query)


async def tenants_series(folder):
    async with deployed(folder, search={}) as deployment:
        rig = await deployment.add_gateway("g")
        (await complete(rig, "search")).raise_for_status()
        page = (await rig.http.get("/metrics")).text
    return "".join(re.findall(r"^thinkserve_tenant.*\n", page, re.MULTILINE))


def configuration(urls, folder):
    """What the Prometheus Operator would make of the PodMonitor, at a quicker pace."""
    endpoint = monitoring.deployment_endpoint()
    labels = {rule["targetLabel"]: rule["replacement"] for rule in endpoint["relabelings"]}
    target = {
        "targets": [url.removeprefix("http://") for url in urls],
        "labels": labels | {"namespace": NAMESPACE},
    }
    return {
        "global": {"scrape_interval": "2s", "scrape_timeout": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(monitoring.write_rules(folder))],
        "scrape_configs": [
            {"job_name": "podMonitor", "metrics_path": endpoint["path"], "static_configs": [target]}
        ],
    }


def think_and_exit_early(server):
    body = {
        "model": server.model,
        "messages": [{"role": "user", "content": "What is 2 + 3?"}],
        "max_tokens": 64,
        "temperature": 0,
        "adaptive_compute": EXIT_AT_FIRST_PROBE,
    }
    (choice,) = (
        server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    )
    assert choice["adaptive_compute"]["exit"] == "early"


@pytest.fixture(scope="module")
def prometheus(_shared_server, tmp_path_factory):
    """It has scraped the deployment before and after a request that was probed."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    options = (
        f"--config.file={folder / 'config.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    )
    page = asyncio.run(tenants_series(folder))
    with ExitStack() as stack:
        url, _ = stack.enter_context(scripted_openai(None, metrics=lambda: page))
        with_prefill, _ = stack.enter_context(scripted_openai(None, metrics=PrefillSeries().page))
        config = configuration([_shared_server.url, url, with_prefill], folder)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        check_alive = stack.enter_context(in_background(folder, "prometheus", *options))
        http = stack.enter_context(httpx.Client(base_url=f"http://{address}", timeout=60))
        prometheus = Prometheus(http, check_alive)
        prometheus.wait_for('thinkserve_engine_up{role=""}')
        think_and_exit_early(_shared_server)
        for counter in RAISED_BY_THE_REQUEST:
            prometheus.wait_for(f"sum(increase({counter}[10m])) > 0")
        prometheus.wait_for("rate(http_requests_total[10m])")
        prometheus.wait_for("rate(thinkserve_tenant_requests_total[10m])")
        prometheus.wait_for("rate(vllm:nixl_xfer_time_seconds_count[10m]) > 0")
        prometheus.hold_at_a_whole_scrape()
        yield prometheus


@pytest.mark.parametrize("namespace", [NAMESPACE, ".*"])
def test_every_dashboard_query_returns_numbers(prometheus, namespace):
    blank = []
    panels = [panel for panel in monitoring.dashboard()["panels"] if panel["type"] != "row"]
    for panel in panels:
        for target in panel["targets"]:
            query = target["expr"].replace("$namespace", namespace).replace("$model", ".*")
            rows = prometheus.rows(re.sub(r"\$__(rate_interval|range)", "10m", query))
            legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            drawn = [
                math.isfinite(float(r["value"][1])) and legend <= set(r["metric"]) for r in rows
            ]
            if not (drawn and all(drawn)):
                blank.append((panel["title"], query, rows))
    assert panels
    assert blank == []


def test_the_dashboards_menu_lists_the_namespace(prometheus):
    variables = {v["name"]: v["query"] for v in monitoring.dashboard()["templating"]["list"]}
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variables["namespace"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == [NAMESPACE]


def test_the_dashboards_menu_lists_the_models(prometheus):
    variables = {v["name"]: v["query"] for v in monitoring.dashboard()["templating"]["list"]}
    query = variables["model"].replace("$namespace", NAMESPACE)
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": selector}) == ["big", "small"]


def test_every_alert_reads_series_that_exist(prometheus):
    for alert, query in monitoring.alerts().items():
        selectors = SELECTOR.findall(query)
        assert selectors, alert
        for selector in selectors:
            assert prometheus.values(f"last_over_time({selector}[10m])"), (alert, selector)


def test_prometheus_evaluates_every_alert_and_none_fires_on_a_healthy_deployment(prometheus):
    def evaluated():
        rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    states = {r["name"]: (r["health"], r["state"] == "firing") for r in wait_until(evaluated)}
    assert states == dict.fromkeys(monitoring.alerts(), ("ok", False))


@pytest.mark.parametrize(
    "alert", ["NotScraped", "Down", "PrefillGroupsDown", "RankDown", "RankBehind", "GatewayDown"]
)
def test_a_healthy_deployment_does_not_even_meet_the_condition(prometheus, alert):
    assert prometheus.rows(monitoring.alerts()[f"Thinkserve{alert}"]) == []


def test_each_rank_is_counted_once(prometheus, server):
    ranks = len(server.admin.get_scheduler()["replicas"])
    assert prometheus.values('count(vllm:num_requests_running{role=""})') == [ranks]
