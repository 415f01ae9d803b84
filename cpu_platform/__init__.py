"""A vLLM platform plugin for hosts with no accelerator."""


def register() -> str | None:
    return None
