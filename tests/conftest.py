import gc
import os
import sys

import pytest

from deployments.local.loopback import stay_on_this_machine
from tests.support import forks, holds, shared_server
from tests.support.server import Server, free_port, running

# Before any test imports Ray or vLLM, and for every process that a test starts.
stay_on_this_machine()
forks.speed_up_new_processes()
os.environ["THINKSERVE_VERBOSE"] = "1"  # Otherwise each start leaves a log in the home folder.
# Otherwise each of the hundreds of processes that the tests start compiles our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Slow and wide tests run one at a time, as if each started Ray or loaded gigabytes of weights.
# These do neither, so they run beside the others.
_LIGHT = (
    "tests/test_docs.py",
    "tests/cluster/",
    "tests/cpu_platform/test_generation.py",
    "tests/cpu_platform/test_pipeline.py",
    "tests/cpu_platform/test_stock_vllm.py",
    "tests/cpu_platform/test_tensor_parallel.py::TestInStockVllm",
    "tests/deployments/adaptive/",
    "tests/gpu_path/test_configs.py",
    "tests/gpu_path/test_plans.py",
    "tests/gpu_path/test_worker.py",
    "tests/group/",
    "tests/scheduler_plugin/",
    "tests/thinkserve/bench/overlap/",
    "tests/thinkserve/bench/speed/test_routing.py",
    "tests/thinkserve/bench/traces/",
    "tests/thinkserve/bench/votes/",
    "tests/thinkserve/commands/test_dry_run.py",
    "tests/ubatch/cpu/test_all_to_all.py",
    "tests/ubatch/cpu/test_deepseek.py",
    "tests/ubatch/cpu/test_other_groups.py",
    "tests/ubatch/gpu/",
)
_SERVERS = "servers"


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    # To skip the start while you work, run `python -m tests.support.shared_server` and set this.
    if reuse := os.environ.get("THINKSERVE_TEST_SERVER"):
        yield Server(*reuse.split(","))
        return
    folder, port = tmp_path_factory.mktemp("shared"), free_port()
    with running(shared_server.command(folder, port), port, folder) as server:
        yield server


@pytest.fixture
def server(_shared_server, monkeypatch):
    """The shared deployment, which commands run by the test also find. Leave it as it was."""
    monkeypatch.setenv("THINKSERVE_URL", _shared_server.url)
    monkeypatch.setenv("THINKSERVE_ADMIN_KEY", _shared_server.admin_key)
    return _shared_server


@pytest.fixture(autouse=True)
def _release_holds():
    """So that a test that fails leaves no request waiting in a server that others share."""
    yield
    holds.release_all()


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook.
def pytest_collection_modifyitems(items):
    # The servers take longest, so they begin first. The shared deployment is the last of them, so
    # that it does not hold memory and cores while others boot.
    items.sort(key=lambda item: (_group_of(item) != _SERVERS, _uses_shared_server(item)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def pytest_collection_finish():
    gc.freeze()  # vLLM often asks for a full collection, which would walk every imported module.


def _uses_shared_server(item):
    return "_shared_server" in item.fixturenames


def _group_of(item):
    """The tests of one group run in turn. A process that ends a group takes the next."""
    is_slow = item.get_closest_marker("slow") or item.get_closest_marker("wide")
    if _uses_shared_server(item) or (is_slow and not item.nodeid.startswith(_LIGHT)):
        return _SERVERS
    return str(item.path.parent)  # They share their folder's engines.
