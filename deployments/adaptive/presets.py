"""The thresholds for each effort and model family. See docs/results.md."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.messages import Effort

ByEffort = Mapping[Effort, float]

WINDOWS: Mapping[Effort, int] = {"light": 5, "medium": 3, "heavy": 2}
THRESHOLDS: ByEffort = {"light": 0.999, "medium": 0.995, "heavy": 0.99}
# These are higher, because `agreement` raises a probe's confidence when its answer repeats.
AGREEMENT_THRESHOLDS: ByEffort = {"light": 0.9997, "medium": 0.999, "heavy": 0.998}
DRAFT_THRESHOLD = 0.9
"""For `draft_first: true`, where no audit chooses one."""


@dataclass(frozen=True, slots=True)
class Preset:
    """The values for one model family."""

    name_pattern: str
    thresholds: ByEffort = field(default_factory=lambda: THRESHOLDS)
    agreement_thresholds: ByEffort = field(default_factory=lambda: AGREEMENT_THRESHOLDS)
    must_close_thinking: bool = False
    """Whether a probe counts only if the model goes on to close its thinking."""
    ignores_closing_brace: bool = False
    """For `logprob` and `agreement`, whether the token that closes the box is left out."""

    def threshold(self, method: str, effort: Effort) -> float:
        return (self.agreement_thresholds if method == "agreement" else self.thresholds)[effort]


# The first match wins, so DeepSeek's distillations into Qwen3 count as R1.
PRESETS = (
    Preset(r"r1[-_]distill|deepseek[-_]r1"),
    # Qwen3 gives early guesses a high probability too. After a guess, though, it goes on thinking.
    Preset(
        r"qwen3",
        agreement_thresholds={"light": 0.9995, "medium": 0.998, "heavy": 0.996},
        must_close_thinking=True,
    ),
    # SmolLM3 splits its probability between a brace with one newline and a brace with two, so that
    # token is unlikely even when the answer is certain.
    Preset(r"smollm3", ignores_closing_brace=True),
    Preset(r""),
)


def preset_for(model: str) -> Preset:
    return next(each for each in PRESETS if re.search(each.name_pattern, model, re.IGNORECASE))
