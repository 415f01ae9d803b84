"""The `thinkserve` command. Only the chosen command's module is imported, so `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from thinkserve.errors import run_command

# For each command, the module that runs it and its summary.
_COMMANDS = {
    "serve": ("serve", "Start the server. Takes the options of `vllm serve`, and its own."),
    "chat": ("chat", "Chat with a server, and see where its thinking ends."),
    "check": ("check", "Test a running server from outside."),
    "scheduler": ("scheduler", "Read, change or reset every engine's scheduler."),
    "adaptive": ("adaptive", "Read the audit of early exits, or change the loop's settings."),
    "autopilot": ("autopilot", "Set latency targets, or see how they are held."),
}
_BENCHMARKS = {
    "record": ("traces.record", "Record traces of full runs, with probes, from a server."),
    "replay": ("traces.replay", "Score the stop rules on recorded traces."),
    "batch": ("accuracy.batch", "Compare tokens and accuracy across efforts and budgets."),
    "online": ("accuracy.online", "Count timely, correct answers at each request rate."),
    "sweep": ("tuning.sweep", "Try a grid of scheduler settings on a running server."),
    "autopilot": ("autopilot.command", "Simulate the autopilot against fixed settings."),
    "autopilot-live": ("autopilot.live", "Overload a server, and time how soon it holds itl_ms."),
    "overlap": ("overlap.command", "Measure step time for each microbatch count."),
    "overhead": ("speed.overhead", "Compare serving overhead with vLLM and Ray Serve LLM."),
    "startup": ("speed.startup", "Compare start-up time and idle CPU use with `vllm serve`."),
    "bodies": ("speed.bodies", "Time the pause that the worst request bodies cause other streams."),
    "cpu": ("speed.cpu", "Compare tokens a second on a CPU with transformers."),
    "routing": ("speed.routing", "Simulate how much of a trace each routing finds cached."),
    "chats": ("speed.chats", "Time the first token of each turn of many chats on a server."),
    "replicas": ("speed.replicas", "Time reconfiguration and routing on simulated replicas."),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _build_parser(words)
    args, unknown = parser.parse_known_args(words)
    if args.command == "serve":
        args.vllm_words = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return run_command(args)


def _build_parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="thinkserve", description="Serve reasoning models on Ray Serve and vLLM."
    )
    parser.add_argument("--version", action="version", version=version("thinkserve"))
    commands = _add_commands(parser, "command", "thinkserve.commands", _COMMANDS, words)
    bench = commands.add_parser("bench", help="Run a benchmark.")
    chosen = words[1:] if words[:1] == ["bench"] else []
    _add_commands(bench, "benchmark", "thinkserve.bench", _BENCHMARKS, chosen)
    return parser


def _add_commands(
    parser: argparse.ArgumentParser,
    kind: str,
    package: str,
    table: dict[str, tuple[str, str]],
    words: Sequence[str],
) -> argparse._SubParsersAction:
    commands = parser.add_subparsers(dest=kind, required=True, metavar=kind.upper())
    for name, (module_name, summary) in table.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if list(words[:1]) == [name]:
            module = importlib.import_module(f"{package}.{module_name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return commands
