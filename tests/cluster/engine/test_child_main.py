import inspect
import os
import subprocess
import sys

import pytest
from vllm.v1.engine.utils import CoreEngineProcManager

from cluster.engine.child_main import CORE_NAME

COLLECTS = """
import gc, sys
starting = gc.get_threshold()[0]
gc.freeze()
gc.collect()
print(starting, gc.get_threshold()[0] < starting, "ray" in sys.modules)
"""
TAKES_A_TITLE = """
import os
os.environ[next(iter(os.environ))] = "changed, as importing OpenCV changes LD_LIBRARY_PATH"
import psutil, setproctitle
setproctitle.setproctitle("VLLM::Worker")
print(psutil.Process().cmdline()[0])
"""
SENDS_WITH = """
from vllm.v1.engine.core import EngineCoreProc
print(EngineCoreProc.process_output_sockets.__module__)
"""
PARENT = """
import multiprocessing, sys
from cluster.engine import child_main
child_main.use_for_spawned_processes()
_, code, name = sys.argv
multiprocessing.get_context("spawn").Process(target=exec, args=[code], name=name).start()
"""


def printed_by(code, name="VllmWorker-0"):
    environment = os.environ | {"PYTHONPATH": ""}  # The tests' own start-up also tunes it.
    command = [sys.executable, "-c", PARENT, code, name]
    return subprocess.check_output(command, env=environment, text=True).split()


def test_a_spawned_process_collects_rarely_until_it_has_started():
    assert printed_by(COLLECTS) == ["100000", "True", "False"]


def test_it_takes_its_title_whichever_variable_comes_first():
    assert printed_by(TAKES_A_TITLE) == ["VLLM::Worker"]


@pytest.mark.slow
def test_a_core_sends_its_outputs_at_once():
    assert printed_by(SENDS_WITH, "EngineCore_DP1")[-1] == "cluster.engine.output_thread_patch"


def test_vllm_still_names_its_cores_so():
    naming = f'name=f"{CORE_NAME}_DP{{global_index}}" if is_dp else "{CORE_NAME}"'
    assert naming in inspect.getsource(CoreEngineProcManager)
