"""`prefill.*`: how it is read, what each kind of group is given, and what is refused."""

import pytest

from deployments.problems import SettingsError
from deployments.settings import load, prefill_names, vllm_options
from tests.deployments.settings.reading import checked_plan, served
from tests.support.models import tiny_dense, tiny_moe

LOW_LATENCY, HIGH_THROUGHPUT = "deepep_low_latency", "deepep_high_throughput"
DEEP_EP = "-dp 4 -ep --ubatch-size 2 --all2all-backend"
OWN = {"tensor_parallel_size": 2, "enforce_eager": True, "compilation_config.mode": 0}


def planned(words, model=tiny_moe):
    return checked_plan(served(str(model()), "--device=gpu", "--prefill-groups=1", *words.split()))


def as_vllm_reads(options):
    args = vllm_options.parse(options)
    return args.tensor_parallel_size, args.enforce_eager, args.compilation_config.mode


@pytest.mark.parametrize(
    "args",
    [
        {"prefill": {"groups": 1, "engine": OWN}},
        {"prefill.groups": 1, "prefill.engine": OWN},
        {"prefill": {"groups": 1} | {f"engine.{name}": value for name, value in OWN.items()}},
        {
            "prefill.groups": "1",
            "prefill.engine.tensor-parallel-size": "2",
            "prefill.engine.enforce-eager": "true",
            "prefill.engine.compilation-config.mode": "0",
        },
    ],
)
def test_options_may_be_dotted_or_nested(args):
    settings = load(args)
    assert (as_vllm_reads(settings.prefill.engine), settings.engine) == ((2, True, 0), {})


@pytest.mark.parametrize(
    "words",
    [
        "--prefill-engine-tensor-parallel-size 2 --prefill-engine-compilation-config.mode 0 "
        "--prefill-engine-enforce-eager a/b -tp 4",
        "-tp 4 --prefill-engine-tp 2 a/b --prefill_engine_enforce_eager --prefill-engine-cc.mode=0",
    ],
)
def test_flags_go_to_the_prefill_groups_and_leave_the_model_alone(words):
    settings = served("--prefill-groups", "1", *words.split())
    assert as_vllm_reads(settings.prefill.engine) == (2, True, 0)
    assert settings.engine == {"model": "a/b", "tensor_parallel_size": "4"}


@pytest.mark.parametrize(
    "text",
    [
        "prefill:\n  groups: 1\n  engine:\n    tp: 8\n    enforce-eager: true\n    cc.mode: 0",
        "prefill-groups: 1\nprefill-engine-tp: 8\nprefill.engine.enforce_eager: yes\n"
        "prefill.engine: {compilation-config: {mode: 0}}",
    ],
)
def test_a_config_file_holds_them_and_a_flag_overrides_it(tmp_path, text):
    (path := tmp_path / "options.yaml").write_text(text)
    settings = served("--config", str(path), "--prefill-engine-tensor-parallel-size", "2")
    assert (as_vllm_reads(settings.prefill.engine), settings.engine) == ((2, True, 0), {})


def test_a_config_file_names_the_line_of_a_bad_one(tmp_path):
    text = "prefill:\n  groups: 1\n  engine:\n    max-num-seq: 1\n    tp: x"
    (path := tmp_path / "options.yaml").write_text(text)
    with pytest.raises(SettingsError) as refusal:
        served("--config", str(path))
    unknown, bad = refusal.value.problems
    assert "line 4: prefill.engine.max-num-seq is not a setting" in unknown
    assert "Did you mean prefill.engine.max_num_seqs?" in unknown
    assert "line 5: prefill.engine.tensor_parallel_size: invalid" in bad


@pytest.mark.parametrize("name", ["max_groups", "min_tokens", "engine.tp"])
def test_a_prefill_setting_with_no_prefill_groups_is_refused(name):
    with pytest.raises(SettingsError, match=f"prefill.{name} needs prefill groups"):
        load({f"prefill.{name}": 2})


