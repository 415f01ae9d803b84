"""The `models` section, in each of its three forms, and what it refuses."""

import pytest
import yaml

from deployments import builder
from deployments.problems import Problems, SettingsError
from deployments.settings import load, serve_config, vllm_options
from deployments.settings.models import load_server
from tests.deployments.settings.reading import served
from tests.support.models import tiny_dense, tiny_moe

QWEN = "Qwen/Qwen3.5-9B"


@pytest.fixture(autouse=True)
def _on_a_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # Nothing connects to it.


def models_in(args):
    problems = Problems()
    models = load_server(args, problems).models
    problems.refuse()
    return models


def parsed(settings):
    return vllm_options.parse(
        ({"model": settings.model} if settings.model else {}) | settings.engine
    )


def problems_with(args):
    problems = Problems()
    try:
        builder.review({"device": "cpu"} | args, problems)
    except SettingsError as error:
        return list(error.problems)
    return problems.found


@pytest.fixture
def in_a_file(tmp_path):
    def write(text, name="models.yaml"):
        (tmp_path / name).write_text(text)
        return {"engine.config": str(tmp_path / name)}

    return write


NESTED = {
    "cluster": {"queue_depth": 3},
    "engine": {"max_model_len": 64, "seed": 1},
    "models": {
        "big-one": {"model": "a/b", "groups": 2, "engine": {"max-model-len": 128}},
        QWEN: {"groups": 0, "cluster": {"max_groups": 2}, "engine": {"seed": None}},
    },
}
FLAT = {
    "cluster.queue_depth": "3",
    "engine.max_model_len": "64",
    "engine.seed": "1",
    "models.big-one.model": "a/b",
    "models.big-one.groups": "2",
    "models.big-one.engine.max-model-len": "128",
    f"models.{QWEN}.groups": "0",
    f"models.{QWEN}.cluster.max-groups": "2",
    f"models.{QWEN}.engine.seed": "null",
}
AS_VLLM_SPELLS_IT = f"""
cluster-queue-depth: 3
max-model-len: 64
seed: 1
models:
  big-one: {{model: a/b, groups: 2, max-model-len: 128}}
  {QWEN}:
    groups: 0
    cluster-max-groups: 2
    seed: null
"""


@pytest.mark.parametrize(
    "form",
    [
        NESTED,
        FLAT,
        yaml.safe_dump(NESTED, sort_keys=False),
        yaml.safe_dump(FLAT).replace("'null'", "~"),
        AS_VLLM_SPELLS_IT,
    ],
    ids=["nested", "flat", "nested file", "flat file", "vllm file"],
)
def test_every_form_gives_each_model_its_own_settings_over_the_defaults(form, in_a_file):
    models = models_in(in_a_file(form) if isinstance(form, str) else form)
    found = {
        name: (
            (args := parsed(each)).model,
            args.served_model_name,
            args.max_model_len,
            args.seed,
            each.groups,
            each.cluster.max_groups,
            each.cluster.queue_depth,
        )
        for name, each in models.items()
    }
    assert found == {
        "big-one": ("a/b", ["big-one"], 128, 1, 2, 1, 3),
        QWEN: (QWEN, [QWEN], 64, 0, 0, 2, 3),
    }


def test_a_name_keeps_its_spelling_and_may_have_no_settings(in_a_file):
    assert list(models_in(in_a_file("models:\n  3.10:\n  a_b-c.engine.d: {}\n"))) == [
        "3.10",
        "a_b-c.engine.d",
    ]
    assert list(models_in({"models.x.model.v2-1.model": "a/b"})) == ["x.model.v2-1"]


def test_a_dry_run_reads_the_names_of_a_serve_config_as_a_start_does():
    config = serve_config.ServeConfig(FLAT, {}, False, False)
    assert models_in(config.under({}, Problems())) == models_in(FLAT)


