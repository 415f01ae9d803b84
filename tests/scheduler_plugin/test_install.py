import pickle

import pytest
from vllm.config import ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from scheduler_plugin.compose import UnsupportedSchedulerError
from scheduler_plugin.install import build_config
from tests.scheduler_plugin.rig import BLOCK, Rig
from tests.scheduler_plugin.test_compose import Counting, IgnoresLimits
from tests.support.models import tiny_dense


def engine_args(**settings):
    return EngineArgs(tiny_dense(), skip_tokenizer_init=True, block_size=BLOCK, **settings)


def boot(config):
    """As the engine core does: receive the config, validate it again, build the scheduler."""
    config = pickle.loads(pickle.dumps(config))
    config.__post_init__()
    return Rig(config.scheduler_config.get_scheduler_cls(), config)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_seqs": 8},
        {"max_num_batched_tokens": 32},
        {"max_num_seqs": 16, "max_num_batched_tokens": 16},
        {"max_num_seqs": 14, "max_num_batched_tokens": 16},
        {"max_num_seqs": 16, "max_num_active_seqs": 8, "max_num_scheduled_tokens": 16},
    ],
    ids=str,
)
def test_probe_slots_lie_above_the_ceiling_that_vllm_would_have_chosen(settings):
    args = engine_args(**settings)
    config = build_config(args, probe_slots=3)
    assert args == engine_args(**settings)
    stock = args.create_engine_config(UsageContext.OPENAI_API_SERVER).scheduler_config

    assert config.scheduler_config.max_num_seqs == stock.max_num_seqs + 3
    limits = boot(config).status.limits
    assert limits.probe_slots == 3
    assert dict(limits.ceiling) == {
        "max_num_seqs": stock.max_num_active_seqs or stock.max_num_seqs,
        "max_num_batched_tokens": stock.max_num_scheduled_tokens or stock.max_num_batched_tokens,
    }


@pytest.mark.parametrize("probe_slots", [1, 4, 6])
def test_probe_room_keeps_low_latencys_budget_a_multiple_of_four(monkeypatch, probe_slots):
    monkeypatch.setattr(ParallelConfig, "use_batched_dp_moe", True)
    config = build_config(engine_args(max_num_seqs=16, max_num_batched_tokens=16), probe_slots)
    assert config.scheduler_config.max_num_batched_tokens == {1: 20, 4: 20, 6: 24}[probe_slots]
    assert boot(config).status.limits.ceiling.max_num_batched_tokens == 16


def test_a_probe_runs_though_the_batch_takes_the_whole_budget():
    rig = boot(build_config(engine_args(max_num_seqs=4, max_num_batched_tokens=4), probe_slots=1))
    rig.add_many("r", 6, prompt=1)
    assert rig.step().total_num_scheduled_tokens == 4
    rig.add("probe", lane="probe")
    assert set(rig.step().num_scheduled_tokens) == {"r0", "r1", "r2", "r3", "probe"}


@pytest.mark.parametrize("named", [Counting, f"{Counting.__module__}.Counting"])
def test_a_users_scheduler_is_made_live(named):
    rig = boot(build_config(engine_args(scheduler_cls=named), probe_slots=1))
    assert isinstance(rig.scheduler, Counting)
    assert rig.status.limits.probe_slots == 1


def test_naming_the_live_scheduler_as_well_does_no_harm():
    args = engine_args(scheduler_cls="scheduler_plugin.LiveScheduler", max_num_seqs=4)
    limits = boot(build_config(args, probe_slots=2)).status.limits
    assert (limits.ceiling.max_num_seqs, limits.probe_slots) == (4, 2)


def test_a_scheduler_that_the_platform_insists_on_is_made_live(monkeypatch):
    platform_hook = current_platform.check_and_update_config

    def insist(config):
        platform_hook(config)
        config.scheduler_config.scheduler_cls = Counting

    monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(insist))
    rig = boot(build_config(engine_args(), probe_slots=1))
    assert isinstance(rig.scheduler, Counting)
    assert rig.status.version == 0


def test_an_unfit_scheduler_is_refused_before_a_model_loads():
    with pytest.raises(UnsupportedSchedulerError, match="IgnoresLimits"):
        build_config(engine_args(scheduler_cls=IgnoresLimits))


def test_a_negative_number_of_probe_slots_is_refused():
    with pytest.raises(ValueError, match=r"probe_slots .* -1"):
        build_config(engine_args(), probe_slots=-1)
