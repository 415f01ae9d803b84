"""Stream one reply with the official `openai` client: the thinking, the answer, and the exit.

python examples/streaming_client.py "What is 17 * 23?"
"""

import argparse
import json
import os

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream one reply.")
    parser.add_argument("question")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--adaptive-compute", type=json.loads, default={"effort": "medium"})
    args = parser.parse_args()

    client = OpenAI(base_url=args.base_url, api_key=os.environ.get("OPENAI_API_KEY") or "none")
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": args.question}],
        max_tokens=args.max_tokens,
        stream=True,
        # Not needed on a server that was started with --enable-adaptive-compute.
        extra_body={"adaptive_compute": args.adaptive_compute},
    )

    section = None
    for chunk in stream:
        choice = chunk.choices[0]
        # Fields that OpenAI does not have are attributes only when the server sends them.
        thinking = getattr(choice.delta, "reasoning", None)
        for name, text in (("thinking", thinking), ("answer", choice.delta.content)):
            if text and name != section:
                section = name
                print(f"\n[{name}]")
            print(text or "", end="", flush=True)
        if report := getattr(choice, "adaptive_compute", None):
            print(f"\n[adaptive compute]\n{json.dumps(report)}")


if __name__ == "__main__":
    main()