def test_zero_groups_turn_the_others_settings_off_but_cannot_grow():
    plan = planned("--prefill-groups 0 --prefill-engine-tp 2")
    assert (plan.prefill, plan.spec) == (
        None,
        checked_plan(served(str(tiny_moe()), "--device=gpu")).spec,
    )
    with pytest.raises(SettingsError, match="cannot add the first group"):
        planned("--prefill-groups 0 --prefill-max-groups 2")


def test_each_kind_of_group_has_its_own_number_slots_and_starting_values():
    plan = planned(
        "-dp 2 -ep --groups 3 --cluster-max-groups 5 --prefill-max-groups 2 --prefill-engine-dp 4 "
        "--scheduler-max-num-seqs 7 --scheduler-policy deadline"
    )
    decode, prefill = plan.spec, plan.prefill.spec
    assert (decode.role, decode.ranks, decode.max_ranks) == ("decode", 6, 10)
    assert (prefill.role, prefill.ranks, prefill.max_ranks) == ("prefill", 4, 8)
    assert (decode.rank.probe_slots, prefill.rank.probe_slots) == (8, 0)
    assert prefill.scheduler.model_dump(exclude_none=True) == {"policy": "deadline"}


def test_one_prefill_group_of_a_dense_model_is_one_replica():
    plan = planned("-dp 4", tiny_dense)
    assert (plan.spec.groups, plan.prefill.spec.groups) == (4, 1)


@pytest.mark.parametrize(
    "words",
    [
        "--kv-transfer-config.kv_connector_extra_config.kv_lease_duration 9 "
        "--kv-transfer-config.kv_buffer_device cpu",
        '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both",'
        '"kv_buffer_device":"cpu","kv_connector_extra_config":{"kv_lease_duration":9}}',
    ],
)
def test_the_users_settings_for_nixl_are_kept(words):
    for plan, role in zip(planned(words).roles, ["kv_consumer", "kv_producer"], strict=True):
        assert plan.spec.rank.options["kv_transfer_config"] == {
            "kv_connector": "NixlConnector",
            "kv_role": role,
            "kv_load_failure_policy": "recompute",
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"kv_lease_duration": 9, "mamba_checkpoint_backoff": True},
        }


def test_a_dotted_key_changes_only_that_key_of_an_inherited_option():
    plan = planned('-cc {"mode":0,"backend":"eager"} --prefill-engine-cc.mode 3')
    assert plan.prefill.spec.options["compilation_config"] == {"mode": 3, "backend": "eager"}


def steps(plan):
    args = plan.args
    sizes = args.max_num_batched_tokens, args.max_num_seqs, args.dbo_prefill_token_threshold
    return args.all2all_backend, args.ubatch_size, *sizes


SMALL_STEPS = "--max-num-batched-tokens 256 --max-num-seqs 64 --dbo-prefill-token-threshold 96"


@pytest.mark.parametrize(
    ("words", "decode", "prefill"),
    [
        (
            f"{LOW_LATENCY} {SMALL_STEPS}",
            (LOW_LATENCY, 2, 256, 64, 96),
            (HIGH_THROUGHPUT, 2, None, 64, 512),
        ),
        (
            f"{HIGH_THROUGHPUT} --max-num-batched-tokens 16384 --max-num-seqs 512",
            (LOW_LATENCY, 2, None, None, 128),
            (HIGH_THROUGHPUT, 2, 16384, 512, 512),
        ),
        (
            f"{LOW_LATENCY} {SMALL_STEPS} --prefill-engine-max-num-batched-tokens 400",
            (LOW_LATENCY, 2, 256, 64, 96),
            (HIGH_THROUGHPUT, 2, 400, 64, 200),
        ),
        (
            f"{HIGH_THROUGHPUT} --prefill-engine-all2all-backend {HIGH_THROUGHPUT}",
            (HIGH_THROUGHPUT, 2, None, None, 512),
            (HIGH_THROUGHPUT, 2, None, None, 512),
        ),
        (
            f"{LOW_LATENCY} {SMALL_STEPS} --prefill-engine-all2all-backend {LOW_LATENCY}",
            (LOW_LATENCY, 2, 256, 64, 96),
            (LOW_LATENCY, 2, 256, 64, 96),
        ),
        (
            f"{LOW_LATENCY} {SMALL_STEPS} --prefill-engine-dp 1 --prefill-engine-tp 2",
            (LOW_LATENCY, 2, 256, 64, 96),
            ("auto", 0, None, 64, 512),
        ),
    ],
)
def test_with_deepep_each_kind_of_group_gets_the_backend_and_steps_that_suit_it(
    words, decode, prefill
):
    assert [steps(each) for each in planned(f"{DEEP_EP} {words}").roles] == [decode, prefill]


