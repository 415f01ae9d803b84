"""Read a YAML file with PyYAML, within limits, and keep each scalar's text and line."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import expanduser
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded, as a few lines of them can stand for billions of values."""

_QUOTED = re.compile(r""" ['"][^<\s]\S{2,}['"]""")


class Scalar(str):
    """A scalar as it was written. YAML would read the name 3.10 as 3.1, and the key 0123 as 83."""

    value: Any
    """What YAML makes of it, in JSON's types."""
    line: int


def read(path: str, may_be_empty: bool = True) -> dict[Scalar, Any]:
    """The file's mapping, as dicts and lists of `Scalar`. A `ValueError` names the fault."""
    documents = read_all(path)
    if not (may_be_empty or any(each or each == {} for each in documents)):
        raise ValueError(f"{path} is empty. If that is meant, write {{}} in it.")
    documents = [each for each in documents if each] or [{}]
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise ValueError(f"{path}: expected one document of `name: value` lines.")
    return documents[0]


def read_all(path: str) -> list[Any]:
    """Each of the file's documents."""
    try:
        with open(expanduser(path), "rb") as file:
            return parse_all(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None


def parse_all(data: bytes, path: str) -> list[Any]:
    """Each document in `data`. An error says that it came from `path`."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 2**20} MiB.")
    try:
        return list(yaml.load_all(data, _Loader))
    except RecursionError:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} deep.") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{path}, line {line}: this is not text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{path}, {_without_the_files_text(error)}") from None


def typed(data: Any) -> Any:
    """`data`, with each `Scalar` replaced by its value."""
    if isinstance(data, dict):
        return {str(key): typed(value) for key, value in data.items()}
    return list(map(typed, data)) if isinstance(data, list) else getattr(data, "value", data)


def _without_the_files_text(error: Any) -> str:
    """PyYAML's own message quotes the line, and any tag or alias. These may hold a secret."""
    message = str(error.problem)
    if error.context_mark:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    if type(error) is not yaml.MarkedYAMLError:  # That one is ours, from `_refusal`.
        advice = "Indent with spaces, and quote a value that starts with a symbol."
        message = f"not valid YAML: {_QUOTED.sub('', message)}. {advice}"
    return f"line {error.problem_mark.line + 1}: {message}"


class _Loader(yaml.SafeLoader):
    _scalars = 0

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Stop early in a very long list, as PyYAML would take many seconds to reach its end."""
        node, self._scalars = super().compose_scalar_node(anchor), self._scalars + 1
        if self._scalars > 2 * MAX_VALUES:  # A value may have a key.
            raise _refusal(f"more than {MAX_VALUES:,} values.", node)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        for extra in islice(_expanded(node, depth=0), MAX_VALUES, None):
            raise _refusal(f"more than {MAX_VALUES:,} values.", extra)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.tag.startswith("!"):
            return super().construct_object(node, deep)
        scalar = Scalar(node.value)
        scalar.value, scalar.line = node.value, node.start_mark.line + 1
        if node.tag.endswith((":null", ":bool", ":int", ":float")):
            with suppress(ValueError, LookupError):  # Such as 0x_, which only looks like a number.
                scalar.value = self.yaml_constructors[node.tag](self, node)
        return scalar


def _expanded(node: yaml.Node, depth: int) -> Iterator[yaml.Node]:
    """Every value under `node`, as often as aliases repeat it. Refuses a key that is set twice."""
    if depth > MAX_DEPTH:
        raise _refusal(f"nested more than {MAX_DEPTH} deep.", node)
    if isinstance(node, yaml.ScalarNode):
        yield from [node] * (1 + len(node.value) // 100)  # An alias can repeat a long text too.
        return
    yield node
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    for child in [value for _, value in pairs] or node.value:
        yield from _expanded(child, depth + 1)
    seen: dict[str, yaml.Node] = {}
    for key, value in pairs:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal("expected a name. Is this a {{ template }}?", key)
        first = seen.setdefault(key.value, value)
        if first is not value and key.value != "<<" and _source(first) != _source(value):
            raise _refusal(f"{key.value} is also set on line {first.start_mark.line + 1}.", key)


def _source(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) else yaml.serialize(node)


def _refusal(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
