"""Find the cause in the text of a traceback."""

import re

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception|WrongSetting))(?:: |$)", re.MULTILINE)


def cause_in(message: str) -> str:
    """The last exception in one of Serve's status messages, which hold whole tracebacks."""
    plain = COLOUR.sub("", message)
    if not (found := list(EXCEPTION.finditer(plain))):
        return ""
    name, text = found[-1][1], plain[found[-1].end() :].strip()
    return text if name in ("WrongSetting", "SettingsError") else f"{name}: {text}".rstrip(": ")
