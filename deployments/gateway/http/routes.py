"""Every route that a Gateway serves, the app that answers it, and the key that it needs."""

import re
from enum import Enum, auto
from typing import NamedTuple


class App(Enum):
    OPENAI = auto()
    """vLLM's own."""
    OPERATOR = auto()


class Key(Enum):
    NONE = auto()
    API = auto()
    """Needed only if the server has one."""
    ADMIN = auto()
    """Always needed. On a server that has none, the route is closed."""


class Route(NamedTuple):
    path: str
    """A regular expression for the whole path."""
    app: App
    key: Key


ROUTES = (
    Route("/v1/chat/completions", App.OPENAI, Key.API),
    Route("/v1/completions", App.OPENAI, Key.API),
    Route("/v1/responses", App.OPENAI, Key.API),
    Route("/v1/responses/[^/]+", App.OPENAI, Key.API),
    Route("/v1/responses/[^/]+/cancel", App.OPENAI, Key.API),
    Route("/v1/models", App.OPENAI, Key.API),
    Route("/tokenize", App.OPENAI, Key.API),
    Route("/detokenize", App.OPENAI, Key.API),
    Route("/health", App.OPERATOR, Key.NONE),
    Route("/metrics", App.OPERATOR, Key.NONE),
    Route("/admin/.*", App.OPERATOR, Key.ADMIN),
)
"""Any other path gets a 404, even if vLLM's app has it."""


def route_for(path: str) -> Route | None:
    return next((route for route in ROUTES if re.fullmatch(route.path, path, re.DOTALL)), None)
