import re
import subprocess
import sys
from pathlib import Path

import pytest

CALLS = """
from cluster.messages import ResourceAddress
from cluster.services import ControllerService, EngineService
from cluster.stream import Delta, GenerationRequest
from cluster.transport.handle import Handle
from cluster.transport.rpc import Endpoint, Peer

def deliver(delta: Delta) -> None: ...

async def calls(
    engine: Peer[EngineService], controller: Handle[ControllerService], request: GenerationRequest
) -> None:
    status = await engine.call(EngineService.read_status)
    await engine.call(EngineService.reconfigure, status.config, 1)
    await engine.stream(EngineService.generate, request, "pool", deliver=deliver)
    await controller.call(ControllerService.read, ResourceAddress("scheduler"))

    await engine.call("read_status")  # wrong
    await engine.call(EngineService.reconfigure, 1, status.config)  # wrong
    await engine.call(EngineService.generate, request, "pool")  # wrong
    await engine.call(ControllerService.read, ResourceAddress("scheduler"))  # wrong
    await engine.stream(EngineService.generate, request, deliver=deliver)  # wrong
    await engine.stream(EngineService.cached_prefixes, deliver=deliver)  # wrong
    engine.tell(EngineService.record_usage, "usage")  # wrong
    await controller.call(ControllerService.admit, status)  # wrong
    print(status.no_such_field)  # wrong
    Endpoint[EngineService](request)  # wrong
"""


@pytest.mark.slow
def test_mypy_catches_each_wrong_call_between_processes_and_no_right_one(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    command = [sys.executable, "-m", "mypy", tmp_path / "calls.py"]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    refused = {int(line) for line in re.findall(r"calls.py:(\d+): error", report.stdout)}
    lines = enumerate(CALLS.splitlines(), start=1)
    assert refused == {number for number, line in lines if line.endswith("# wrong")}, report
