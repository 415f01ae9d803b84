"""The `thinkserve` command. Only the chosen command's module is imported, so `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from thinkserve.errors import run_command

Commands = dict[str, tuple[str, str]]
"""For each command, the module that runs it and its summary."""

_COMMANDS: Commands = {
    "serve": ("serve", "Start the server. Takes the options of `vllm serve`, and its own."),
    "chat": ("chat", "Chat with a server, and see where its thinking ends."),
    "run-batch": ("run_batch", "Send an OpenAI batch file to a server, as background work."),
    "check": ("check", "Test a running server from outside."),
    "scheduler": ("scheduler", "Read, change or reset every engine's scheduler."),
    "adaptive": ("adaptive", "Read the audit of early exits, or change their settings."),
    "autopilot": ("autopilot", "Set latency targets, or see how they are held."),
    "tenants": ("tenants", "Make a key for a tenant, or see what each has used."),
}
_BENCHMARKS_OF_A_DEPLOYMENT: Commands = {
    "batch": ("accuracy.batch", "Compare tokens and accuracy across efforts and budgets."),
    "online": ("accuracy.online", "Count timely, correct answers at each request rate."),
    "capacity": ("capacity.command", "Find the most requests a second, with early exit and not."),
    "record": ("traces.record", "Record traces of full runs, with probes, from a server."),
    "replay": ("traces.replay", "Score the stop rules on recorded traces."),
    "votes": ("votes.command", "Replay votes on recorded samples, beside plain majorities."),
    "sweep": ("tuning.sweep", "Try a grid of scheduler settings on a running server."),
    "overlap": ("overlap.command", "Measure step time for each microbatch count."),
    "chats": ("speed.chats", "Time the first token of each turn of many chats."),
    "autopilot-live": ("autopilot.live", "Overload a server, and time how soon it holds itl_ms."),
}
_BENCHMARKS_OF_THINKSERVE: Commands = {
    "overhead": ("speed.overhead", "Compare serving overhead with vLLM and Ray Serve LLM."),
    "startup": ("speed.startup", "Compare start-up time and idle CPU use with `vllm serve`."),
    "bodies": ("speed.bodies", "Time how long the worst request bodies pause other streams."),
    "cpu": ("speed.cpu", "Compare tokens a second on a CPU with transformers."),
    "routing": ("speed.routing", "Simulate each routing's cache hits and balance on a trace."),
    "tenants": ("speed.tenants", "Simulate how long tenants wait beside a flood."),
    "replicas": ("speed.replicas", "Time reconfiguration and routing on simulated replicas."),
    "autopilot": ("autopilot.command", "Simulate the autopilot against fixed settings."),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parse_arguments(sys.argv[1:] if argv is None else argv))


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="thinkserve", description="Serve reasoning models on Ray Serve and vLLM."
    )
    parser.add_argument("--version", action="version", version=version("thinkserve"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if list(words[:1]) == [name]:
            _load(command, f"thinkserve.commands.{module}")
    _add_benchmarks(commands, words)

    args, unknown = parser.parse_known_args(words)
    if args.command == "serve":
        args.vllm_words = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _add_benchmarks(commands: argparse._SubParsersAction, words: Sequence[str]) -> None:
    # argparse cannot group subcommands, so they are listed in the epilog.
    bench = commands.add_parser(
        "bench",
        help="Measure your deployment, or thinkserve itself.",
        epilog=_listing("to measure your model, traffic and hardware", _BENCHMARKS_OF_A_DEPLOYMENT)
        + _listing("to measure thinkserve itself", _BENCHMARKS_OF_THINKSERVE),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    benchmarks = bench.add_subparsers(
        dest="benchmark", required=True, metavar="BENCHMARK", help="One of those below."
    )
    for name, (module, _) in (_BENCHMARKS_OF_A_DEPLOYMENT | _BENCHMARKS_OF_THINKSERVE).items():
        benchmark = benchmarks.add_parser(name, allow_abbrev=False)
        if list(words[:2]) == ["bench", name]:
            _load(benchmark, f"thinkserve.bench.{module}")


def _listing(title: str, commands: Commands) -> str:
    rows = "".join(f"  {name:16}{summary}\n" for name, (_, summary) in commands.items())
    return f"{title}:\n{rows}\n"


def _load(parser: argparse.ArgumentParser, module_name: str) -> None:
    module = importlib.import_module(module_name)
    parser.description = module.__doc__
    parser.set_defaults(run=module.run)
    module.add_arguments(parser)
