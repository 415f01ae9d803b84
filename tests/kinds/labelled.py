"""The labelled requests, in two halves: one to choose the question on, and one held out."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import yaml

GSM8K_INDICES = range(0, 1319, 55)


@dataclass(frozen=True)
class Labelled:
    label: str
    source: str
    """Its language, or `gsm8k`."""
    messages: list


def half(is_held_out, gsm8k=None):
    """Half of each language's requests of each label. `gsm8k` is the path of its test problems."""
    groups = yaml.safe_load(Path(__file__).with_name("requests.yaml").read_text())
    if gsm8k:
        lines = Path(gsm8k).read_text().splitlines()
        groups["gsm8k"] = {"plain": [json.loads(lines[i])["question"] for i in GSM8K_INDICES]}
    chosen = []
    for source, labels in groups.items():
        for label, entries in labels.items():
            random.Random(f"{source} {label}").shuffle(entries)
            chosen += [Labelled(label, source, _messages(each)) for each in entries[is_held_out::2]]
    return chosen


def _messages(entry):
    turns = [{"user": entry}] if isinstance(entry, str) else entry
    return [{"role": role, "content": text} for turn in turns for role, text in turn.items()]
