"""Start the server. Any option of `vllm serve` may be given too: see `vllm serve --help=all`."""

import argparse
import os
from typing import Any

from deployments import collector
from deployments.problems import SettingsError
from deployments.settings import MODELS, PREFILL_OPTIONS, declared_fields
from deployments.settings.flag_names import flag_for
from deployments.settings.sizing.nodes import GPUS, Nodes
from thinkserve.errors import UserError
from thinkserve.flag_types import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options] [vllm serve options]"
    parser.epilog = (
        "--prefill-engine-OPTION gives the prefill groups their own value of an option of "
        "`vllm serve`, as in --prefill-engine-tensor-parallel-size 4."
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="Check the settings, print the plan, and exit."
    )
    parser.add_argument(
        "--nodes",
        type=_nodes,
        metavar="2x8xH100",
        help="With --dry-run, plan for this cluster: its nodes, the GPUs on each, and their kind "
        f"({', '.join(GPUS)}). MODEL may then be a Serve config or a RayService manifest.",
    )
    parser.add_argument(
        "--chain-tokens",
        type=count,
        metavar="N",
        help="With --dry-run, count the chains of this length that fit, prompt included. "
        "Default: 16384, or the context if that is shorter.",
    )
    parser.add_argument("--verbose", action="store_true", help="Show all that the start logs.")
    for name, field in declared_fields():
        if name == "model":  # The model is the positional argument, which vLLM's parser reads.
            continue
        meaning = " ".join(field.description.split()).replace("%", "%%")
        how: dict[str, Any] = {"action": "store_true"}
        if field.annotation is not bool:
            how = {"metavar": name.rpartition(".")[2].upper()}
            meaning += "" if field.default is None else f" Default: {field.default}."
        parser.add_argument(
            flag_for(name), dest=name, default=argparse.SUPPRESS, help=meaning, **how
        )


def _nodes(text: str) -> Nodes:
    try:
        return Nodes.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    if (args.nodes or args.chain_tokens) and not args.dry_run:
        raise UserError("--nodes and --chain-tokens only describe a plan. Add --dry-run.", 2)
    try:
        return _dry_run(args) if args.dry_run else _serve(args)
    except SettingsError as error:
        raise UserError(str(error)) from None


def _dry_run(args: argparse.Namespace) -> int:
    # Only the plan goes to stdout.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from thinkserve.commands import dry_run

    dry_run.run(settings_from(args), args.nodes, args.chain_tokens)
    return 0


def _serve(args: argparse.Namespace) -> int:
    collector.collect_rarely()  # This process does little else than import vLLM.
    from ray import serve

    from deployments.builder import build
    from deployments.local import failed_models
    from deployments.local.start import Start

    start = Start(args.verbose)
    try:
        application = build(settings_from(args), owns_serve=True)
    except SettingsError:
        start.leave()
        raise
    try:
        serve.start()
        start.follow()
        failed_models.run(application, blocking=True)  # On a signal, `start` ends the process.
    except RuntimeError as error:
        start.failure = start.failure or str(error)  # It is printed last, once Ray has stopped.
        return 1
    return 0


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    from deployments.settings import prefill_flags, vllm_options

    if any(word.startswith(f"--{MODELS}") for word in args.vllm_words):
        raise SettingsError(
            f"`{MODELS}` has no flags. Put it in a file, and give that by --config."
        )
    ours = {name: getattr(args, name) for name, _ in declared_fields() if hasattr(args, name)}
    of_prefill, words = prefill_flags.take_from(args.vllm_words)
    return {**ours, "engine": vllm_options.from_command_line(words), PREFILL_OPTIONS: of_prefill}
