"""Where a server is and which API key it takes, and the flags that say so."""

import argparse
import os

from thinkserve.errors import UserError

DEFAULT_URL = "http://127.0.0.1:8000"


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("THINKSERVE_URL", DEFAULT_URL),
        help=f"The server's address. Default: $THINKSERVE_URL, or {DEFAULT_URL}.",
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="Which model, if the server has several.")


def add_api_key_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        default=os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY"),
        help="The server's API key. Default: $OPENAI_API_KEY or $VLLM_API_KEY.",
    )


def server_root(url: str) -> str:
    """The URL that routes are appended to. `url` may end in `/v1`, or be a bare host and port."""
    url = url.rstrip("/").removesuffix("/v1")
    return url if "://" in url else f"http://{url}"


def authorization(key: str | None) -> dict[str, str]:
    """The headers that carry `key`, if there is one."""
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("The API key holds a character that HTTP forbids.")
    return {"Authorization": f"Bearer {key}"} if key else {}
