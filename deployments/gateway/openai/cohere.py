"""The loop's report on `/cohere/v2/chat`, whose replies have no room for further fields.

vLLM offers the route only if the `cohere` package is installed, so nothing here imports its types.
"""

import json
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model


def keep_field(chat: Any, name: str) -> None:
    """Carry a field from the chat completion's choice over to the reply that is made of it."""
    convert = chat._chat_completion_to_v2

    def convert_with_field(completion: Any, request: Any) -> Any:
        reply, value = convert(completion, request), getattr(completion.choices[0], name, None)
        reply_type: Any = type(reply)
        return _with_room_for(name, reply_type)(**dict(reply), **{name: value})

    chat._chat_completion_to_v2 = convert_with_field


def is_last_event(event: str) -> bool:
    """Inside a JSON string these quotes would be escaped, so content cannot match."""
    return '"type":"message-end"' in event


def with_fields(event: str, fields: dict[str, Any]) -> str:
    head, _, data = event.partition("data: ")
    return f"{head}data: {json.dumps(json.loads(data) | fields, separators=(',', ':'))}\n\n"


@cache
def _with_room_for(name: str, reply_type: type[BaseModel]) -> type[BaseModel]:
    field: dict[str, Any] = {name: (Any, None)}
    return create_model(reply_type.__name__, __base__=reply_type, **field)
