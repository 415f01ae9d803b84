import threading
from itertools import pairwise
from statistics import fmean, pstdev

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from tests.thinkserve.scripted_openai import (
    early_exit,
    number_asked,
    refusal,
    reply,
    run_json,
    scripted_openai,
    write_problems,
)
from thinkserve.bench.common.arrivals import at_rate, poisson, read_arrivals
from thinkserve.errors import UserError


@pytest.fixture
def online(tmp_path):
    return ["bench", "online", write_problems(tmp_path, 4), "--output", tmp_path, "--requests", 4]


def test_problems_with_a_short_answer_state_their_kind(online, capsys):
    with scripted_openai(lambda _: reply("\\boxed{0}")) as (url, bodies):
        words = ("--url", url, "--arms", "off,light", "--rates", 100, "--deadline", 60)
        run_json(capsys, *online, *words)
    fields = [body["adaptive_compute"] for body in bodies]
    assert fields == [False] * 4 + [{"kind": "short", "effort": "light"}] * 4


def test_only_answers_on_time_and_right_count(online, capsys):
    over = threading.Event()

    def right_wrong_refused_late(body):
        if (n := number_asked(body)) == 3:
            over.wait(60)
        return 503 if n == 2 else reply("\\boxed{0}")

    with scripted_openai(right_wrong_refused_late) as (url, bodies):
        words = ("--url", url, "--arms", "off", "--rates", 100, "--deadline", 3)
        (point,) = run_json(capsys, *online, *words)["points"]
        over.set()

    assert (point["on_time"], point["failed"], point["late"]) == (2, 1, 1)
    assert point["attainment"] == 1 / 4
    assert point["first_error"] == "the server answered 503: no room"
    assert {body["deadline_ms"] for body in bodies} == {3000}


def test_requests_do_not_wait_for_one_another_and_finished_rates_are_kept(online, capsys):
    all_arrived = threading.Barrier(4, timeout=60)

    def answer_together(body):
        all_arrived.wait()
        return reply(f"\\boxed{{{number_asked(body)}}}")

    with scripted_openai(answer_together) as (url, bodies):
        words = [*online, "--url", url, "--arms", "off", "--deadline", 60]
        run_json(capsys, *words, "--rates", "50")
        points = run_json(capsys, *words, "--rates", "100,50")["points"]
        assert "--deadline was 60.0" in refusal(capsys, *words, "--rates", 50, "--deadline", 1)

    assert [(point["rate"], point["attainment"]) for point in points] == [(50, 1), (100, 1)]
    assert len(bodies) == 2 * 4


def test_truncated_replies_are_counted_whatever_their_exit(online, capsys):
    def by_problem(body):
        report = early_exit() if (n := number_asked(body)) < 2 else None
        return reply("So", report=report, finish_reason="length" if n else "stop")

    with scripted_openai(by_problem) as (url, _):
        words = ("--url", url, "--arms", "medium", "--rates", 100, "--deadline", 60)
        (point,) = run_json(capsys, *online, *words)["points"]
    assert (point["early_exits"], point["truncated"]) == (2, 3)


def test_the_plot_shows_the_line_of_every_arm_that_ties(online, tmp_path, capsys):
    with scripted_openai(lambda _: reply("\\boxed{0}")) as (url, _):
        words = ("--arms", "off,light,medium,heavy", "--rates", "100,200", "--deadline", 60)
        run_json(capsys, *online, "--url", url, *words)

    picture = imread(tmp_path / "online.png")[:, :, :3]
    between_the_points = picture[:, picture.shape[1] // 3]
    for arm in range(4):
        assert abs(between_the_points - to_rgb(f"C{arm}")).max(axis=1).min() < 0.1


def test_poisson_gaps_have_the_rate_and_an_exponential_spread():
    gaps = [later - earlier for earlier, later in pairwise(at_rate(poisson(5000, seed=0), 4))]
    assert fmean(gaps) == pytest.approx(0.25)
    assert pstdev(gaps) == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,Tokens\n2023-11-16 23:59:59.5000000,1\n"
        "2023-11-17 00:00:00,2\n2023-11-17 00:00:02,3",
        '\ufeffArrivals\r\n\r\nid;"Time"\r\n1;10\r\n;\r\n2;12.5\r\n3;10.5\r\n',
        "7\n7.5\n9.5\n100\n",
    ],
)
def test_recorded_arrivals_count_from_the_first(tmp_path, text):
    (tmp_path / "times.csv").write_bytes(text.encode())
    assert read_arrivals(tmp_path / "times.csv", 3) == [0, 0.5, 2.5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time\n1\n01/02/2024\n", "line 3: '01/02/2024' is neither"),
        ("time\n1,5\n2,5\n", "line 2: '1,5' is neither"),
        ("a,b\n1,2\n", "needs a column named"),
        ("1\n", "fewer than --requests 2"),
        ("1\n1\n", "all have the same time"),
    ],
)
def test_unusable_arrivals_are_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "times.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_arrivals(tmp_path / "times.csv", 2)


def test_live_recorded_arrivals_keep_their_own_rate(server, online, tmp_path, capsys):
    (tmp_path / "times.csv").write_text("0\n0.1\n0.15\n0.3\n")
    words = ("--arrivals", tmp_path / "times.csv", "--deadline", 300, "--max-tokens", 4)
    points = run_json(capsys, *online, *words)["points"]

    assert [(point["arm"], point["rate"]) for point in points] == [("off", 10), ("medium", 10)]
    for point in points:
        assert (point["on_time"], point["mean_tokens"], point["attainment"]) == (4, 4, 0)
    assert (tmp_path / "online.png").read_bytes().startswith(b"\x89PNG")
