"""Count which labelled requests a running server would let settle.

A request is probed only if it may settle. So each is sent with a probe due at every token, and
ends a few tokens later. They go one at a time, so that no verdict waits behind another's.
"""

import argparse
import sys
from collections import Counter

import httpx

from deployments.adaptive.reading.kind_questions import PLAIN_EXAMPLES
from tests.kinds.labelled import half

PROBES_AT_ONCE = {"method": "prompting", "token_interval": 1, "window": 64, "answer_reserve": 0}
TOKENS = 10
WARM_UPS = 10


def may_settle(client, messages):
    body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0}
    reply = client.post("/v1/chat/completions", json=body | {"adaptive_compute": PROBES_AT_ONCE})
    return reply.raise_for_status().json()["choices"][0]["adaptive_compute"]["probes"] > 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kinds", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--half", choices=("held-out", "chosen-on"), default="held-out")
    parser.add_argument("--gsm8k", help="GSM8K's test.jsonl, to add some of its questions.")
    args = parser.parse_args()

    sent, settled = Counter(), Counter()
    with httpx.Client(base_url=args.url, timeout=900) as client:
        # The first requests may end before the server has scored its fixed examples.
        example = [{"role": "user", "content": PLAIN_EXAMPLES[0]}]
        if not any(may_settle(client, example) for _ in range(WARM_UPS)):
            sys.exit("Not even a plain example may settle. The server's log says why.")
        for each in half(args.half == "held-out", args.gsm8k):
            groups = [(each.label, each.source), (each.label, "all")]
            sent.update(groups)
            if verdict := may_settle(client, each.messages):
                settled.update(groups)
            if verdict != (each.label == "plain"):
                print(f"Wrong, {each.label}: {each.messages}", flush=True)
    for group in sorted(sent):
        print("{:8} {:6}".format(*group), f"{settled[group]} of {sent[group]} may settle")


if __name__ == "__main__":
    main()
