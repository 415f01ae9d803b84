import pytest

from scheduler_plugin import SchedulerReconfigure, reconfigure


def test_a_change_must_be_typed():
    with pytest.raises(TypeError, match="SchedulerReconfigure, not dict"):
        reconfigure(object(), {"max_num_seqs": 1})


@pytest.mark.parametrize("version", [-1, True, "2"])
def test_a_malformed_version_never_reaches_the_core(version):
    with pytest.raises(ValueError, match="version must be"):
        reconfigure(object(), SchedulerReconfigure(), version)
