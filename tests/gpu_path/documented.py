"""Find every serving command and Serve config in the README and the docs."""

import re
import shlex
from typing import NamedTuple

import yaml

from tests.gpu_path import plans, ranks
from tests.k8s.tools import ROOT
from tests.rehearsal.models import R1_1_5B

_CODE = re.compile(r"^ *```(\w*)\n(.*?)^ *```|`([^`]+)`", re.MULTILINE | re.DOTALL)
_SERVING = re.compile(r"\b(thinkserve serve|vllm serve|serve run|make (?:serve|rehearse))\b(.*)")
_ANY_MODEL = re.compile(r"\b(NAME|MODEL)\b")
_SWEPT_VALUE = re.compile(r"\{\w+\}")


class Start(NamedTuple):
    page: str
    text: str
    function: object
    """One of `ranks`, to be called on a host with `arguments`."""
    arguments: tuple


def starts_in(page, markdown):
    for language, block, inline in _CODE.findall(markdown):
        if language == "yaml" and "import_path" in block:
            for application in yaml.safe_load(block)["applications"]:
                yield Start(page, "a Serve config", ranks.on_a_cluster, (application["args"], 8))
            continue
        for program, rest in _SERVING.findall((block or inline).replace("\\\n", " ")):
            filled = _SWEPT_VALUE.sub("256", _ANY_MODEL.sub(R1_1_5B, rest))
            words = shlex.split(filled, comments=True)
            # In a sentence, a bare program or one with only flags is a name and not a command.
            if block or (words and not words[0].startswith("-")):
                yield from _start(page, program, [w for w in words if w not in ("&", "--dry-run")])


def _start(page, program, words):
    text = " ".join([program, *words])
    if "--nodes" in words:
        words = [str(ROOT / word) if word.endswith(".yaml") else word for word in words]
        yield Start(page, text, plans.recipe, (words,))
        return
    if any(word.endswith((".yaml", "FILE")) for word in words):
        return  # The config itself is found.
    if program == "thinkserve serve":
        yield Start(page, text, ranks.thinkserve_serve, (words,))
    elif program == "vllm serve":
        yield Start(page, text, ranks.vllm_serve, (words,))
    else:
        if program.startswith("make"):
            words = shlex.split(dict(word.split("=", 1) for word in words).get("ARGS", ""))
        args = dict(word.split("=", 1) for word in words if word != "deployments:app")
        yield Start(page, text, ranks.on_one_machine, (args,))


def all_starts():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return [start for page in pages for start in starts_in(page.name, page.read_text("utf-8"))]
