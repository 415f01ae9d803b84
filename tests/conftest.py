import gc
import os
import sys

import pytest

from deployments.local.loopback import stay_on_this_machine
from tests.support import forks, shared_server
from tests.support.server import Server, free_port, running

# Before any test imports Ray or vLLM, and for every process that a test starts.
stay_on_this_machine()
forks.speed_up_new_processes()
os.environ["THINKSERVE_VERBOSE"] = "1"  # Otherwise each start leaves a log in the home folder.
# Otherwise each of the hundreds of processes that the tests start compiles our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# These slow tests start no server and load no real weights, so there is memory for them beside one.
_LIGHT = (
    "tests/test_docs.py",
    "tests/cluster/",
    "tests/cpu_platform/test_generation.py",
    "tests/cpu_platform/test_tensor_parallel.py::Test",
    "tests/deployments/",
    "tests/gpu_path/test_configs.py",
    "tests/scheduler_plugin/test_async_llm.py",
    "tests/scheduler_plugin/test_plain_vllm.py::test_an_",
    "tests/thinkserve/bench/overlap/",
    "tests/thinkserve/bench/speed/test_routing.py",
    "tests/thinkserve/bench/traces/",
    "tests/thinkserve/commands/test_dry_run.py",
    "tests/ubatch/",
)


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


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook.
def pytest_collection_modifyitems(items):
    # Last, so that the shared deployment does not hold memory and cores while others boot.
    items.sort(key=lambda item: "_shared_server" in item.fixturenames)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def pytest_collection_finish():
    gc.freeze()  # vLLM often asks for a full collection, which would walk every imported module.


def _group_of(item):
    """The tests of one group run in turn, in the same process."""
    if "_shared_server" in item.fixturenames:
        return "server"
    if not item.get_closest_marker("slow"):
        return str(item.path.parent)  # They share their folder's engines.
    needs_memory = "granite" in item.nodeid or "start_for_cpus" in item.nodeid
    is_light = item.nodeid.startswith(_LIGHT) and not needs_memory
    return "light" if is_light else "server"
