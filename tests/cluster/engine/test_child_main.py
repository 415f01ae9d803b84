import os
import subprocess
import sys

CHILD = """
import gc, sys
starting = gc.get_threshold()[0]
gc.freeze()
gc.collect()
print(starting, gc.get_threshold()[0] < starting, "ray" in sys.modules)
"""
PARENT = f"""
import multiprocessing
from cluster.engine import child_main
child_main.use_for_spawned_processes()
multiprocessing.get_context("spawn").Process(target=exec, args=[{CHILD!r}]).start()
"""


def test_a_spawned_process_collects_rarely_until_it_has_started():
    environment = os.environ | {"PYTHONPATH": ""}  # The tests' own start-up also tunes it.
    printed = subprocess.check_output([sys.executable, "-c", PARENT], env=environment, text=True)
    assert printed.split() == ["100000", "True", "False"]
