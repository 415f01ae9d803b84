"""`--dry-run --nodes`, against published sizes and vLLM's own planning of the KV cache."""

import json
import re

import pytest

from tests.gpu_path import plans
from tests.gpu_path.documented import all_starts
from tests.k8s.tools import ROOT
from tests.rehearsal.models import HYBRID, QWEN3_MOE, R1_7B, SLIDING_WINDOW

pytestmark = pytest.mark.slow

R1, QWEN3_8B = "deepseek-ai/DeepSeek-R1", "Qwen/Qwen3-8B"
LOW_LATENCY = "-ep --all2all-backend deepep_low_latency"
RECIPES = [start for start in all_starts() if "--nodes 2x8xH100" in start.text]
KIB, GIB = 2**10, 2**30


@pytest.fixture
def no_gpu(hosts):
    return lambda function, *args: hosts.run(function, *args, kind="H200", gpus=0)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        (QWEN3_8B, 8_190_735_360),
        (QWEN3_MOE, 30_532_122_624),
        ("deepseek-ai/DeepSeek-V2-Lite", 15_706_484_224),
        (R1, 671_026_419_200),
    ],
)
def test_parameters_are_those_published(no_gpu, model, published):
    assert no_gpu(plans.weights, model)[0] == pytest.approx(published, rel=1e-7)


def test_weights_take_what_checkpoints_do(no_gpu):
    assert no_gpu(plans.weights, QWEN3_8B)[1] == 16_381_470_720
    assert no_gpu(plans.weights, "HuggingFaceTB/SmolLM3-3B")[1] == 6_150_197_248  # Tied embeddings.
    # R1's files also hold a layer for speculative decoding, which is not loaded.
    loaded = 688_586_727_753 * 671_026_419_200 / 684_531_386_000
    assert no_gpu(plans.weights, R1)[1] == pytest.approx(loaded, rel=0.005)
    # As vLLM has logged it for each of eight accelerators.
    assert no_gpu(plans.weights, f"{R1} -tp 8")[2] == pytest.approx(79.41 * GIB, rel=0.005)
    # Each 64 weights of four bits share a scale of 16 bits and a zero point of four.
    packed = 671e9 * (4 + 20 / 64) / 8
    assert no_gpu(plans.weights, "QuixiAI/DeepSeek-R1-AWQ")[1] == pytest.approx(packed, rel=0.01)


@pytest.mark.parametrize(
    ("layout", "experts", "rest"),
    [
        ("-dp 8 -ep", 1 / 8, 1),
        ("-dp 8", 1 / 8, 1),
        ("-tp 4", 1 / 4, 1 / 4),
        ("-dp 3 -ep", 43 / 128, 1),
    ],
)
def test_a_group_shares_the_experts_and_each_rank_holds_the_rest(no_gpu, layout, experts, rest):
    of_experts = 48 * 128 * 3 * 2048 * 768
    expected = 2 * (of_experts * experts + (30_532_122_624 - of_experts) * rest)
    assert no_gpu(plans.weights, f"{QWEN3_MOE} {layout}")[2] == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(
    ("words", "token_bytes"),
    [
        (QWEN3_8B, 144 * KIB),
        (f"{QWEN3_8B} --kv-cache-dtype fp8", 72 * KIB),
        (f"{QWEN3_8B} -pp 2", 72 * KIB),
        (f"{QWEN3_MOE} -tp 8", 96 * KIB / 4),  # It has only four KV heads to share out.
        (f"{R1} -tp 8", 61 * (512 + 64) * 2),  # Every GPU keeps the whole latent vector.
    ],
)
def test_a_token_takes_its_keys_and_values(no_gpu, words, token_bytes):
    assert no_gpu(plans.chain_bytes, words, 4096) == 4096 * token_bytes


