"""A start against a hub on loopback that fails, refuses or is gone."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import ResolvedRevision, constants, hf_api, is_offline_mode
from vllm import AsyncEngineArgs

from deployments import builder
from deployments.hub import cache, repos, waiting
from deployments.hub.repos import Repo
from deployments.hub.waiting import ModelUnavailable, wait_for_files
from deployments.patches import offline_hub
from deployments.problems import Problems
from deployments.settings import readings, vllm_options
from tests.support.hub import COMMIT, HANG_UP, MODEL, serving_hub
from tests.support.models import tiny_dense

WHOLE = Repo(MODEL, load_format="auto")
SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its `pauses` are those that a start made, and its `on_pause` runs in place of each."""
    with serving_hub(tiny_dense()) as hub, offline_hub.undone_afterwards():
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("vllm.transformers_utils.repo_utils._hf_api", None)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # So the builder plans for a cluster.
        hub.pauses, hub.on_pause = [], lambda: None

        def pause(seconds):
            hub.pauses.append(seconds)
            hub.on_pause()

        monkeypatch.setattr(waiting, "time", SimpleNamespace(sleep=pause))
        quick = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", quick)
        yield hub


def shard(hub):
    weights = hub.files.pop("model.safetensors")
    index = {"weight_map": {f"layer.{n}": name for n, name in enumerate(SHARDS)}}
    hub.files |= {name: weights + name.encode() for name in SHARDS}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()


def review(model=MODEL):
    problems = Problems()
    return builder.review({"model": model, "device": "cpu"}, problems)[0], problems.found


@pytest.mark.parametrize("status", [503, 429, HANG_UP])
def test_the_builder_waits_out_a_passing_fault(hub, status):
    hub.fault = lambda _: status if len(hub.pauses) < 3 else None
    plan, problems = review()
    assert (problems, len(hub.pauses)) == ([], 3)
    assert plan.shape.replicated_parameters > 0


@pytest.fixture
def cluster_store(monkeypatch):
    """Stands in for the key-value store of a cluster that the builder has joined."""
    stored = {}
    store = SimpleNamespace(get=stored.get, put=stored.__setitem__)
    monkeypatch.setattr(readings, "_store", lambda: store)
    monkeypatch.setattr(readings, "ray", SimpleNamespace(is_initialized=lambda: True))


def review_models(**models):
    problems = Problems()
    return builder.review({"device": "cpu", "models": models}, problems), problems.found


@pytest.mark.parametrize("status", [503, 403])
def test_a_model_that_can_no_longer_be_read_does_not_stop_a_redeploy(hub, cluster_store, status):
    old = {"model": MODEL, "adaptive_compute.enabled": True}
    (before,), _ = review_models(old=old)
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.fault = lambda _: status
    (after, _), problems = review_models(old=old, new={"model": tiny_dense()})
    assert (problems, hub.pauses, after.is_recalled) == ([], [], True)
    assert (after.spec, after.shape, after.thinking) == (before.spec, before.shape, before.thinking)

    (problem,) = review_models(old=old | {"engine.revision": "next"})[1]
    assert problem.startswith("models.old")


def test_one_model_that_starts_from_the_cache_does_not_end_the_wait_for_the_next(hub):
    review()
    hub.fault = lambda _: 503
    (problem,) = review_models(cached={"model": MODEL}, new={"model": "some/other"})[1]
    assert problem.startswith(f"models.new: The model hub at {hub.url} is not available")
    assert hub.pauses


@pytest.mark.parametrize("other_started", ["earlier", "during the wait"])
async def test_a_gateway_gets_a_tokenizer_though_another_model_left_it_offline(hub, other_started):
    if other_started == "earlier":
        offline_hub.go_offline()
    else:
        hub.fault = lambda _: None if hub.pauses else 503
        hub.on_pause = offline_hub.go_offline
    await waiting.wait_for_tokenizer(vllm_options.parse({"model": MODEL}))
    assert cache.holds(Repo(MODEL))


async def test_a_gateway_that_its_user_has_put_offline_stays_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    await waiting.wait_for_tokenizer(vllm_options.parse({"model": MODEL}))
    assert is_offline_mode() and not cache.holds(Repo(MODEL))


