"""Public data that lies beside the checkout, and is not committed."""

import os
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"


def give_up(reason):
    """Skip the test. Under CI that would hide that it never runs, so there it fails."""
    is_required = os.environ.get("CI") or os.environ.get("THINKSERVE_REQUIRE_TOOLS") == "1"
    (pytest.fail if is_required else pytest.skip)(reason)


def shared_data(name):
    if not (DATA / name).exists():
        give_up(f"{name} is not in ../shared/data.")
    return DATA / name
