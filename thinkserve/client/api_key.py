"""The API key, for commands that generate."""

import argparse
import os

from thinkserve.errors import UserError


def add_api_key_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        default=os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY"),
        help="The server's API key. Default: $OPENAI_API_KEY or $VLLM_API_KEY.",
    )


def authorization(key: str | None) -> dict[str, str]:
    """The headers that carry `key`, if there is one."""
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("The API key holds a character that HTTP forbids.")
    return {"Authorization": f"Bearer {key}"} if key else {}
