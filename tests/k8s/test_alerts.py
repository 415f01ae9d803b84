"""promtool checks the rules, and plays half an hour of series to each alert."""

import pytest
import yaml

from tests.k8s import monitoring
from tests.k8s.tools import run

UP = "thinkserve_engine_up"
VERSION = "thinkserve_scheduler_config_version"
SILENCE = "thinkserve_engine_silence_seconds"
PROBE_TOKENS = "thinkserve_adaptive_probe_tokens_total"
PREFILL = "thinkserve_adaptive_probe_prefill_tokens_total"
AUDITS = "thinkserve_adaptive_audits_total"
GENERATED = "vllm:generation_tokens_total"
LATENCY = "thinkserve_adaptive_probe_latency_seconds_bucket"
REJECTED = "vllm:admission_rejections_total"
ERRORS = "thinkserve_request_errors_total"
GATEWAY_UP = "thinkserve_gateway_up"
FILE_OK = "thinkserve_tenants_file_ok"
UNMET = "thinkserve_autopilot_unmet"


def series(name, values, **labels):
    """`values` are in promtool's notation, one a minute."""
    labels = {"job": "thinkserve", "namespace": "prod", "instance": "old"} | labels
    inside = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return {"series": f"{name}{{{inside}}}", "values": values}


def group(metric, name, *values_by_rank, **labels):
    return [series(metric, v, group=name, rank=r, **labels) for r, v in enumerate(values_by_rank)]


def gone(name):
    return group(UP, name, "1x10 stale", "1x10 stale")


def latencies(slow_percent):
    quick = f"0+{100 - slow_percent}x30"
    counts = {"1.0": quick, "10.0": quick, "30.0": "0+100x30", "+Inf": "0+100x30"}
    return [series(LATENCY, values, le=bound) for bound, values in counts.items()]


def requests(status, values):
    return [series("http_requests_total", values, status=status, handler="/v1/completions")]


def errors(kind, values):
    return [series(ERRORS, values, kind=kind)]


def audits(changed, limit, values="0+{}x30", of=100):
    """`of` audits a minute could exit, among many more that could not."""
    counts = {"changed": changed, "unchanged": 10 * of - changed, "uncomparable": 10 * of}
    return [
        series("thinkserve_adaptive_audits_could_exit_total", values.format(of)),
        series("thinkserve_adaptive_max_changed", f"{limit}x30"),
        *(series(AUDITS, values.format(count), result=each) for each, count in counts.items()),
    ]


def changes(limit, under_load, **by_reason):
    """Of 1,000 requests a minute, of which 100 could exit."""
    estimated = "thinkserve_adaptive_estimated_changes_total"
    return [
        series("thinkserve_adaptive_max_changed", f"{limit}x30"),
        series("thinkserve_autopilot_max_changed", f"{under_load}x30"),
        series("thinkserve_adaptive_requests_total", "0+1000x30"),
        series("thinkserve_adaptive_requests_could_exit_total", "0+100x30"),
        *(series(estimated, f"0+{count}x30", reason=each) for each, count in by_reason.items()),
    ]


def of_tenant(name, inputs):
    """The Gateway's series among `inputs` get the label. The autopilot's have none."""
    label = f'{{tenant="{name}",'
    return [
        each | {"series": each["series"].replace("{", label)}
        if "_adaptive_" in each["series"]
        else each
        for each in inputs
    ]


def own_limit(limit):
    return [series("thinkserve_adaptive_own_max_changed", f"{limit}x30")]


def probes(generated, prefilled):
    """The tokens that each of two ranks computes for probes, for every 100 that clients get."""
    counts = {GENERATED: 100, PROBE_TOKENS: generated, PREFILL: prefilled}
    return [each for name, n in counts.items() for each in group(name, "a", *[f"0+{n}x30"] * 2)]


def prefills(**by_place):
    name = "thinkserve_prefills_total"
    return [series(name, values, where=where) for where, values in by_place.items()]


