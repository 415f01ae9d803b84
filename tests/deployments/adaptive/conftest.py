import logging
from functools import cache
from logging.handlers import BufferingHandler

import pytest

from tests.deployments.adaptive.startup.families import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives a family's folder. Its path names no family, so the files must be what decides."""
    return cache(lambda family: write_model(tmp_path_factory.mktemp("models") / "tuned", family))


@pytest.fixture
def serve_log(monkeypatch):
    """Serve's logger stops passing records up once Ray is imported."""
    logger, kept = logging.getLogger("ray.serve"), BufferingHandler(capacity=10_000)
    monkeypatch.setattr(logger, "handlers", [kept])
    monkeypatch.setattr(logger, "propagate", False)
    level_before = logger.level
    logger.setLevel(logging.INFO)
    yield lambda level: [record.getMessage() for record in kept.buffer if record.levelno == level]
    logger.setLevel(level_before)
