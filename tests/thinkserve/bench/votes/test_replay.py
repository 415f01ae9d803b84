from operator import eq
from random import Random

from thinkserve.bench.votes.replay import Run, plain_majority, replay_vote


def runs(answers, lengths):
    return [Run(answer, length, False) for answer, length in zip(answers, lengths, strict=True)]


def test_an_aborted_sample_pays_for_what_it_made_and_one_that_never_starts_pays_nothing():
    vote = replay_vote(runs("a" * 8, [10, 20, 30, *[500] * 5]), "lead", eq)
    assert (vote.tokens, vote.latency, vote.started) == (10 + 20 + 30 + 30, 30, 4)


def test_a_sample_that_starts_on_disagreement_ends_that_much_later():
    vote = replay_vote(runs("abb", [10, 20, 50]), "lead", eq)
    assert (vote.winner.answer, vote.tokens, vote.latency) == ("b", 80, 20 + 50)


def test_a_plain_majority_pays_for_all_waits_for_the_slowest_and_skips_blanks():
    vote = plain_majority(runs(["", "", "", "b", "a", "A"], range(1, 7)), lambda a, b: a < "b")
    assert (vote.winner.answer, vote.tokens, vote.latency) == ("a", 21, 6)


def test_exact_gives_the_plain_majoritys_winner_and_never_costs_more():
    random = Random(0)
    for size in list(range(1, 17)) * 30:
        samples = [
            Run(random.choice(["a", "b", "c", ""]), length, False, ran_out=random.random() < 0.3)
            for length in random.sample(range(99), size)
        ]
        vote, full = replay_vote(samples, "exact", eq), plain_majority(samples, eq)
        assert (vote.winner and vote.winner.answer) == (full.winner and full.winner.answer)
        assert vote.tokens <= full.tokens
        assert vote.latency <= full.latency
