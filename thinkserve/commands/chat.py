"""Chat with a server. Shows the thinking, how it ended and the tokens spent.

Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D leaves.
"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, get_args

from rich.console import Console

from deployments.adaptive.presets import Effort
from thinkserve.client.openai_api import Listener, Model, Reply
from thinkserve.client.openai_client import add_server_arguments, connect, find_model
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder, json_object, non_negative

# These are removed from a model's output, which could otherwise send escape codes to the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - set(b"\t\n"))
_ENDINGS = {
    "early": "Stopped thinking early",
    "natural": "Finished on its own",
    "length": "Ran out of tokens",
}
_CUTOFFS = {
    "max_tokens": "Stopped thinking to leave tokens for the answer",
    "deadline": "Stopped thinking to meet the deadline",
    "loop": "Stopped thinking as it was repeating itself",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("message", "Ask this, and exit.", nargs="?", unset="converse, or read piped input")
    add(
        "--effort",
        "How hard to cut the thinking.",
        unset="early exit is on, at the server's effort",
        choices=("off", *get_args(Effort)),
    )
    meaning = 'More `adaptive_compute` fields for each request, such as {"method": "agreement"}.'
    add("--adaptive-compute", meaning, json_object, {}, unset="none")
    add("--system", "A system message.")
    add("--max-tokens", "The most tokens in a reply.", count, unset="up to the context length")
    add("--deadline-ms", "When the reply is due.", count, unset="never", metavar="MS")
    add("--temperature", "The sampling temperature.", non_negative, unset="the server's")
    add("--seed", "The sampling seed, which makes replies repeatable.", int)
    add("--json", "Print each reply as JSON once it is finished.", bool)
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.effort == "off" and args.adaptive_compute:
        raise UserError("--adaptive-compute does not apply with --effort off")
    conversation = Conversation(args)
    if args.message is None and sys.stdin.isatty():
        _converse(conversation, asyncio.run(find_model(connect(args))))
        return 0
    message = (sys.stdin.read() if args.message is None else args.message).strip()
    if not message:
        raise UserError("the message is empty")
    asyncio.run(conversation.say(message))
    return 0


class Conversation:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.turns: list[dict[str, str]] = []

    async def say(self, message: str) -> None:
        """Send `message` and print the reply. A turn that fails or is stopped is not kept."""
        question = {"role": "user", "content": message}
        listener = None if self._args.json else self._printer()
        started = time.monotonic()
        async with connect(self._args) as client:
            reply = await client.chat(self._request(question), listener)
            await client.count_thinking(reply)
        if self._args.json:
            print(json.dumps({**asdict(reply), "tokens_spent": reply.tokens_spent}))
        else:
            self._console.print(f"\n\n{summary(reply, time.monotonic() - started)}", style="cyan")
        # Reasoning models are trained on conversations that leave out the earlier thinking.
        self.turns += [question, {"role": "assistant", "content": reply.content}]

    def _request(self, question: dict[str, str]) -> dict[str, Any]:
        args = self._args
        system = [{"role": "system", "content": args.system}] if args.system else []
        fields = args.adaptive_compute | ({"effort": args.effort} if args.effort else {})
        return {
            "messages": [*system, *self.turns, question],
            "adaptive_compute": False if args.effort == "off" else fields,
            **{name: getattr(args, name) for name in ("max_tokens", "temperature", "seed")},
            "deadline_ms": args.deadline_ms,
        }

    def _printer(self) -> Listener:
        """Prints the thinking dimmed and the answer plain, each under a heading."""
        section = ""

        def show(thinking: str, content: str) -> None:
            nonlocal section
            for heading, text, style in (("Thinking", thinking, "dim"), ("Answer", content, "")):
                if heading != section:
                    if not (text := text.lstrip()):
                        continue
                    self._console.print(("\n\n" if section else "") + heading, style="bold")
                    section = heading
                self._console.print(text.translate(_CONTROL_CHARACTERS), style=style, end="")

        return show


def summary(reply: Reply, seconds: float) -> str:
    ending = _ENDINGS[reply.exit]
    parts = [
        f"{reply.thinking_tokens:,} thinking",
        f"{reply.tokens - reply.thinking_tokens:,} answer",
    ]
    report = reply.report
    if report and (report["probes"] or "reason" in report or "vote" not in report):
        probes = report["probes"]
        if cutoff := _CUTOFFS.get(report.get("reason", "")):
            ending = f"{cutoff},"
        ending += f" after {probes} probe{'' if probes == 1 else 's'}"
        ending += f", at confidence {report['confidence']:.4f}" if probes else ""
        parts += [f"{reply.probe_tokens:,} probe", f"{reply.discarded_tokens:,} discarded"]
    elif not report:
        ending += ", with early exit off"
    if vote := (reply.report or {}).get("vote"):
        ending += f".\n{_tally(vote)}"
    return f"{ending}.\n{reply.tokens_spent:,} tokens in {seconds:.1f} s: {', '.join(parts)}."


def _tally(vote: dict[str, Any]) -> str:
    why = f" ({vote['reason'].replace('_', ' ')})" if "reason" in vote else ""
    if not vote["answers"]:
        return f"No vote{why}"
    counts = (f"{count} for {answer:.60}" for answer, count in vote["answers"].items())
    text = f"{vote['finished']} of {vote['started']} samples finished{why}: {', '.join(counts)}"
    return text.translate(_CONTROL_CHARACTERS)


def _converse(conversation: Conversation, model: Model) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives `input` line editing and a history.

    print(f"Chatting with {model.name}. /clear starts again; /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while (message := input("\n> ").strip()) != "/exit":
            try:
                if message == "/clear":
                    conversation.turns.clear()
                elif message:
                    asyncio.run(conversation.say(message))
            except KeyboardInterrupt:
                print("\nStopped.")
            except UserError as error:
                print(f"\nthinkserve: {error}", file=sys.stderr)
