"""Choose among the samples that agree only in making no tool call."""

from collections.abc import Sequence
from functools import partial

from deployments.adaptive.reading.final import NO_CALL, boxed_answer, is_unchanged
from deployments.adaptive.votes.rule import Ballot
from deployments.gateway.votes.sample import Sample


def with_commonest_box(samples: Sequence[Sample]) -> Sample | None:
    """Of the finished `samples` that make no call, the first whose box most of them share.

    They have been paid for, and an agent's last round often ends in a short answer.
    """
    prose = [each for each in samples if each.answer() == NO_CALL]
    ballot = Ballot(len(prose), "exact", partial(is_unchanged, "short"))
    for each in prose:
        ballot.add(boxed_answer(each.reply()), ran_out=each.was_rescued)
    return None if ballot.winner is None else prose[ballot.winner]
