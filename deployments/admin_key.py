"""The key that opens `/admin`: from the environment, or from a file that a local start wrote."""

import os
import secrets
from pathlib import Path

import platformdirs

VARIABLE = "THINKSERVE_ADMIN_KEY"


def key_file() -> Path:
    return platformdirs.user_config_path("thinkserve") / "admin-key"


def from_environment() -> str:
    return os.environ.get(VARIABLE, "").strip()


def find() -> str:
    """The key, or an empty string."""
    if key := from_environment():
        return key
    try:
        return key_file().read_text("utf-8-sig").strip()
    except FileNotFoundError:
        return ""


def find_or_create() -> str:
    if key := find():
        return key
    key = secrets.token_urlsafe(32)
    key_file().parent.mkdir(parents=True, exist_ok=True)
    key_file().touch(mode=0o600)
    key_file().chmod(0o600)
    key_file().write_text(key + "\n")
    return key
