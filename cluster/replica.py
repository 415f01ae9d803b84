"""What the constructor of every replica needs."""

import logging
import logging.handlers
from collections.abc import Iterator
from contextlib import contextmanager

from cluster import collector

LASTING_ERRORS = (ValueError, NotImplementedError, ImportError, ModuleNotFoundError)
"""How vLLM and thinkserve refuse a setting. Any other failure may pass, as a port in use does."""


class WrongSetting(ValueError):
    """A start failed in a way that another try would repeat."""


@contextmanager
def starting() -> Iterator[None]:
    """Wrap a constructor's work in this, from before its first call to vLLM."""
    keep_log_file_open()
    try:
        yield
    except WrongSetting:
        raise
    except LASTING_ERRORS as error:
        raise WrongSetting(str(error)) from error
    collector.collect_as_usual()


def keep_log_file_open() -> None:
    """vLLM configures logging with `dictConfig`, which closes every handler in the process.

    A closed `MemoryHandler` forgets its file. The replica's log would end there, and a restarted
    Serve controller, which asks each replica for that file, would stop the replica.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.handlers.MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]
