"""Answer a file of prompts with the official `openai` client, and print a line of JSON for each.

python examples/batch_client.py examples/prompts/chat.jsonl > answers.jsonl
"""

import argparse
import asyncio
import json
import os
from pathlib import Path

from openai import AsyncOpenAI


async def answer_all(prompts: list[str], args: argparse.Namespace) -> None:
    key = os.environ.get("OPENAI_API_KEY") or "none"
    # No timeout: a long chain of thought can outlast the client's ten minutes.
    async with AsyncOpenAI(base_url=args.base_url, api_key=key, timeout=None) as client:
        model = (await client.models.list()).data[0].id
        slots = asyncio.Semaphore(args.concurrency)

        async def answer(prompt: str) -> dict[str, object]:
            async with slots:
                completion = await client.chat.completions.create(
                    model=model,
                    messages=[{"role": "user", "content": prompt}],
                    max_tokens=args.max_tokens,
                    # Not needed on a server that was started with --enable-adaptive-compute.
                    extra_body={"adaptive_compute": args.adaptive_compute},
                )
            choice = completion.choices[0]
            return {
                "prompt": prompt,
                "answer": choice.message.content,
                "tokens": completion.usage and completion.usage.completion_tokens,
                "adaptive_compute": getattr(choice, "adaptive_compute", None),
            }

        # The server batches whatever is in flight. The lines come out in the file's order.
        for task in [asyncio.create_task(answer(prompt)) for prompt in prompts]:
            print(json.dumps(await task), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a file of prompts.")
    parser.add_argument("file", type=Path, help='JSON Lines, as {"prompt": "What is 17 * 23?"}')
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--adaptive-compute", type=json.loads, default={"effort": "medium"})
    args = parser.parse_args()

    lines = args.file.read_text("utf-8-sig").split("\n")
    asyncio.run(answer_all([json.loads(line)["prompt"] for line in lines if line.strip()], args))


if __name__ == "__main__":
    main()
