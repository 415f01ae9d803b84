"""All that we tell users to run, as far as each rank's `VllmConfig`, with real models' shapes."""

import re

import pytest

from tests.gpu_path import ranks
from tests.gpu_path.documented import all_starts, starts_in
from tests.k8s.manifests import OVERLAYS, Overlay

STARTS = all_starts()
ON_CPUS = [start for start in STARTS if start.page == "cpu.md"]
ON_GPUS = [start for start in STARTS if start not in ON_CPUS]
ADVICE = re.compile(r"\b(set|drop|use|change|spread|choose) ", re.IGNORECASE)

# The least that docs/guides/kubernetes.md allows. A new overlay gets the largest.
OVERLAY_GPUS = {"one-gpu": "A10", "tensor-parallel": "A100-40GB", "several-models": "H100"}


def each(starts):
    return pytest.mark.parametrize("start", starts, ids=lambda s: f"{s.page}: {s.text[:70]}")


def check_passes(outcome):
    assert outcome.problems == []
    assert outcome.ranks
    assert all(rank["context_fits"] for rank in outcome.ranks)


def test_commands_are_found_in_every_form_that_the_docs_use():
    page = (
        "Like `vllm serve`, or `thinkserve serve --dry-run`. Try `thinkserve serve a/b -tp 2`.\n"
        "```sh\nX=1 vllm serve c/d \\\n  -dp 2  # why\nmake serve ARGS='groups=2'\nls\n```\n"
        "```yaml\napplications: [{import_path: 'deployments:app', args: {groups: 3}}]\n```\n"
    )
    assert [start.arguments[0] for start in starts_in("", page)] == [
        ["a/b", "-tp", "2"],
        ["c/d", "-dp", "2"],
        {"groups": "2"},
        {"groups": 3},
    ]
    pages = {"gpus.md", "microbatches.md", "serve-deploy.md", "from-ray-serve-llm.md"}
    assert pages | {"README.md", "settings.md", "cpu.md"} <= {start.page for start in STARTS}


@each(ON_GPUS)
def test_a_documented_start_passes_on_eight_h200s(hosts, start):
    check_passes(hosts.run(start.function, *start.arguments, kind="H200"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(OVERLAYS, key=lambda name: name != "expert-parallel"))
def test_an_overlay_passes_on_the_pods_that_it_asks_for(hosts, name):
    overlay = Overlay(name)
    gpus = overlay.workers.limit("nvidia.com/gpu")
    (application,) = overlay.serve_config["applications"]
    kind = OVERLAY_GPUS.get(name, "H200")
    outcome = hosts.run(ranks.on_a_cluster, application["args"], gpus or 1, kind=kind, gpus=gpus)
    check_passes(outcome)
    given = sorted(gpu for rank in outcome.ranks for gpu in rank["gpus"] or ())
    added_on_waking = sum(each.groups == 0 for each in overlay.models.values())
    assert given == sorted(list(range(gpus)) * (overlay.workers.count + added_on_waking))


@pytest.mark.slow
@each(ON_CPUS)
def test_a_documented_start_for_cpus_passes(hosts, start):
    check_passes(hosts.run(start.function, *start.arguments, kind="H200", gpus=0))


@pytest.mark.wide
@each(ON_GPUS)
def test_on_a100s_with_no_deepep_a_documented_start_passes_or_says_what_to_change(hosts, start):
    outcome = hosts.run(start.function, *start.arguments, kind="A100", deep_ep=False)
    assert bool(outcome.problems) == ("deepep" in str(start.arguments))
    assert all(ADVICE.search(problem) for problem in outcome.problems)
    assert outcome.problems or all(rank["context_fits"] for rank in outcome.ranks)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(
    ("kind", "deep_ep"),
    [
        pytest.param("A100", False, marks=pytest.mark.wide),
        pytest.param("A100", True, marks=pytest.mark.wide),
        pytest.param("H100", False, marks=pytest.mark.wide),
        ("A10", True),
        ("H100", True),
    ],
)
def test_the_default_is_never_refused_and_uses_every_gpu(hosts, kind, deep_ep, gpus):
    outcome = hosts.run(ranks.on_one_machine, {}, kind=kind, gpus=gpus, deep_ep=deep_ep)
    check_passes(outcome)
    assert [rank["gpus"] for rank in outcome.ranks] == [[gpu] for gpu in range(gpus)]
    can_overlap = kind == "H100" and deep_ep and gpus in (2, 4, 8)
    for rank in outcome.ranks:
        assert rank["cuda_graphs"]
        assert (rank["backend"] == "deepep_low_latency") == can_overlap
        assert (rank["microbatches"] == 2) == can_overlap


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [2, 8])
def test_the_default_leaves_half_the_gpus_to_one_prefill_group(hosts, gpus):
    outcome = hosts.run(ranks.on_one_machine, {"prefill.groups": 1}, gpus=gpus)
    check_passes(outcome)
    assert [rank["gpus"] for rank in outcome.ranks] == [[gpu] for gpu in range(gpus)]
    decode, prefill = outcome.ranks[0], outcome.ranks[gpus // 2]
    assert (decode["role"], prefill["role"]) == ("decode", "prefill")
    if gpus == 8:
        assert (decode["backend"], decode["cuda_graphs"]) == ("deepep_low_latency", True)
        assert (prefill["backend"], prefill["budget"]) == ("deepep_high_throughput", 8192)
        assert decode["microbatches"] == prefill["microbatches"] == 2


@pytest.mark.slow
def test_high_throughput_with_large_steps_becomes_a_decode_group_that_can_start(hosts):
    words = (
        "Qwen/Qwen3-30B-A3B -dp 4 -ep --enable-dbo --all2all-backend deepep_high_throughput "
        "--max-num-batched-tokens 16384 --max-num-seqs 1024 --prefill-groups 1"
    )
    outcome = hosts.run(ranks.thinkserve_serve, words.split())
    check_passes(outcome)
    assert outcome.ranks[0]["cuda_graphs"]
    assert outcome.ranks[0]["budget"] < 512 < outcome.ranks[-1]["budget"] == 16384


@pytest.mark.slow
def test_deepseek_r1_is_refused_on_eight_h100s_which_its_weights_alone_would_fill(hosts):
    (problem,) = hosts.run(ranks.thinkserve_serve, ["deepseek-ai/DeepSeek-R1", "-tp", "8"]).problems
    assert "memory on each GPU" in problem
