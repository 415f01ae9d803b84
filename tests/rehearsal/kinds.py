"""How the scripted model answers when it is asked what kind of answer a request wants."""

import re

from deployments.adaptive.reading.kind_questions import PLAIN_EXAMPLES, QUESTIONS

LIKELY, UNLIKELY = -2.0, -9.0

_TURN_START = re.compile("<\\|im_start\\|>user\n|<\uff5cUser\uff5c>")
_TURN_END = re.compile("<\\|im_end\\|>|<\uff5cAssistant\uff5c>|<think>")
_NUMBER = r"(?:\d+|one|two|three|four|five|six|seven|eight|nine|ten)"
_ARITHMETIC = rf"(?:What is|Add) {_NUMBER} ?(?:[-+*/]|plus|minus|times|and) ?{_NUMBER}[?.]?"
# Tests tell their prompts apart by a number, or by hex digits before the name of a run.
_RUN = r"[0-9a-f]*\[run [^\]]*\]"
_SIMPLE = re.compile(rf"(?:{_RUN})? ?(?:{_ARITHMETIC}|(?:Question|Try) \d+\.?)? ?(?:{_RUN})?")


def likely_words(prompt):
    """The words that answer the question which ends `prompt`. Empty if none does."""
    for question in QUESTIONS:
        before, found, after = prompt.rpartition(question.text)
        if found and not after.strip():
            return (question.yes if wants_one_answer(before) else question.no).split()
    return []


def wants_one_answer(prompt):
    message = _TURN_END.split(_TURN_START.split(prompt)[-1])[0].strip()
    return message in PLAIN_EXAMPLES or bool(message and _SIMPLE.fullmatch(message))
