from collections import Counter
from functools import partial
from itertools import permutations, product
from random import Random

import pytest

from deployments.adaptive.reading.final import is_unchanged
from deployments.adaptive.votes.rule import Ballot

is_same = partial(is_unchanged, "short")


def majority(answers):
    """`most_common` puts equal counts in the order in which they first appear."""
    return next((answer for answer, _ in Counter(answers).most_common() if answer), "")


def vote(answers, lengths=None, rule="lead", ran_out=False, **more):
    """Run the samples side by side until the ballot is decided."""
    ballot, ends, started, now = Ballot(len(answers), rule, **more), {}, 0, 0
    while not ballot.is_decided:
        assert ballot.wanted >= max(1, len(ends))
        while len(ends) < ballot.wanted:
            ends[started] = now + (lengths[started] if lengths else 1)
            started += 1
        index = min(ends, key=ends.get)
        now = ends.pop(index)
        ballot.add(answers[index], index, ran_out=ran_out and not answers[index])
    assert (ballot.wanted, ballot.started) == (0, started)
    return ballot


def random_votes(count):
    random = Random(0)
    for _ in range(count):
        size, weights = random.randint(1, 32), [random.random() ** 2 for _ in range(4)]
        yield random.choices(["a", "b", "c", ""], weights, k=size), random.sample(range(99), size)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_exact_gives_the_majority_of_every_small_vote_in_every_finishing_order(size):
    for answers in product(["a", "b", "c", ""], repeat=size):
        for lengths in permutations(range(size)):
            assert vote(answers, lengths, "exact").leader == majority(answers)


def test_exact_gives_the_majority_of_random_votes():
    for answers, lengths in random_votes(1500):
        assert vote(answers, lengths, "exact").leader == majority(answers)


@pytest.mark.parametrize(("lengths", "finished"), [(range(16), 8), (range(16, 0, -1), 9)])
def test_exact_stops_once_the_rest_could_not_win_even_a_tie(lengths, finished):
    ballot = vote("a" * 16, lengths, "exact")
    assert (ballot.started, ballot.finished) == (16, finished)


def test_lead_names_a_finished_sample_with_the_most_votes():
    for answers, lengths in random_votes(1500):
        ballot = vote(answers, lengths)
        assert "" not in ballot.tally
        if ballot.tally:
            assert answers[ballot.winner] == ballot.leader
            assert ballot.tally[ballot.leader] == max(ballot.tally.values())


def test_samples_that_agree_end_the_vote_at_three_of_four():
    ballot = vote("a" * 32, range(32, 0, -1))
    assert (ballot.started, ballot.tally, ballot.winner) == (4, {"a": 3}, 1)


@pytest.mark.parametrize(("answers", "started", "leader"), [("aab", 2, "a"), ("abb", 3, "b")])
def test_a_vote_of_three_starts_the_third_only_on_disagreement(answers, started, leader):
    ballot = vote(answers)
    assert (ballot.started, ballot.leader) == (started, leader)


def test_quick_samples_that_started_later_do_not_outvote_those_that_still_think():
    answers = "abaa" + "bbb" + "a" * 9
    lengths = [2, 1, 100, 100, 3, 3, 3] + [100] * 9
    assert vote(answers, lengths).leader == "a"


@pytest.mark.parametrize(("wrong_share", "most_lost"), [(0.1, 0.01), (0.2, 0.035), (0.3, 0.085)])
def test_lead_stays_near_the_majority_when_the_wrong_samples_are_quick_and_agree(
    wrong_share, most_lost
):
    # The first three of 16 to finish would be wrong in 49%, 86% and 97% of these votes.
    random, lost, count = Random(1), 0, 2000
    for _ in range(count):
        answers = random.choices("wr", [wrong_share, 1 - wrong_share], k=16)
        lengths = [random.uniform(1, 2) * (10 if answer == "r" else 1) for answer in answers]
        lost += (majority(answers) == "r") - (vote(answers, lengths).leader == "r")
    assert lost / count <= most_lost


@pytest.mark.parametrize(("ran_out", "started"), [(False, 4), (True, 8)])
def test_lead_gives_up_on_samples_that_never_answer(ran_out, started):
    ballot = vote([""] * 32, ran_out=ran_out)
    assert (ballot.started, ballot.winner, ballot.leader, ballot.tally) == (started, None, "", {})


def test_one_answer_among_blanks_wins_without_paying_for_all():
    ballot = vote(["", "a"] + [""] * 30)
    assert (ballot.started, ballot.leader) == (6, "a")


def test_quick_blanks_do_not_end_a_sample_that_still_thinks():
    assert vote(["a"] + [""] * 15, [100] + [1] * 15).leader == "a"


def test_a_hard_problem_is_answered_though_its_first_samples_ran_out_of_tokens():
    assert vote([""] * 6 + ["a", "", "a", "", "a"] + [""] * 5, ran_out=True).tally == {"a": 3}


@pytest.mark.parametrize("second", ["a", "b"])
def test_a_sample_that_ran_out_of_tokens_loses_a_tie_and_is_not_the_one_to_deliver(second):
    ballot = Ballot(2)
    ballot.add("a", 0, ran_out=True)
    ballot.add(second, 1)
    assert (ballot.leader, ballot.winner) == (second, 1)


def test_spellings_of_one_value_vote_together():
    ballot = vote(["7", "0.5", "7", "1/2", r"\frac12"], rule="exact", is_same=is_same)
    assert (ballot.tally, ballot.winner) == ({"0.5": 3, "7": 2}, 1)


def test_an_answer_that_matches_two_others_is_grouped_alike_in_every_finishing_order():
    for lengths in permutations(range(3)):
        ballot = Ballot(16, "exact", is_same)
        for index in lengths:
            ballot.add(["y=5", "x=5", "5"][index], index)
        assert ballot.tally == {"y=5": 2, "x=5": 1}


def test_a_sample_that_ends_after_the_decision_is_not_counted():
    ballot = vote("a" * 16)
    ballot.add("b", 3)
    assert ballot.tally == {"a": 3}


@pytest.mark.parametrize("index", [0, 4])
def test_a_sample_that_is_not_running_cannot_vote(index):
    ballot = Ballot(16)
    ballot.add("a")
    with pytest.raises(ValueError, match=f"sample {index} is not running"):
        ballot.add("a", index)
