"""Every name that was released still works."""

import inspect
import multiprocessing
import pickle
import pkgutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from thinkserve.release.moved import MEMBERS, MODULES, NAMES

HERE = Path(__file__).parent
RELEASED = [line for path in HERE.glob("*/names.txt") for line in path.read_text().splitlines()]


def is_declared(cls, member):
    """A field with no default is no attribute of its class."""
    return any(member in inspect.get_annotations(base) for base in cls.__mro__)


def what_broke(line):
    path, _, parameters = line.removesuffix(")").partition("(")
    module, _, name = path.partition(":")
    owner, _, member = name.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}")
    if name and not hasattr(holder, member):
        return "" if owner and is_declared(holder, member) else "is gone"
    # A decorator may have made a function into a kernel or an op, which has no signature.
    if "(" not in line or not inspect.isroutine(function := getattr(holder, member)):
        return ""

    signature = inspect.signature(function)
    needs_self = owner and inspect.isfunction(inspect.getattr_static(holder, member))
    renamed = [MEMBERS.get(f"{path}.{each}", each) for each in parameters.split(",")]
    positional, _, keywords = (part.split() for part in " ".join(renamed).partition("*"))
    try:
        bound = signature.bind(*["self"] * bool(needs_self), *positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    misplaced = [each for each in positional if bound.arguments.get(each) != each]
    return f"takes {misplaced} under another name or in another place" if misplaced else ""


def test_every_released_name_imports_and_takes_its_arguments():
    assert len(RELEASED) > 1000
    # In a process of its own, as importing a worker changes vLLM for the tests that follow.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        reasons = process.map(what_broke, RELEASED, chunksize=len(RELEASED))
    assert {line: why for line, why in zip(RELEASED, reasons, strict=True) if why} == {}


def test_the_table_holds_only_names_that_were_released():
    released = {line.partition("(")[0] for line in RELEASED}
    assert (MODULES.keys() | NAMES.keys()) - released == set()


def test_an_old_name_is_the_same_object_as_the_new_one():
    from cluster.gang import Seat

    from cluster import pool
    from cluster.engine.gang import Placement
    from cluster.routing import pool as new_pool

    assert (pool, Seat) == (new_pool, Placement)
    assert pickle.loads(b"ccluster.gang\nSeat\n.") is Placement


def test_a_renamed_field_is_read_and_given_by_its_old_name():
    from cluster.fleet import Fleet, Member
    from cluster.pool import EnginePool

    member = replace(Member("id", None, edition="old"), edition="new")
    assert (member.edition, member.config_hash) == ("new", "new")
    assert not EnginePool(Fleet(), edition="new").can_generate


def test_a_renamed_enum_member_is_found_by_its_old_name():
    from scheduler_plugin.slots import AdmissionClass, Standing

    assert Standing.HEIR is Standing["HEIR"] is AdmissionClass.CONTINUATION_WITH_SLOT
    assert len(list(Standing)) == len(set(Standing))


@pytest.mark.parametrize(
    ("module", "name"), [("cluster.routing", "least_loaded"), ("cluster.fanout", "Fanout")]
)
def test_a_star_import_gives_the_old_names(module, name):
    imported = {}
    exec(f"from {module} import *", imported)
    assert name in imported


def test_several_threads_may_import_an_old_module_at_once():
    program = """
from concurrent.futures import ThreadPoolExecutor
def load(_):
    from thinkserve.admin import AdminClient
list(ThreadPoolExecutor(4).map(load, range(4)))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        from cluster.routing import no_such_name  # noqa: F401


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("deployments.loopback printenv VLLM_HOST_IP", "127.0.0.1"),
        ("thinkserve --help", "Run a benchmark."),
        ("thinkserve.reference", "| `groups` |"),
        ("thinkserve.bench.reconfigure --help", "restarts"),
        ("thinkserve.bench.rule_search --help", "Compare stop rules"),
    ],
)
def test_python_m_runs_a_released_module(words, printed):
    run = subprocess.run([sys.executable, "-m", *words.split()], capture_output=True, text=True)
    assert printed in run.stdout + run.stderr
    assert "Traceback" not in run.stderr