def test_a_decoding_chain_keeps_only_the_window_of_a_sliding_layer(no_gpu):
    expected = 4 * KIB * (9 * 32768 + 27 * 1024)
    assert no_gpu(plans.chain_bytes, SLIDING_WINDOW, 32768) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("--nodes 2x8xH100 -tp 16", "Set engine.nnodes=2"),
        ("--nodes 2x8xH100 -tp 8 -pp 2", "Set engine.nnodes=2"),
        ("--nodes 4x4xH100 -tp 16 --nnodes 2", "Set engine.nnodes=4"),
        ("--nodes 2x8xH100 -tp 16 --nnodes 4", "engine.nnodes=4 needs as many nodes"),
        ("--nodes 2x8xH100 -tp 16 --nnodes 2 --groups 2", "need 32 GPUs in all"),
        ("--nodes 2x8xH100 -tp 8 --groups 2", "for weights"),
        ("--nodes 2x8xH100 -dp 32 -ep", "need 32 GPUs in all"),
        ("--nodes 2x8xH100 -dp 2 -tp 6 -ep", "must be divisible by tensor parallel size"),
        ("--nodes 8xH100 -tp 8", "for weights"),
        ("--nodes 1xA10", "for weights"),
        (f"--nodes 2x8xA100 -dp 16 {LOW_LATENCY}", "needs a Hopper GPU"),
        (f"--nodes 4x4xH100 -dp 16 {LOW_LATENCY}", "GPUs 0 to 7 of a group on one node"),
    ],
)
def test_an_impossible_layout_gets_its_reason_and_one_that_passes(no_gpu, layout, reason):
    run = no_gpu(plans.dry_run, f"{R1} {layout}")
    assert run.exit_code == 1
    assert reason in run.errors
    suggestions = re.findall(r"^    (--.*)", run.errors, re.MULTILINE)
    assert suggestions
    for flags in suggestions:
        assert no_gpu(plans.dry_run, f"{R1} {layout} {flags}").exit_code == 0


def test_a_rank_that_lacks_only_nnodes_is_first_offered_that(no_gpu):
    run = no_gpu(plans.dry_run, f"{R1} --nodes 2x8xH100 -tp 8 -pp 2")
    first = re.search(r"^    (--.*)", run.errors, re.MULTILINE)[1]
    assert first.endswith("--tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2")


def test_a_pipeline_has_a_stage_on_each_node_and_the_fullest_sets_its_chains(no_gpu):
    words = f"{R1} -tp 8 -pp 2 --nnodes 2"
    plan = no_gpu(plans.dry_run, f"{words} --nodes 2x8xH100").plan
    assert "node 0: group 0, leader on GPUs 0-7, pipeline stage 0" in plan
    assert "node 1: group 0, follower 1 on GPUs 0-7, pipeline stage 1" in plan
    # The first stage has one layer more, but three of its 31 have no experts.
    assert "of weights in stage 1, the fullest" in plan
    assert no_gpu(plans.chain_bytes, words, 4096) == 4096 * 30 * (512 + 64) * 2
    one_stage = no_gpu(plans.weights, f"{R1} -tp 8")[2]
    assert no_gpu(plans.weights, words)[2] == pytest.approx(one_stage * 30 / 58, rel=0.01)


def test_the_last_stage_has_its_own_copy_of_tied_embeddings(no_gpu):
    model, embeddings = "HuggingFaceTB/SmolLM3-3B", 128_256 * 2048 * 2
    held = no_gpu(plans.weights_of_stages, f"{model} -pp 2")
    assert held == pytest.approx([(6_150_197_248 + embeddings) / 2] * 2, rel=1e-5)


def test_a_context_that_the_cache_cannot_hold_gets_one_that_it_can(no_gpu):
    run = no_gpu(plans.dry_run, f"{R1_7B} --nodes 1xA10")
    assert run.exit_code == 1
    shorter = re.search(r"--max-model-len to (\d+)", run.errors)[1]
    for context in (shorter, -1):
        words = f"{R1_7B} --nodes 1xA10 --max-model-len {context}"
        assert no_gpu(plans.dry_run, words).exit_code == 0


def test_chains_are_counted_at_the_stated_length(no_gpu):
    # At 144 KiB a token, 9 GiB hold 65,536 tokens.
    words = f"{QWEN3_8B} --nodes 2xH100 --groups 2 --kv-cache-memory-bytes {9 * GIB}"
    run = no_gpu(plans.dry_run, f"{words} --chain-tokens 8192")
    assert "about 16 of 8,192 tokens fit, 8 on each rank" in run.plan
    assert "more than the context" in no_gpu(plans.dry_run, f"{words} --chain-tokens 50000").errors


def test_a_model_that_transformers_lacks_is_planned_with_a_warning(no_gpu):
    assert "only a lower bound" in no_gpu(plans.dry_run_without_transformers, QWEN3_8B).plan


def test_the_guide_shows_what_its_recipes_print(no_gpu):
    guide = " ".join((ROOT / "docs/guides/gpus.md").read_text("utf-8").split())
    for start in RECIPES:
        plan = no_gpu(plans.dry_run, " ".join(*start.arguments)).plan
        weights, chains = re.search(r"(\S+ GiB) of weights.* about (\d+) of", plan).groups()
        assert f"| {weights} | {chains} |" in guide