@pytest.mark.parametrize(
    ("default", "own", "expected"),
    [
        ({"hf_overrides": {"a": 1, "b": 2}}, {"hf-overrides.a": 3}, {"a": 3, "b": 2}),
        ({"hf_overrides": '{"a": 1, "b": 2}'}, {"hf_overrides.a": None}, {"b": 2}),
        ({"hf_overrides.a": 1, "hf_overrides.b": 2}, {"hf_overrides.a": 3}, {"a": 3, "b": 2}),
        ({"hf_overrides.a": 1}, {"hf_overrides": {"b": 2}}, {"b": 2}),
        ({"hf_overrides.a": 1}, {"hf_overrides": None}, {}),
        (
            {"hf_overrides": {"a": {"b": 1}}},
            {"hf_overrides.a.c": 2, "hf_overrides.d": 3},
            {"a": {"b": 1, "c": 2}, "d": 3},
        ),
    ],
)
def test_a_dotted_key_changes_one_key_of_a_json_default_and_a_whole_one_replaces_it(
    default, own, expected
):
    models = models_in({"engine": default, "models": {"a": {"engine": own}, "b": {}}})
    assert parsed(models["a"]).hf_overrides == expected
    assert parsed(models["b"]).hf_overrides == vllm_options.parse(default).hf_overrides


def test_a_model_overrides_a_default_in_any_spelling():
    default = {"engine.model": "a/b", "engine.tp": 2, "engine.enable_prefix_caching": True}
    own = {"model": "c/d", "engine": {"tensor-parallel-size": 4, "no-enable-prefix-caching": True}}
    a, b = map(parsed, models_in(default | {"models": {"a": own, "b": {}}}).values())
    assert (a.model, a.tensor_parallel_size, a.enable_prefix_caching) == ("c/d", 4, False)
    assert (b.model, b.tensor_parallel_size, b.enable_prefix_caching) == ("a/b", 2, True)


def test_arguments_override_a_files_models_and_a_model_may_have_a_file_of_its_own(in_a_file):
    args = in_a_file("models: {a: {seed: 1, max-num-seqs: 2}}")
    args["models.a.engine.seed"], args["engine.max_num_seqs"] = "3", "4"
    args["models.b.engine.config"] = in_a_file("model: c/d\nseed: 5", "b.yaml")["engine.config"]
    a, b = map(parsed, models_in(args).values())
    assert [(it.model, it.seed, it.max_num_seqs) for it in (a, b)] == [("a", 3, 2), ("c/d", 5, 4)]


def test_models_are_never_dropped_silently(in_a_file):
    with pytest.raises(SettingsError, match="give that by --config"):
        served("--models.a.groups", "2")
    with pytest.raises(SettingsError, match="takes only one model"):
        load(in_a_file("models: {a: {}}"))


def test_served_names_are_aliases_after_the_key():
    (own,) = models_in({"models.a.engine.served_model_name": '["b", "a"]'}).values()
    (inherited,) = models_in({"engine.served_model_name": "b", "models": {"a": None}}).values()
    assert parsed(own).served_model_name == parsed(inherited).served_model_name == ["a", "b"]


def test_defaults_for_prefill_groups_concern_only_the_models_that_have_some():
    args = {"prefill.min_tokens": 99, "models": {"a": {"prefill.groups": 1}, "b": {}}}
    assert [each.prefill.min_tokens for each in models_in(args).values()] == [99, 2048]
    with pytest.raises(SettingsError, match="min_tokens needs prefill groups"):
        models_in(args | {"models": {"b": {}}})


