"""The programs and the CRD that these tests need, and what happens without them."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.data import give_up, shared_data

ROOT = Path(__file__).parents[2]


def find(program):
    places = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]])
    if path := shutil.which(program, path=places):
        return path
    return give_up(f"{program} is in neither .tools/bin nor PATH. Run `make tools`.")


def crd_file():
    """KubeRay 1.7.0's."""
    return shared_data("kuberay/ray.io_rayservices.yaml")


class Refused(Exception):
    """A program failed. The message is what it printed."""


def run(program, *words, stdin=""):
    command = [find(program), *map(str, words)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def in_background(folder, program, *words):
    """Yields a function that fails the test, with the program's log, if it has ended."""
    log = folder / f"{program}.log"
    with log.open("w") as output:
        process = subprocess.Popen([find(program), *words], stdout=output, stderr=output)

    def check_alive():
        assert process.poll() is None, log.read_text()[-4000:]

    try:
        yield check_alive
    finally:
        process.kill()
        process.wait()
