"""An OpenAI server that says what a test tells it to. The tiny model can never be right."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from thinkserve.cli import main


def reply(content, thinking=90, answer=10, report=None, finish_reason="stop"):
    """The chunks of one streamed reply."""
    last = {"delta": {"content": content}, "finish_reason": finish_reason}
    usage = {
        "completion_tokens": thinking + answer,
        "completion_tokens_details": {"reasoning_tokens": thinking},
    }
    return [
        {"choices": [{"delta": {"reasoning": "Perhaps \\boxed{0}."}}]},
        {"choices": [last | ({"adaptive_compute": report} if report else {})]},
        {"choices": [], "usage": usage},
    ]


def early_exit(probe_tokens=7, discarded_tokens=3):
    costs = {"probe_tokens": probe_tokens, "discarded_tokens": discarded_tokens}
    return {"exit": "early", "probes": 2, "confidence": 0.9991, **costs}


def number_asked(body):
    """Which of `write_problems`' problems a request holds."""
    return int(body["messages"][-1]["content"].split()[1])


def write_problems(folder, count):
    """Problem n has the answer n."""
    lines = (json.dumps({"question": f"Say {n}", "answer": n}) for n in range(count))
    (folder / "problems.jsonl").write_text("\n".join(lines))
    return folder / "problems.jsonl"


def run_json(capsys, *words):
    """Run a command with `--json`. All of its stdout must be that JSON."""
    code = main([*map(str, words), "--json"])
    out, err = capsys.readouterr()
    assert code == 0, err
    return json.loads(out)


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 1
    return capsys.readouterr().err


@contextmanager
def scripted_openai(script, api_key=None, metrics=None, trial_report=None):
    """`script(body)` gives chunks, or a status to fail with. Yields the URL and the requests.

    The one-token requests that try an arm out bypass both, and get `trial_report`.
    `metrics()` gives the text of /metrics.
    """
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if api_key and self.headers["Authorization"] != f"Bearer {api_key}":
                return self.answer(401, '{"error": "Unauthorized"}')
            if metrics and self.path.partition("?")[0] == "/metrics":
                return self.answer(200, metrics())
            return self.answer(200, '{"data": [{"id": "scripted"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":  # One token for each character.
                return self.answer(200, json.dumps({"tokens": list(body["prompt"].encode())}))
            if body.get("max_tokens") == 1:
                chunks = reply("", report=trial_report)
            else:
                bodies.append(body)
                chunks = script(body)
            if isinstance(chunks, int):
                return self.answer(chunks, '{"error": {"message": "no room"}}')
            events = [json.dumps(chunk, ensure_ascii=False) for chunk in chunks] + ["[DONE]"]
            return self.answer(200, "".join(f"data: {event}\n\n" for event in events))

        def answer(self, status, text):
            with suppress(ConnectionError):  # Clients hang up at a deadline, and on Ctrl-C.
                self.send_response(status)
                self.send_header("Content-Type", "text/plain")  # Prometheus needs one.
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()
