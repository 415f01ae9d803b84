"""A worker extension, for `worker_extension_cls`, that fails the next starts of an engine core."""

import builtins
import multiprocessing
import os
from pathlib import Path

EXTENSION = f"{__name__}.Extension"
VARIABLE = "THINKSERVE_TEST_FAILING_STARTS"
"""A file that names one built-in exception for each start that is to fail."""


def __getattr__(name):
    if name != "Extension":
        raise AttributeError(name)
    to_come = Path(os.environ[VARIABLE])
    is_core = multiprocessing.parent_process() is not None  # The builder resolves the name too.
    if is_core and to_come.exists() and (errors := to_come.read_text().split()):
        to_come.write_text(" ".join(errors[1:]))
        raise getattr(builtins, errors[0])("injected fault")
    return type(name, (), {})