def test_prefill_groups_are_placed_and_sized_beside_the_others(no_gpu):
    manifest = ROOT / "k8s/overlays/prefill-groups/serve.yaml"
    run = no_gpu(plans.dry_run, f"{manifest} --nodes 3x8xH200")
    assert run.exit_code == 0, run.errors
    decode, prefill = run.plan.split("Prefill groups")
    assert "node 1: group 0, ranks 8-15 on GPUs 0-7" in decode
    assert "node 2: group 0, ranks 0-7 on GPUs 0-7" in prefill
    assert "24 of 24 GPUs are used, 8 by these groups" in prefill
    assert "Prompts about" in prefill
    refused = no_gpu(plans.dry_run, f"{manifest} --nodes 2x8xH200").errors
    assert refused.count("The ranks need 24 GPUs in all") == 1
    refused = no_gpu(plans.dry_run, f"{manifest} --nodes 3x8xH100").errors
    assert re.search(r"In the prefill groups: Each GPU needs \S+ GiB for weights", refused)


def test_a_small_group_does_not_break_up_the_node_that_a_larger_one_needs(no_gpu):
    words = f"{QWEN3_MOE} -dp 4 {LOW_LATENCY} --prefill-groups 1 --prefill-engine-dp 8"
    run = no_gpu(plans.dry_run, f"{words} --nodes 2x8xH100")
    assert run.exit_code == 0, run.errors
    assert "node 1: group 0, ranks 0-3" in run.plan.partition("Prefill groups")[0]


def test_a_manifest_is_planned_rank_by_rank(no_gpu):
    manifest = ROOT / "k8s/overlays/expert-parallel/serve.yaml"
    run = no_gpu(plans.dry_run, f"--config {manifest} --nodes 2x8xH200")
    assert run.exit_code == 0, run.errors
    assert "node 1: group 0, ranks 8-15 on GPUs 0-7" in run.plan
    assert no_gpu(plans.dry_run, f"{manifest} --nodes 1x8xH200").exit_code == 1


@pytest.mark.parametrize(
    "words",
    [
        QWEN3_8B,
        f"{QWEN3_MOE} -dp 2 -tp 2 -ep",
        f"{R1} -dp 16 {LOW_LATENCY}",
        SLIDING_WINDOW,
        HYBRID,
    ],
)
def test_as_many_requests_fit_as_vllm_itself_would_find(hosts, words):
    ours, vllms = hosts.run(plans.ours_and_vllms, f"{words} --max-model-len 32768")
    assert ours == pytest.approx(vllms, rel=0.002)


def test_every_recipe_for_sixteen_h100s_passes_on_them(hosts):
    assert len(RECIPES) >= 5
    for start in RECIPES:
        outcome = hosts.run(start.function, *start.arguments)
        assert outcome.problems == []
        assert sum(len(rank["gpus"]) for rank in outcome.ranks) == 16


@pytest.fixture
def plan_models(no_gpu, tmp_path):
    def plan(nodes, **models):
        (path := tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
        return no_gpu(plans.dry_run, f"--config {path} --max-model-len 8192 --nodes {nodes}")

    return plan


def test_models_are_placed_together_and_each_that_sleeps_beside_those_that_never_do(plan_models):
    small, big = {"model": R1_7B}, {"model": QWEN3_MOE, "tp": 4}
    sleeper = {"model": QWEN3_8B, "groups": 0, "tp": 2}
    run = plan_models("2x4xH100", small=small, big=big, a=sleeper, b=sleeper)
    assert run.exit_code == 0, run.errors
    assert re.findall(r"Served as (\w+) .*? (node \d: group 0 on GPUs? [\d-]+)", run.plan) == [
        ("small", "node 1: group 0 on GPU 0"),
        ("big", "node 0: group 0 on GPUs 0-3"),
        ("a", "node 1: group 0 on GPUs 1-2"),
        ("b", "node 1: group 0 on GPUs 1-2"),
    ]
    assert run.plan.count("of 8,192 tokens fit") == 4
    assert "5 always, and 9 with all awake" in run.plan
    assert "b fits beside those that never sleep They do not fit all at once" in run.plan


@pytest.mark.parametrize(
    ("nodes", "b", "message"),
    [
        ("1x2xH100", {}, "never sleep need 3 GPU(s) (a 2, b 1), and 1x2xH100 has 2"),
        ("1x2xH100", {"groups": 0}, "models.b could never wake. It needs 1 GPU(s)"),
        ("2x3xH100", {"groups": 0, "tp": 4}, "models.b: A rank needs 4 GPUs"),
        ("1x4xA10", {"groups": 0, "model": QWEN3_MOE}, "models.b: Each GPU needs"),
    ],
)
def test_models_that_do_not_fit_together_are_refused_by_name(plan_models, nodes, b, message):
    run = plan_models(nodes, a={"model": R1_7B, "groups": 2}, b={"model": R1_7B} | b)
    assert run.exit_code == 1
    assert message in run.errors
    assert "problems:" not in run.errors