def test_prefill_groups_do_not_take_the_ports_of_kv_events_or_wait_for_decodes():
    plan = planned("--kv-events-config.enable_kv_cache_events true --prefill-schedule-interval 4")
    assert plan.args.kv_events_config
    assert plan.prefill.args.kv_events_config is None
    assert plan.prefill.args.prefill_schedule_interval == 1


def test_every_option_that_may_differ_is_one_of_vllms():
    assert all(map(vllm_options.action_of, prefill_names.options_that_may_differ()))
    assert {"max_num_seqs", "moe_backend", "nnodes"} < prefill_names.options_that_may_differ()


@pytest.mark.parametrize(
    "words",
    [
        "model a/b",
        "revision v2",
        "dtype float16",
        "kv-cache-dtype fp8",
        "block-size 32",
        "tokenizer a/b",
        "max-model-len 64",
        "hf-overrides.rope_theta 5",
        "speculative-config.method ngram",
        "disable-hybrid-kv-cache-manager",
        "kv-transfer-config.kv_buffer_device cpu",
        "api-key secret",
    ],
)
def test_an_option_that_both_must_share_is_refused(words):
    name = words.split()[0].partition(".")[0].replace("-", "_")
    with pytest.raises(SettingsError, match=f"^prefill.engine.{name} cannot differ"):
        planned(f"--prefill-engine-{words}")


def test_such_an_option_may_be_repeated():
    plan = planned("--max-model-len 1k --prefill-engine-max-model-len 1000")
    assert plan.prefill.args.max_model_len == 1000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prefill-engine-tp x", "^prefill.engine.tensor_parallel_size: invalid"),
        ("--prefill-engine-tp", "^prefill.engine.tensor_parallel_size: expected one"),
        ("--prefill-engine-tp 0", "^prefill.engine.tensor_parallel_size=0: must be at least 1"),
        ("--prefill-engine-max-num-seq 1", "Did you mean prefill.engine.max_num_seqs"),
        ("--prefill-engine-data-parallel-rank 1", "^prefill.engine.data_parallel_rank is not sup"),
        (
            '--kv-transfer-config {"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}',
            "kv_connector=LMCacheConnectorV1 does not combine with prefill.groups",
        ),
        ("--kv-transfer-config.kv_load_failure_policy fail", "policy=fail does not combine"),
        ("--kv-transfer-config.engine_id one", "engine_id does not combine"),
        ("--kv-offloading-size 4", "kv_offloading_size does not combine"),
        ("--enable-return-routed-experts", "routed_experts does not combine"),
        ("-pp 2", "^NIXL cannot transfer to a rank with engine.pipeline_parallel_size=2"),
        ("-tp 2 --prefill-engine-tp 3", "Set one to a multiple of the other"),
        ("--prefill-engine-tp 64", r"would repeat the model's \d+ KV heads"),
        (
            f"{DEEP_EP} {LOW_LATENCY} --prefill-engine-dp 3",
            "^In the prefill groups: .*Change --prefill-engine-data-parallel-size",
        ),
        (f"{DEEP_EP} {LOW_LATENCY} -dp 3", "^deepep_low_latency runs on .*Change --data-parallel"),
    ],
)
def test_a_refusal_names_the_cause(words, message):
    with pytest.raises(SettingsError, match=message):
        planned(words)
