import gzip
import json

import pytest

from thinkserve.bench.traces.format import read_traces
from thinkserve.errors import UserError

RUN = {
    "id": "sums/1",
    "model": "any",
    "gold": "π",
    "final_answer": "π",
    "correct": True,
    "tokens": 900,
    "answer_tokens": 100,
    "text": "A line separator \u2028 may stand in a JSON string.",
    "probes": [{"position": 200, "cost": 3, "answer": "π", "logprobs": [-1, 0, 0]}],
}
LINE = json.dumps(RUN, ensure_ascii=False)


def read(tmp_path, data):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_traces(path)


@pytest.mark.parametrize(
    "data",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n\r\n  \r\n\ufeff{LINE}\r\n",
        f"{LINE}\r\n{LINE}\r\n".encode("utf-16"),
        gzip.compress(f"{LINE}\n".encode(), mtime=0) * 2,
    ],
    ids=["plain", "BOM, CRLF and blank lines", "UTF-16", "gzip, appended to"],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, data):
    traces = read(tmp_path, data)
    assert [(trace.gold, trace.text) for trace in traces] == [("π", RUN["text"])] * 2


def test_what_is_written_names_its_version_and_reads_back(tmp_path):
    (trace,) = read(tmp_path, LINE)
    assert json.loads(trace.as_line())["version"] == 1
    assert read(tmp_path, trace.as_line()) == [trace]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (LINE[:50], "not valid JSON"),
        ("[1]", "one JSON object"),
        (json.dumps(RUN | {"version": 2}), "trace version 2 is not supported"),
        (json.dumps(RUN | {"tokens": -1}), "tokens: "),
        (json.dumps(RUN | {"answer_tokens": 901}), "answer_tokens 901 is above tokens 900"),
        (json.dumps(RUN | {"probes": [{"position": 1, "cost": 1}]}), "probes.0: needs either text"),
        (LINE.replace("[-1, 0, 0]", "[0.9, 0.9]"), "probes.0.logprobs.0: "),
    ],
)
def test_a_broken_line_is_named_by_number(tmp_path, broken, reason):
    with pytest.raises(UserError, match=f"runs.jsonl, line 3: .*{reason}"):
        read(tmp_path, f"{LINE}\n\n{broken}\n")


def test_a_missing_or_cut_off_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*absent"):
        read_traces(tmp_path / "absent")
    with pytest.raises(UserError, match=r"cannot read .*runs\.jsonl"):
        read(tmp_path, gzip.compress(LINE.encode())[:-12])