def test_a_command_gives_up_soon_and_blames_the_hub(hub):
    hub.fault = lambda _: 502
    (problem,) = review()[1]
    assert f"hub at {hub.url} is not available (status 502)" in problem
    assert sum(hub.pauses) <= 30


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        ((404, "RepoNotFound"), "Check the name"),
        ((401, ""), "HF_TOKEN"),
        ((403, "GatedRepo"), "gated"),
        ((404, "RevisionNotFound"), "no such revision"),
    ],
)
def test_a_refusal_is_not_tried_again(hub, refusal, advice):
    hub.fault = lambda _: refusal
    (problem,) = review()[1]
    assert f"model='{MODEL}' does not exist or cannot be read" in problem
    assert advice in problem
    assert len([path for path in hub.asked if MODEL in path]) == 1


def test_a_cached_private_model_needs_no_token(hub):
    wait_for_files([WHOLE], None)
    hub.fault = lambda _: 401
    wait_for_files([WHOLE], None)


def test_the_builder_plans_from_the_cache_and_leaves_its_process_online(hub):
    online, _ = review()
    assert not [path for path in hub.asked if path.endswith(".safetensors")]
    hub.fault = lambda _: HANG_UP
    offline, problems = review()
    assert (problems, hub.pauses) == ([], [])
    assert (offline.spec, offline.shape) == (online.spec, online.shape)
    assert not is_offline_mode()


def test_offline_the_model_keeps_its_name(hub):
    wait_for_files([WHOLE], None)
    hub.fault = lambda _: 500
    wait_for_files([WHOLE], None)
    asked = len(hub.asked)
    model = AsyncEngineArgs(model=MODEL).create_model_config()
    assert (model.model, model.tokenizer, model.served_model_name) == (MODEL, MODEL, MODEL)
    assert len(hub.asked) == asked


def test_an_interrupted_download_does_not_count_as_cached_and_is_finished_later(hub):
    shard(hub)
    hub.fault = lambda path: 503 if path.endswith(SHARDS[1]) else None
    with pytest.raises(ModelUnavailable, match="not fully cached"):
        wait_for_files([WHOLE], None)
    assert cache.holds(Repo(MODEL))
    assert cache.holds(Repo(MODEL, load_format="dummy"))

    hub.fault = lambda _: None
    wait_for_files([WHOLE], None)
    assert cache.holds(WHOLE)
    assert not is_offline_mode()


def test_only_the_weights_that_vllm_loads_are_fetched_and_go_to_its_download_dir(hub, tmp_path):
    shard(hub)
    hub.files |= {"pytorch_model.bin": b"again", "other.safetensors": b"unused"}
    repo = Repo(MODEL, None, "auto", str(tmp_path / "weights"))
    wait_for_files([repo], None)
    found = [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.bin")]
    assert sorted(path.name for path in found) == SHARDS
    assert cache.holds(repo)
    assert not cache.holds(WHOLE)


def test_folders_and_offline_mode_ask_nothing(hub, monkeypatch):
    assert review(tiny_dense())[1] == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    wait_for_files([WHOLE], None)
    assert hub.asked == []


def test_an_engine_needs_its_tokenizer_its_draft_model_and_its_adapters():
    options = {"model": "a/model", "tokenizer": "a/words", "lora_modules": ["sql=a/sql", "b=/mine"]}
    args = vllm_options.parse(options | {"speculative_config": {"model": "a/draft"}})
    needed = {repo.name: repo.needs_weights for repo in repos.of_an_engine(args)}
    assert needed == {"a/model": True, "a/words": False, "a/draft": True, "a/sql": True}


def test_a_gateway_takes_the_commit_that_its_engine_loaded():
    loaded = ResolvedRevision(COMMIT)
    names = {"model": MODEL, "tokenizer": MODEL, "hf_config_path": None}
    config = SimpleNamespace(**names, revision=loaded, tokenizer_revision=loaded)
    assert repos.without_weights(config) == [Repo(MODEL, COMMIT)]


def test_a_config_in_another_repository_is_taken_at_its_own_commit():
    loaded, other = ResolvedRevision(COMMIT), ResolvedRevision("f" * 40)
    names = {"model": MODEL, "tokenizer": MODEL, "hf_config_path": "a/config"}
    revisions = {"revision": loaded, "tokenizer_revision": loaded, "_hf_config_revision": other}
    config = SimpleNamespace(**names, **revisions)
    assert repos.without_weights(config) == [Repo("a/config", "f" * 40), Repo(MODEL, COMMIT)]


def test_a_full_disk_is_not_waited_out_as_a_fault_of_the_hub(hub, monkeypatch):
    def fill_the_disk(*args, **kwargs):
        raise RuntimeError("Data processing error: No space left on device (os error 28)")

    monkeypatch.setattr("deployments.hub.download.snapshot_download", fill_the_disk)
    wait_for_files([WHOLE], None)
    assert hub.pauses == []