LORA = {"enable_lora": True, "lora_modules": ["sql=/adapters/sql"]}


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"gateway": {"replicas": 2}}, "models.a.gateway.replicas concerns the whole server"),
        ({"engine": {"api-key": "k"}}, "models.a.engine.api_key concerns the whole server"),
        ({"models": {"c": {}}}, "models.a.models cannot be set"),
        ({"grups": 1}, "models.a.grups is not a setting. Did you mean groups?"),
        ({"groups": -1}, "models.a.groups=-1: "),
        ({"cluster.queue_depth": 0}, "models.a.cluster.queue_depth=0: "),
        ({"engine.seed": "many"}, "models.a.engine.seed: "),
        ({"engine.config": "/no/such.yaml"}, "models.a: Cannot read /no/such.yaml"),
        ({"model": "/no/such", "engine.model": "/no/other"}, "models.a: model and engine.model"),
        ({"groups": 0, "prefill.groups": 1}, "models.a.groups=0 cannot go with prefill groups"),
        (
            {"engine.served_model_name": "b"},
            "models.a.engine.served_model_name: 'b' is also the name of models.b",
        ),
        (
            {"engine": LORA},
            "models.b.engine.lora_modules: 'sql' is also in models.a.engine.lora_modules",
        ),
        (
            {"engine.served_model_name": "sql"},
            "models.b.engine.lora_modules: 'sql' is also in models.a.engine.served_model_name",
        ),
    ],
)
def test_a_mistake_under_a_model_is_one_problem_with_its_name(own, message):
    models = {"a": own, "b": {"engine": LORA}}
    (problem,) = problems_with({"model": tiny_dense(), "models": models})
    assert problem.startswith(message)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": {}}, "models is empty"),
        ({"models": None}, "models is empty"),
        ({"models": ["a"]}, "models maps each name"),
        ({"models": {"a": "b/c"}}, "models.a names no setting"),
        ({"models.a.max_model_len": "9"}, "models.a.max_model_len names no setting"),
        ({"models": {"engine": {"seed": 1}}}, "models.engine is a setting, where a name belongs"),
        ({"models": {"a b": {}}}, "models: 'a b' cannot be a name"),
        ({"models": {"a" * 129: {}}}, "at most 128 characters"),
        ({"models": dict.fromkeys(range(65))}, "models has 65 models, and the limit is 64"),
        (
            {"models": {"a": {"groups": 1}}, "models.a.groups": "2"},
            "models.a.groups is given twice",
        ),
        ({"models": {"a": {}, "b": {}}, "engine.served-model-name": "c"}, "would name several"),
        ({"models": {"a": {}, "b": {}}, "engine.seed": "many"}, "In every model: engine.seed"),
        ({"models": {"a": {}, "b": {}}, "cluster.queue_depth": 0}, "cluster.queue_depth=0"),
        ({"models": {"a": {}, "b": {}}, "engine.port": 9}, "engine.host and engine.port apply"),
        ({"models": {QWEN: {}}}, f"models.{QWEN}: This name would serve the default"),
    ],
)
def test_a_mistake_in_the_section_is_one_problem(args, message):
    (problem,) = problems_with({"model": tiny_dense()} | args)
    assert message in problem


def test_every_models_problems_are_reported_together_with_their_lines(in_a_file):
    text = f"""models:
      a: {{model: {tiny_dense()}, port: 9}}
      b: {{model: {tiny_dense()}, seed: many}}
      c: {{model: {tiny_dense()}, groups: 1.5}}
      d: {{model: {tiny_dense()}, enable-expert-parallel: true}}
    """
    found = "\n".join(problems_with(in_a_file(text)))
    assert found.count("\n") == 3
    assert "line 2: models.a.engine.port concerns" in found
    assert "line 3: models.b.engine.seed: " in found
    assert "line 4: models.c.groups='1.5'" in found
    assert "models.d.engine.enable_expert_parallel needs experts" in found


def test_only_a_model_under_models_may_sleep_and_it_can_wake_one_group():
    with pytest.raises(SettingsError, match=r"groups=0: .* or equal to 1. Only a model under"):
        load({"groups": 0})
    models = {"moe": {"model": tiny_moe()}, "dense": {"model": tiny_dense()}}
    args = {"device": "cpu", "groups": 0, "engine.data_parallel_size": 2, "models": models}
    plans = builder.review(args, problems := Problems())
    assert problems.found == []
    assert [(plan.spec.ranks, plan.spec.max_ranks) for plan in plans] == [(0, 2), (0, 2)]
