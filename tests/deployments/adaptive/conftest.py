import logging
from functools import cache

import pytest

from tests.deployments.adaptive.startup.families import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives a family's folder. Its path names no family, so the files must be what decides."""
    return cache(lambda family: write_model(tmp_path_factory.mktemp("models") / "tuned", family))


@pytest.fixture
def serve_log(caplog, monkeypatch):
    """Serve's logger stops passing records up once Ray is imported."""
    logger = logging.getLogger("ray.serve")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda level: [
            text for name, at, text in caplog.record_tuples if (name, at) == (logger.name, level)
        ]