def state(model, name, values="1x30"):
    return [series("thinkserve_model_state", values, model_name=model, state=name, gateway="g")]


def of_model(name, inputs, only=""):
    label = f'{{model_name="{name}",'
    return [
        each | {"series": each["series"].replace("{", label)} if only in each["series"] else each
        for each in inputs
    ]


BIG = {"namespace": "prod", "model_name": "big"}
DECODE_UP = group(UP, "a", "1x30", role="decode")
ANSWERED = requests("2xx", "0+100x30")
REFUSED = requests("4xx", "0+9000x30") + errors("invalid", "0+9000x30")
NO_ROOM = [
    *requests("5xx", "0+60x30"),
    *errors("unavailable", "0+60x30"),
    series("thinkserve_background_refusals_total", "0+60x30"),
]
SCRAPED = [series("up", "1x30")]
A = {"namespace": "prod", "instance": "old", "group": "a"}
PROD = {"namespace": "prod"}

# The alert, the case, the series, and the labels that it fires with at the end, if it does.
CASES = [
    ("NotScraped", "no target", [series("up", "1x30", job="other")], {"job": "thinkserve"}),
    ("NotScraped", "a head being replaced", [series("up", "1x25 stale")], None),
    ("Down", "the scrape fails", [series("up", "0x30")], PROD),
    ("Down", "no whole group", SCRAPED + group(UP, "a", "1x30", "0x30"), PROD),
    ("Down", "one whole group", SCRAPED + group(UP, "a", "0x30") + group(UP, "b", "1x30"), None),
    (
        "Down",
        "an upgrade's second cluster is loading",
        [*SCRAPED, *group(UP, "a", "1x30"), series("up", "0x30", instance="new")],
        None,
    ),
    ("Down", "only prefill groups", SCRAPED + group(UP, "p", "1x30", role="prefill"), PROD),
    ("Down", "only groups that decode", SCRAPED + DECODE_UP, None),
    ("Down", "every model sleeps", SCRAPED + state("big", "asleep"), None),
    ("Down", "the only model wakes", SCRAPED + state("big", "asleep", "1x22 0x7"), None),
    ("Down", "no scrape since it slept", SCRAPED + state("big", "asleep", "1x22 stale"), PROD),
    ("ModelDown", "beside a good one", state("big", "failed") + state("b", "failed", "0x30"), BIG),
    ("ModelDown", "it sleeps", state("big", "asleep") + state("big", "loading", "0x30"), None),
    ("ModelDown", "it wakes", state("big", "loading", "0x20 1x9"), None),
    (
        "GroupsRestarting",
        "a model slept three times",
        of_model("big", gone("a") + gone("b") + gone("c")) + state("big", "asleep"),
        None,
    ),
    (
        "RankBehind",
        "each model has its own version",
        group(VERSION, "a", "9x30", model_name="big") + group(VERSION, "b", "0x30", model_name="b"),
        None,
    ),
    (
        "AnswersChanging",
        "a strict model beside a lax one",
        of_model("big", audits(4, limit=0.01)) + of_model("b", audits(4, limit=0.2)),
        BIG,
    ),
    ("ProbesCostly", "one model", of_model("big", probes(15, 0), only="vllm:"), PROD),
    (
        "ProbesCostly",
        "one of two models",
        of_model("big", probes(15, 0)) + of_model("b", probes(0, 0)),
        BIG,
    ),
    ("PrefillGroupsDown", "none is listed", DECODE_UP, PROD | {"instance": "old"}),
    (
        "PrefillGroupsDown",
        "none is whole",
        DECODE_UP + group(UP, "p", "1x30", "0x30", role="prefill"),
        PROD | {"instance": "old"},
    ),
    ("PrefillGroupsDown", "one is up", DECODE_UP + group(UP, "p", "1x30", role="prefill"), None),
    ("PrefillGroupsDown", "none is configured", group(UP, "a", "1x30"), None),
    (
        "PrefillsRecomputed",
        "among many short prompts",
        prefills(local="0+900x30", remote="0+8x30", recomputed="0+2x30"),
        PROD,
    ),
    ("PrefillsRecomputed", "one death", prefills(remote="0+8x30", recomputed="0x24 30x5"), None),
    (
        "RankBehind",
        "each role has its own version",
        group(VERSION, "a", "9x30", role="decode") + group(VERSION, "p", "0x30", role="prefill"),
        None,
    ),
    ("RankDown", "silent", group(UP, "a", "1x30", "0x30"), A | {"rank": "1", "job": "thinkserve"}),
    ("RankDown", "one missed scrape", group(UP, "a", "1x30", "1x29 0"), None),
    (
        "RankBehind",
        "stuck",
        group(VERSION, "a", "3x30", "2x30"),
        A | {"rank": "1", "job": "thinkserve"},
    ),
    ("RankBehind", "catching up", group(VERSION, "a", "2x29 3", "2x30"), None),
    (
        "RankBehind",
        "an upgrade's second cluster counts from zero",
        group(VERSION, "a", "3x30") + group(VERSION, "b", "0x30", instance="new"),
        None,
    ),
    ("GroupStalled", "hung", group(SILENCE, "a", "0x30", "0x28 30 90"), A),
    ("GroupStalled", "slow steps", group(SILENCE, "a", "40x30", "40x30"), None),
    (
        "GroupsRestarting",
        "three gone",
        gone("a") + gone("b") + gone("c") + group(UP, "d", "1x30"),
        {"namespace": "prod", "instance": "old"},
    ),
    ("GroupsRestarting", "two gone", gone("a") + gone("b") + group(UP, "c", "1x30"), None),
    ("AnswersChanging", "10% under a limit of 5%", audits(10, limit=0.05), PROD),
    ("AnswersChanging", "4%", audits(4, limit=0.05), None),
    ("AnswersChanging", "no limit", audits(50, limit=1), None),
    ("AnswersChanging", "two of three", audits(2, limit=0.05, values="0x5 {}x25", of=3), None),
    ("AnswersChanging", "by deadlines", changes(0.05, 0.2, settled=3, deadline=5, load=0), PROD),
    ("AnswersChanging", "by load too", changes(0.05, 0.05, settled=4, load=4), PROD),
    (
        "AnswersChanging",
        "within the autopilot's limit",
        changes(0.05, 0.2, settled=4, load=9),
        None,
    ),
    ("AnswersChanging", "a lower limit, and no load", changes(0.05, 0.01, settled=4, load=0), None),
    (
        "AnswersChanging",
        "a strict tenant beside a lax one",
        of_tenant("strict", audits(4, limit=0.01)) + of_tenant("lax", audits(4, limit=0.2)),
        PROD | {"tenant": "strict"},
    ),
    (
        "AnswersChanging",
        "load, past a tenant's own limit",
        of_tenant("a", changes(0.05, 0.2, settled=4, load=9) + own_limit(0.05)),
        PROD | {"tenant": "a"},
    ),
    (
        "AnswersChanging",
        "load, past the autopilot's limit for a tenant with none",
        of_tenant("a", changes(0.05, 0.05, settled=4, load=4) + own_limit(0)),
        PROD | {"tenant": "a"},
    ),
    (
        "AnswersChanging",
        "load, within a tenant's own limit, which is above the server's",
        of_tenant("a", changes(0.2, 0.05, settled=4, load=9) + own_limit(0.2)),
        None,
    ),
    ("ProbesCostly", "long replies", probes(generated=15, prefilled=0), PROD),
    ("ProbesCostly", "chains that are not cached", probes(generated=1, prefilled=42), PROD),
    ("ProbesCostly", "both together", probes(generated=7, prefilled=7), PROD),
    ("ProbesCostly", "a dense model", probes(generated=2, prefilled=3), None),
    ("ProbesCostly", "a hybrid model, with its exits", probes(generated=1, prefilled=7 + 3), None),
    ("ProbesCostly", "idle", [series(GENERATED, "9x30"), series(PROBE_TOKENS, "9x30")], None),
    ("ProbesSlow", "one in five", latencies(slow_percent=20), PROD),
    ("ProbesSlow", "one in twenty", latencies(slow_percent=5), None),
    ("RejectingRequests", "steadily", [series(REJECTED, "0+5x30")], PROD),
    ("RejectingRequests", "one burst", [series(REJECTED, "0x28 50 50")], None),
    (
        "RequestsFailing",
        "no group",
        requests("5xx", "0+9x30") + errors("unavailable", "0+9x30"),
        PROD,
    ),
    ("RequestsFailing", "inside streams", ANSWERED + errors("internal", "0+10x30"), PROD),
    ("RequestsFailing", "under refusals", ANSWERED + REFUSED + errors("internal", "0+10x30"), PROD),
    ("RequestsFailing", "background work waits", ANSWERED + NO_ROOM, None),
    ("RequestsFailing", "while it waits", ANSWERED + NO_ROOM + errors("internal", "0+20x30"), PROD),
    ("RequestsFailing", "2%", ANSWERED + errors("internal", "0+2x30"), None),
    ("RequestsFailing", "clients' mistakes", ANSWERED + REFUSED, None),
    ("RequestsFailing", "one burst", ANSWERED + errors("unavailable", "0x26 90x3"), None),
    ("FatalRequest", "lately", errors("fatal", "0x25 1x4"), PROD),
    ("FatalRequest", "long ago", errors("fatal", "0x5 1x24"), None),
    (
        "GatewayDown",
        "silent",
        [series(GATEWAY_UP, "0x30", gateway="g")],
        PROD | {"instance": "old", "job": "thinkserve", "gateway": "g"},
    ),
    ("GatewayDown", "one missed scrape", [series(GATEWAY_UP, "1x29 0", gateway="g")], None),
    (
        "TargetUnmet",
        "most of the time",
        group(UNMET, "a", "1x27 0 1 1", "1x30", reason="conflict"),
        PROD | {"reason": "conflict"},
    ),
    ("TargetUnmet", "one burst", group(UNMET, "a", "0x26 1x3", reason="ttft_missed"), None),
    (
        "TenantsFileBroken",
        "on one Gateway",
        [series(FILE_OK, "1x30", gateway="g"), series(FILE_OK, "1x20 0x9", gateway="h")],
        PROD,
    ),
    ("TenantsFileBroken", "mended at once", [series(FILE_OK, "1x28 0 1")], None),
    ("TenantsFileBroken", "no tenants", SCRAPED, None),
]


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    return monitoring.write_rules(tmp_path_factory.mktemp("rules"))


def test_promtool_accepts_the_rules(rules):
    report = run("promtool", "check", "rules", rules)
    assert f"SUCCESS: {len(monitoring.alerts())} rules found" in report


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    covered = {(f"Thinkserve{alert}", labels is None) for alert, _, _, labels in CASES}
    assert covered == {(alert, quiet) for alert in monitoring.alerts() for quiet in (True, False)}


@pytest.mark.parametrize(
    ("alert", "inputs", "labels"),
    [pytest.param(alert, *rest, id=f"{alert}: {case}") for alert, case, *rest in CASES],
)
def test_the_alert_fires_only_when_it_should(alert, inputs, labels, rules, tmp_path):
    firing = f'ALERTS{{alertname="Thinkserve{alert}", alertstate="firing"}}'
    inside = ",".join(f'{label}="{value}"' for label, value in (labels or {}).items())
    check = {
        "expr": f"count without (alertname, alertstate, severity) ({firing})",
        "eval_time": "30m",
        "exp_samples": [{"labels": f"{{{inside}}}", "value": 1}] if labels else [],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(rules)], "tests": [test]})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml")
