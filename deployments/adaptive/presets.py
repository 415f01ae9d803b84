"""What each effort means for each model family. docs/adaptive-compute.md has the evidence."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Effort = Literal["light", "medium", "heavy"]
ByEffort = Mapping[Effort, float]

WINDOWS: Mapping[Effort, int] = {"light": 5, "medium": 3, "heavy": 2}
THRESHOLDS: ByEffort = {"light": 0.999, "medium": 0.995, "heavy": 0.99}
# Stricter on paper, because `agreement` raises a probe's confidence when its answer repeats.
AGREEMENT_THRESHOLDS: ByEffort = {"light": 0.9997, "medium": 0.999, "heavy": 0.998}


@dataclass(frozen=True, slots=True)
class Preset:
    """The values for one model family."""

    name_pattern: str
    thresholds: ByEffort = field(default_factory=lambda: THRESHOLDS)
    agreement_thresholds: ByEffort = field(default_factory=lambda: AGREEMENT_THRESHOLDS)
    must_close_thinking: bool = False
    """Whether a probe counts only if the model goes on to close its thinking."""
    ignores_closing_brace: bool = False
    """Whether the token that closes the box is left out of a probe's confidence."""

    def threshold(self, method: str, effort: Effort) -> float:
        return (self.agreement_thresholds if method == "agreement" else self.thresholds)[effort]


# The first match holds, so DeepSeek's distillations into Qwen3 count as R1.
PRESETS = (
    Preset(r"r1[-_]distill|deepseek[-_]r1"),
    # Qwen3 boxes early guesses with confidence. Only what it writes next gives them away.
    Preset(
        r"qwen3",
        agreement_thresholds={"light": 0.9995, "medium": 0.998, "heavy": 0.996},
        must_close_thinking=True,
    ),
    # However sure of its answer, SmolLM3 wavers between one newline and two after the brace.
    Preset(r"smollm3", ignores_closing_brace=True),
    Preset(r""),
)


def preset_for(model: str) -> Preset:
    return next(each for each in PRESETS if re.search(each.name_pattern, model, re.IGNORECASE))


def has_own_preset(model: str) -> bool:
    return preset_for(model) is not PRESETS[-1]
