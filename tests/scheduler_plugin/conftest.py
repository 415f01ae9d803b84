from functools import partial

import pytest


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def make_rig(request):
    """Builds a live scheduler over each of vLLM's two bases in turn."""
    from tests.scheduler_plugin.rig import live_rig

    return partial(live_rig, async_scheduling=request.param)
